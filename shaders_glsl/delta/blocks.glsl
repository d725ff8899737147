// The serial half of the chunked form. With Y the source and the matrices of prepare.comp, a block of tokens is
//
//   R = mixing Y + reading S         S = diag(decays) S + writing^T R
//
// Forwards it gives O = queries S + scores R, from the old S. With REVERSE, queries^T Y is added to the new one.
constant uint heads, tokens, keys, blocks;
input reused float mixing[heads][blocks][BLOCK][BLOCK];
input reused float scores[heads][blocks][BLOCK][BLOCK];
input reused float reading[heads][blocks][BLOCK][keys];
input reused float writing[heads][blocks][BLOCK][keys];
input reused float queries[heads][blocks][BLOCK][keys];
input reused float decays[heads][blocks][keys];

#include "delta/scan.glsl"
