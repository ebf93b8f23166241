// The parameters of a map. It needs the macros SCALARS, CONSTANTS, FOLDS, HAS_CALLBACK and SLOW_INVARIANTS.
struct Params {
    Strided arrays[ARRAYS];
    Quads quads;
    Nest kept;
    ErrorFlag errors;
    // One more than are used, since an array cannot be empty.
    Scalar scalars[SCALARS + 1];
    u64 constants[CONSTANTS + 1];
#if HAS_CALLBACK
    Callback callback;
#endif
#if FOLDS
    Nest reduced;
    u32 along_reduced, columns, lanes, tiles, splits;
    i64 terms;
    void* partials;
    u32* counters;
#else
    u32 blocks;
#endif
};

// Declares `invariants`: the values that are the same at every point. If they take long, as Adam's powers do, one
// thread finds them for its block.
#if SLOW_INVARIANTS
#define FIND_INVARIANTS \
    __shared__ Invariants found; \
    if (threadIdx.x == 0) found = find_invariants(params); \
    __syncthreads(); \
    const Invariants invariants = found;
#else
#define FIND_INVARIANTS const Invariants invariants = find_invariants(params);
#endif
