//! Sixteen lanes on x86-64 with AVX-512 F, DQ, BW and VL. Masks are widened to vectors here; where one is made and used in the
//! same function, the compiler keeps it in a mask register.

use std::arch::x86_64::{_mm512_castps_si512 as int, _mm512_castsi512_ps as float, _mm512_movm_epi32 as widen, *};

use super::multiplier::Multiplier;
use super::sse2::{F32x4, Sse2};
use super::vector::{Simd, Splat, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F32x16(__m512);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let has_floats = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq");
        let has_bytes = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl");
        (has_floats && has_bytes).then_some(Self(()))
    }

    pub(super) fn bf16_dots(self) -> Option<Bf16Dots> {
        is_x86_feature_detected!("avx512bf16").then_some(Bf16Dots(self))
    }
}

/// Proves AVX-512's `bf16` extension.
#[derive(Clone, Copy)]
pub(super) struct Bf16Dots(Avx512);

impl Multiplier for Bf16Dots {
    type Set = Avx512;

    #[inline(always)]
    fn set(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enter_multiplier<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")]
        fn enter<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves all these features.
        unsafe { enter(f) }
    }

    #[inline(always)]
    fn multiply_add(self, a: F32x16, b: F32x16, sum: F32x16) -> F32x16 {
        use std::mem::transmute;
        // SAFETY: `self` proves the instruction, and both vector types are 64 bytes of any bits.
        F32x16(unsafe {
            _mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0))
        })
    }
}

#[inline(always)]
fn first_bits(count: usize) -> u16 {
    ((1u32 << count.min(16)) - 1) as u16
}

impl Splat for Avx512 {
    type V = F32x16;

    #[inline(always)]
    fn splat(self, x: f32) -> F32x16 {
        // SAFETY: `self` proves AVX-512.
        F32x16(unsafe { _mm512_set1_ps(x) })
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl")]
        fn enter<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: only `detect` makes an `Avx512`, and it checks these features.
        unsafe { enter(f) }
    }

    #[inline(always)]
    fn load_partial(self, from: &[f32]) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and only the lanes that `from` has are read.
        F32x16(unsafe { _mm512_maskz_loadu_ps(first_bits(from.len()), from.as_ptr()) })
    }

    #[inline(always)]
    fn store_partial(self, to: &mut [f32], v: F32x16) {
        // SAFETY: `self` proves AVX-512, and only the lanes that `to` has are written.
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), first_bits(to.len()), v.0) }
    }

    #[inline(always)]
    fn load_bf16(self, from: &[half::bf16]) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and the slice has just been cut to the elements that are read.
        F32x16(unsafe {
            float(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..16].as_ptr().cast()))))
        })
    }

    #[inline(always)]
    fn load_f16(self, from: &[half::f16]) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and the slice has just been cut to the elements that are read.
        F32x16(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from[..16].as_ptr().cast())) })
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [half::f16], v: F32x16) {
        // SAFETY: `self` proves AVX-512, and the slice has just been cut to the elements that are written.
        unsafe { _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v.0)) }
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and the slice has just been cut to the elements that are read.
        F32x16(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()))) })
    }

    #[inline(always)]
    fn sum(self, v: F32x16) -> f32 {
        // SAFETY: `self` proves AVX-512.
        Sse2.sum(F32x4(unsafe {
            let half = _mm256_add_ps(_mm512_castps512_ps256(v.0), _mm512_extractf32x8_ps::<1>(v.0));
            _mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half))
        }))
    }

    #[inline(always)]
    fn largest(self, v: F32x16) -> f32 {
        // SAFETY: `self` proves AVX-512.
        Sse2.largest(F32x4(unsafe {
            let half = _mm256_max_ps(_mm512_castps512_ps256(v.0), _mm512_extractf32x8_ps::<1>(v.0));
            _mm_max_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half))
        }))
    }

    /// Transposes each 4x4 block within its 128-bit quarter, and then the 4x4 arrangement of blocks.
    #[inline(always)]
    fn transpose(self, rows: &mut [F32x16]) {
        let rows = &mut rows[..16];
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let mut quads = [_mm512_setzero_ps(); 16];
            for base in [0, 4, 8, 12] {
                let (a, b, c, d) = (rows[base].0, rows[base + 1].0, rows[base + 2].0, rows[base + 3].0);
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
                quads[base] = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
                quads[base + 1] = _mm512_shuffle_ps::<0xEE>(ab_low, cd_low);
                quads[base + 2] = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
                quads[base + 3] = _mm512_shuffle_ps::<0xEE>(ab_high, cd_high);
            }
            for i in 0..4 {
                let (a, b, c, d) = (quads[i], quads[i + 4], quads[i + 8], quads[i + 12]);
                let (ab_even, ab_odd) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xDD>(a, b));
                let (cd_even, cd_odd) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xDD>(c, d));
                rows[i].0 = _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even);
                rows[i + 4].0 = _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd);
                rows[i + 8].0 = _mm512_shuffle_f32x4::<0xDD>(ab_even, cd_even);
                rows[i + 12].0 = _mm512_shuffle_f32x4::<0xDD>(ab_odd, cd_odd);
            }
        }
    }
}

intrinsics! {
    F32x16
    operators {
        Add add => _mm512_add_ps,
        Sub sub => _mm512_sub_ps,
        Mul mul => _mm512_mul_ps,
        Div div => _mm512_div_ps,
    }
    any(mask) => _mm512_movepi32_mask(int(mask)) != 0,
    mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c),
    neg_mul_add(a, b, c) => _mm512_fnmadd_ps(a, b, c),
    max(a, b) => _mm512_max_ps(a, b),
    min(a, b) => _mm512_min_ps(a, b),
    sqrt(a) => _mm512_sqrt_ps(a),
    floor(a) => _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(a),
    ceil(a) => _mm512_roundscale_ps::<{ _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC }>(a),
    round(a) => _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a),
    trunc(a) => _mm512_roundscale_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(a),
    lt(a, b) => float(widen(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b))),
    le(a, b) => float(widen(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b))),
    eq(a, b) => float(widen(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b))),
    ne(a, b) => float(widen(_mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(a, b))),
    select(mask, yes, no) => _mm512_mask_blend_ps(_mm512_movepi32_mask(int(mask)), no, yes),
    and(a, b) => _mm512_and_ps(a, b),
    or(a, b) => _mm512_or_ps(a, b),
    xor(a, b) => _mm512_xor_ps(a, b),
    int_add(a, b) => float(_mm512_add_epi32(int(a), int(b))),
    int_sub(a, b) => float(_mm512_sub_epi32(int(a), int(b))),
    int_eq(a, b) => float(widen(_mm512_cmpeq_epi32_mask(int(a), int(b)))),
    int_to_exponent(a) => float(_mm512_slli_epi32::<23>(int(a))),
    exponent_to_int(a) => float(_mm512_srai_epi32::<23>(int(a))),
    int_to_float(a) => _mm512_cvtepi32_ps(int(a)),
}
