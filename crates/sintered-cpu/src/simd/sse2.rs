//! Four lanes on any x86-64 processor. This is what `SINTERED_ISA=scalar` runs there.
//!
//! It gives the bits of `portable.rs`, whose arrays the compiler would turn into these very instructions. Naming
//! them spares it that work in every kernel, which would lengthen the build by a fifth.

use std::arch::x86_64::{_mm_castps_si128 as int, _mm_castsi128_ps as float, *};

use super::vector::{Simd, Splat, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sse2;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F32x4(pub(super) __m128);

impl Splat for Sse2 {
    type V = F32x4;

    #[inline(always)]
    fn splat(self, x: f32) -> F32x4 {
        // SAFETY: SSE2 is part of x86-64.
        F32x4(unsafe { _mm_set1_ps(x) })
    }
}

impl Simd for Sse2 {
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const TUNED: bool = false;

    /// There is no feature to enable. A kernel is kept out of its caller so that it is optimised only once.
    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(never)]
    fn load_partial(self, from: &[f32]) -> F32x4 {
        self.load(&[0, 1, 2, 3].map(|lane| from.get(lane).copied().unwrap_or(0.0)))
    }

    #[inline(never)]
    fn store_partial(self, to: &mut [f32], v: F32x4) {
        to.iter_mut().zip(&self.lanes(v)[..4]).for_each(|(x, &lane)| *x = lane);
    }

    #[inline(always)]
    fn load_bf16(self, from: &[half::bf16]) -> F32x4 {
        // SAFETY: SSE2 is part of x86-64, and the slice has just been cut to the elements that are read.
        F32x4(unsafe { float(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64(from[..4].as_ptr().cast()))) })
    }

    #[inline(never)]
    fn load_f16(self, from: &[half::f16]) -> F32x4 {
        self.load(&[0, 1, 2, 3].map(|lane| from[lane].to_f32()))
    }

    /// Each byte is repeated to fill its lane, and then shifted down with its sign.
    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> F32x4 {
        // SAFETY: SSE2 is part of x86-64, and the slice has just been cut to the elements that are read.
        F32x4(unsafe {
            let bytes = _mm_loadu_si32(from[..4].as_ptr().cast());
            let pairs = _mm_unpacklo_epi8(bytes, bytes);
            _mm_cvtepi32_ps(_mm_srai_epi32::<24>(_mm_unpacklo_epi16(pairs, pairs)))
        })
    }

    #[inline(always)]
    fn sum(self, v: F32x4) -> f32 {
        // SAFETY: SSE2 is part of x86-64.
        unsafe {
            let half = _mm_add_ps(v.0, _mm_movehl_ps(v.0, v.0));
            _mm_cvtss_f32(_mm_add_ss(half, _mm_shuffle_ps::<1>(half, half)))
        }
    }

    #[inline(always)]
    fn largest(self, v: F32x4) -> f32 {
        // SAFETY: SSE2 is part of x86-64.
        unsafe {
            let half = _mm_max_ps(v.0, _mm_movehl_ps(v.0, v.0));
            _mm_cvtss_f32(_mm_max_ss(half, _mm_shuffle_ps::<1>(half, half)))
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [F32x4]) {
        let [a, b, c, d, ..] = rows else { panic!("a square has four rows") };
        // SAFETY: SSE2 is part of x86-64.
        unsafe { _MM_TRANSPOSE4_PS(&mut a.0, &mut b.0, &mut c.0, &mut d.0) }
    }
}

/// Applies a rounding that SSE2 has no instruction for.
///
/// # Safety
/// It needs nothing. It is marked so only because `intrinsics!` puts every body in an `unsafe` block.
#[inline(never)]
unsafe fn by_lane(v: __m128, round: fn(f32) -> f32) -> __m128 {
    bytemuck::cast(bytemuck::cast::<_, [f32; 4]>(v).map(round))
}

intrinsics! {
    F32x4
    operators {
        Add add => _mm_add_ps,
        Sub sub => _mm_sub_ps,
        Mul mul => _mm_mul_ps,
        Div div => _mm_div_ps,
    }
    any(mask) => _mm_movemask_ps(mask) != 0,
    mul_add(a, b, c) => _mm_add_ps(_mm_mul_ps(a, b), c),
    neg_mul_add(a, b, c) => _mm_sub_ps(c, _mm_mul_ps(a, b)),
    max(a, b) => _mm_max_ps(a, b),
    min(a, b) => _mm_min_ps(a, b),
    sqrt(a) => _mm_sqrt_ps(a),
    floor(a) => by_lane(a, f32::floor),
    ceil(a) => by_lane(a, f32::ceil),
    round(a) => by_lane(a, f32::round_ties_even),
    trunc(a) => by_lane(a, f32::trunc),
    lt(a, b) => _mm_cmplt_ps(a, b),
    le(a, b) => _mm_cmple_ps(a, b),
    eq(a, b) => _mm_cmpeq_ps(a, b),
    ne(a, b) => _mm_cmpneq_ps(a, b),
    select(mask, yes, no) => _mm_or_ps(_mm_and_ps(mask, yes), _mm_andnot_ps(mask, no)),
    and(a, b) => _mm_and_ps(a, b),
    or(a, b) => _mm_or_ps(a, b),
    xor(a, b) => _mm_xor_ps(a, b),
    int_add(a, b) => float(_mm_add_epi32(int(a), int(b))),
    int_sub(a, b) => float(_mm_sub_epi32(int(a), int(b))),
    int_eq(a, b) => float(_mm_cmpeq_epi32(int(a), int(b))),
    int_to_exponent(a) => float(_mm_slli_epi32::<23>(int(a))),
    exponent_to_int(a) => float(_mm_srai_epi32::<23>(int(a))),
    int_to_float(a) => _mm_cvtepi32_ps(int(a)),
}
