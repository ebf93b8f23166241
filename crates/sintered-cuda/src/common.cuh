// What every kernel may use. NVRTC has no standard headers.
typedef float f32;
typedef double f64;
typedef long long i64;
typedef unsigned long long u64;
typedef int i32;
typedef unsigned u32;
typedef unsigned short u16;
typedef unsigned char u8;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };

#define INLINE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INF __int_as_float(0x7f800000)
#define ALL_LANES 0xffffffffu

// Every point of `0..count`, shared among the threads of a grid.
#define FOR_EACH(i, count) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)

// A stored element as the kind that arithmetic is done in.
INLINE f32 widen(f32 x) { return x; }
INLINE f64 widen(f64 x) { return x; }
INLINE i64 widen(i64 x) { return x; }
INLINE i64 widen(i32 x) { return x; }
INLINE i64 widen(u8 x) { return x; }
INLINE bool widen(bool x) { return x; }
INLINE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE f32 widen(f16 x) {
#ifdef __CUDA_SIM__
    return sim::bits<_Float16>(x.bits);
#else
    f32 y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
#endif
}
template <class T> using Wide = decltype(widen(T()));

// Floats round towards zero and saturate, and NaN gives 0.
INLINE i64 to_integer(f32 x) { return x != x ? 0 : __float2ll_rz(x); }
INLINE i64 to_integer(f64 x) { return x != x ? 0 : __double2ll_rz(x); }
INLINE i64 to_integer(i64 x) { return x; }
INLINE i64 to_integer(bool x) { return x; }

template <class T> struct Narrow { template <class W> static INLINE T from(W x) { return (T)to_integer(x); } };
template <> struct Narrow<f32> { template <class W> static INLINE f32 from(W x) { return (f32)x; } };
template <> struct Narrow<f64> { template <class W> static INLINE f64 from(W x) { return (f64)x; } };
template <> struct Narrow<bool> { template <class W> static INLINE bool from(W x) { return x != 0; } };
template <> struct Narrow<bf16> {
    template <class W> static INLINE bf16 from(W wide) {
        const f32 x = (f32)wide;
#if defined(__CUDA_SIM__) || __CUDA_ARCH__ < 800
        const u32 bits = __float_as_uint(x);
        return {(u16)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#else
        bf16 y;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
        return y;
#endif
    }
};
template <> struct Narrow<f16> {
    template <class W> static INLINE f16 from(W wide) {
#ifdef __CUDA_SIM__
        return {sim::bits<u16>((_Float16)(f32)wide)};
#else
        f16 y;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"((f32)wide));
        return y;
#endif
    }
};

// A value of any kind as the dtype `T` stores it.
template <class T, class W> INLINE T narrow(W x) { return Narrow<T>::from(x); }

// Four neighbouring elements, which one instruction loads or stores.
template <class T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad { T v[4]; };

// Divides numbers below 2^31 by a multiplication (Granlund and Montgomery, 1994). `Divisor` in `args.rs` fills it.
struct Divisor {
    u32 size, magic, shift;
    INLINE u32 quotient(u32 x) const { return (__umulhi(x, magic) + x) >> shift; }
};

// How a kernel fails. `error_flag.rs` is the host's side. Of all failures in a call, the one in the earliest step and
// then at the lowest `position` is reported, so the error does not depend on timing.
struct ErrorFlag {
    enum Kind { INDEX = 1, DIVISION, VALUE_F32, VALUE_F64, VALUE_I64 };
    struct Report { i64 kind, step, value, limit; };
    // `first` is 0 until a kernel fails. It then orders the failures, with the earliest as the largest number.
    struct State { u64 first; volatile Report* report; u32 lock; };
    // Null if this kernel need not know of failures.
    State* flag;
    i64 step;

    // Whether an earlier kernel of this call has failed. A kernel that can fail itself must not ask.
    INLINE bool is_set() const { return flag && flag->first; }

    INLINE void raise(i64 position, Kind kind, i64 value, i64 limit) const {
        const u64 last_position = (1ull << 40) - 1;
        const u64 order = ~((u64)step << 40 | ((u64)position < last_position ? position : last_position));
        if (!flag || atomicMax(&flag->first, order) >= order) return;
        // This is the earliest failure so far. The lock keeps the fields of two reports from being mixed.
        while (atomicCAS(&flag->lock, 0u, 1u)) {}
        if (*(volatile u64*)&flag->first == order) {
            volatile Report* report = flag->report;
            report->kind = kind, report->step = step, report->value = value, report->limit = limit;
        }
        __threadfence_system();
        atomicExch(&flag->lock, 0u);
    }

    // Whether `index` is in `0..limit`. If not, that is raised.
    INLINE bool check_index(i64 position, i64 index, i64 limit) const {
        if ((u64)index < (u64)limit) return true;
        raise(position, INDEX, index, limit);
        return false;
    }

    // A value that breaks the recipe's `rule`.
    INLINE void raise_value(i64 position, f32 x) const { raise(position, VALUE_F32, __double_as_longlong(x), 0); }
    INLINE void raise_value(i64 position, f64 x) const { raise(position, VALUE_F64, __double_as_longlong(x), 0); }
    INLINE void raise_value(i64 position, i64 x) const { raise(position, VALUE_I64, x, 0); }
    INLINE void raise_value(i64 position, bool x) const { raise(position, VALUE_I64, x, 0); }
};

// The entry of a kernel whose body is `work(const Params&, u32 block)`. With `BATCHED`, one launch does the work of
// many: `owners` gives each block the index of its parameters, and its own index among the blocks that share those.
#ifdef BATCHED
#define BATCHABLE_KERNEL(name) \
    KERNEL(256) name(const Params* __restrict__ batch, const uint2* __restrict__ owners) { \
        const uint2 owner = owners[blockIdx.x]; \
        work(batch[owner.x], owner.y); \
    }
#else
#define BATCHABLE_KERNEL(name) KERNEL(256) name(const __grid_constant__ Params params) { work(params, blockIdx.x); }
#endif
