// Cooperative matrices (tensor cores): a subgroup multiplies an MMA_M x MMA_K by an MMA_K x MMA_N matrix of halves in
// one instruction, and adds the result to float32 accumulators. HALF is float16 or bfloat16.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#if IS_BFLOAT16
#extension GL_EXT_bfloat16 : require
#define half bfloat16_t
#define pack4_half pack4_bfloat16
#else
#define half float16_t
#define pack4_half pack4_float16
#endif

#define MatrixA coopmat<half, gl_ScopeSubgroup, MMA_M, MMA_K, gl_MatrixUseA>
#define MatrixB coopmat<half, gl_ScopeSubgroup, MMA_K, MMA_N, gl_MatrixUseB>
#define MatrixSum coopmat<float, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor
