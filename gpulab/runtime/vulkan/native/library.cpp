// A function from a shared library. It is apart from the rest because <windows.h> defines macros such as MemoryBarrier.
#include <stdexcept>
#include <string>

#ifdef _WIN32
#include <windows.h>

void* load_function(const std::string& library, const char* name) {
  std::wstring path(MultiByteToWideChar(CP_UTF8, 0, library.c_str(), -1, nullptr, 0), L'\0');
  MultiByteToWideChar(CP_UTF8, 0, library.c_str(), -1, path.data(), int(path.size()));
  HMODULE handle = LoadLibraryExW(path.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);  // not the current folder
  FARPROC function = handle ? GetProcAddress(handle, name) : nullptr;
  if (!function) throw std::runtime_error(library + " cannot be loaded: Windows error " + std::to_string(GetLastError()));
  return reinterpret_cast<void*>(function);
}
#else
#include <dlfcn.h>

void* load_function(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  void* function = handle ? dlsym(handle, name) : nullptr;
  if (!function) throw std::runtime_error(dlerror());
  return function;
}
#endif
