//! Eight lanes on x86-64 with AVX2, FMA and F16C.

use std::arch::x86_64::{_mm256_castps_si256 as int, _mm256_castsi256_ps as float, *};

use super::sse2::{F32x4, Sse2};
use super::vector::{Simd, Splat, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F32x8(__m256);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

impl Splat for Avx2 {
    type V = F32x8;

    #[inline(always)]
    fn splat(self, x: f32) -> F32x8 {
        // SAFETY: `self` proves AVX2.
        F32x8(unsafe { _mm256_set1_ps(x) })
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: only `detect` makes an `Avx2`, and it checks these features.
        unsafe { enter(f) }
    }

    #[inline(always)]
    fn load_partial(self, from: &[f32]) -> F32x8 {
        // SAFETY: `self` proves AVX2, and only the lanes that `from` has are read.
        F32x8(unsafe { _mm256_maskload_ps(from.as_ptr(), int(self.first(from.len()).0)) })
    }

    #[inline(always)]
    fn load_bf16(self, from: &[half::bf16]) -> F32x8 {
        // SAFETY: `self` proves AVX2, and the slice has just been cut to the elements that are read.
        F32x8(unsafe {
            float(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from[..8].as_ptr().cast()))))
        })
    }

    #[inline(always)]
    fn load_f16(self, from: &[half::f16]) -> F32x8 {
        // SAFETY: `self` proves F16C, and the slice has just been cut to the elements that are read.
        F32x8(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from[..8].as_ptr().cast())) })
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [half::f16], v: F32x8) {
        // SAFETY: `self` proves F16C, and the slice has just been cut to the elements that are written.
        unsafe { _mm_storeu_si128(to[..8].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v.0)) }
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> F32x8 {
        // SAFETY: `self` proves AVX2, and the slice has just been cut to the elements that are read.
        F32x8(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from[..8].as_ptr().cast()))) })
    }

    /// A masked store takes some 40 micro-operations on Zen 3, so this writes up to three pieces instead.
    #[inline(always)]
    fn store_partial(self, to: &mut [f32], v: F32x8) {
        let (count, mut at) = (to.len(), to.as_mut_ptr());
        if count >= 8 {
            return self.store(to, v);
        }
        // SAFETY: `self` proves AVX2, and the pieces are the binary digits of `count`.
        unsafe {
            let mut rest = _mm256_castps256_ps128(v.0);
            if count & 4 != 0 {
                _mm_storeu_ps(at, rest);
                (rest, at) = (_mm256_extractf128_ps::<1>(v.0), at.add(4));
            }
            if count & 2 != 0 {
                at.cast::<f64>().write_unaligned(_mm_cvtsd_f64(_mm_castps_pd(rest)));
                (rest, at) = (_mm_movehl_ps(rest, rest), at.add(2));
            }
            if count & 1 != 0 {
                _mm_store_ss(at, rest);
            }
        }
    }

    #[inline(always)]
    fn sum(self, v: F32x8) -> f32 {
        // SAFETY: `self` proves AVX2.
        Sse2.sum(F32x4(unsafe { _mm_add_ps(_mm256_castps256_ps128(v.0), _mm256_extractf128_ps::<1>(v.0)) }))
    }

    #[inline(always)]
    fn largest(self, v: F32x8) -> f32 {
        // SAFETY: `self` proves AVX2.
        Sse2.largest(F32x4(unsafe { _mm_max_ps(_mm256_castps256_ps128(v.0), _mm256_extractf128_ps::<1>(v.0)) }))
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [F32x8]) {
        let rows = &mut rows[..8];
        // SAFETY: `self` proves AVX2.
        unsafe {
            let mut quads = [_mm256_setzero_ps(); 8];
            for base in [0, 4] {
                let (a, b, c, d) = (rows[base].0, rows[base + 1].0, rows[base + 2].0, rows[base + 3].0);
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                quads[base] = _mm256_shuffle_ps::<0x44>(ab_low, cd_low);
                quads[base + 1] = _mm256_shuffle_ps::<0xEE>(ab_low, cd_low);
                quads[base + 2] = _mm256_shuffle_ps::<0x44>(ab_high, cd_high);
                quads[base + 3] = _mm256_shuffle_ps::<0xEE>(ab_high, cd_high);
            }
            for i in 0..4 {
                rows[i].0 = _mm256_permute2f128_ps::<0x20>(quads[i], quads[i + 4]);
                rows[i + 4].0 = _mm256_permute2f128_ps::<0x31>(quads[i], quads[i + 4]);
            }
        }
    }
}

intrinsics! {
    F32x8
    operators {
        Add add => _mm256_add_ps,
        Sub sub => _mm256_sub_ps,
        Mul mul => _mm256_mul_ps,
        Div div => _mm256_div_ps,
    }
    any(mask) => _mm256_movemask_ps(mask) != 0,
    mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c),
    neg_mul_add(a, b, c) => _mm256_fnmadd_ps(a, b, c),
    max(a, b) => _mm256_max_ps(a, b),
    min(a, b) => _mm256_min_ps(a, b),
    sqrt(a) => _mm256_sqrt_ps(a),
    floor(a) => _mm256_floor_ps(a),
    ceil(a) => _mm256_ceil_ps(a),
    round(a) => _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a),
    trunc(a) => _mm256_round_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(a),
    lt(a, b) => _mm256_cmp_ps::<_CMP_LT_OQ>(a, b),
    le(a, b) => _mm256_cmp_ps::<_CMP_LE_OQ>(a, b),
    eq(a, b) => _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b),
    ne(a, b) => _mm256_cmp_ps::<_CMP_NEQ_UQ>(a, b),
    select(mask, yes, no) => _mm256_blendv_ps(no, yes, mask),
    and(a, b) => _mm256_and_ps(a, b),
    or(a, b) => _mm256_or_ps(a, b),
    xor(a, b) => _mm256_xor_ps(a, b),
    int_add(a, b) => float(_mm256_add_epi32(int(a), int(b))),
    int_sub(a, b) => float(_mm256_sub_epi32(int(a), int(b))),
    int_eq(a, b) => float(_mm256_cmpeq_epi32(int(a), int(b))),
    int_to_exponent(a) => float(_mm256_slli_epi32::<23>(int(a))),
    exponent_to_int(a) => float(_mm256_srai_epi32::<23>(int(a))),
    int_to_float(a) => _mm256_cvtepi32_ps(int(a)),
}
