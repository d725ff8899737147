// Wine 8 lacks bcryptprimitives.dll, from which every library that is written in Rust takes its random bytes.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* data, SIZE_T size) { return RtlGenRandom(data, size) != 0; }
