//! Vectors of `f64` and of wrapping `i64`, with just the operations that a product needs.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::Pod;

use crate::simd::Simd;
#[cfg(target_arch = "aarch64")]
use crate::simd::neon::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2, avx512::Avx512};

/// A 64-bit number.
pub(crate) trait Element: Pod + Send + Sync {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

impl Element for f64 {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self + other
    }

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        self * other
    }
}

impl Element for i64 {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }
}

/// An instruction set that this processor has, with vectors of `T`.
pub(super) trait Lanes<T: Element>: Copy + Send + Sync + 'static {
    /// Exactly [`Lanes::COUNT`] elements.
    type Vector: Copy;

    const COUNT: usize = size_of::<Self::Vector>() / size_of::<T>();
    /// The most vectors across a register tile.
    const TILE_VECTORS: usize;
    const TILE_WIDTH: usize = Self::COUNT * Self::TILE_VECTORS;

    /// As [`Simd::enter`].
    fn within<R>(self, f: impl FnOnce() -> R) -> R;
    fn repeat(self, x: T) -> Self::Vector;
    fn plus(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a · b + c`.
    fn times_plus(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
}

/// As `with_simd!`, for the [`Lanes`] of `f64`.
macro_rules! with_f64_lanes {
    ($isa:expr, |$lanes:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DetectedIsa::Avx512($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DetectedIsa::Avx2($lanes) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::DetectedIsa::Neon($lanes) => $body,
            _ => {
                let $lanes = $crate::matmul::wide::lanes::Pairs;
                $body
            }
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! lanes {
    ($set:ty, $element:ty, $vector:ty, $repeat:ident, $plus:ident, |$a:ident, $b:ident, $c:ident| $times_plus:expr) => {
        impl Lanes<$element> for $set {
            type Vector = $vector;

            const TILE_VECTORS: usize = crate::matmul::view::tile_vectors::<$set>();

            #[inline(always)]
            fn within<R>(self, f: impl FnOnce() -> R) -> R {
                self.enter(f)
            }

            #[inline(always)]
            fn repeat(self, x: $element) -> $vector {
                // SAFETY: `self` proves the instruction set.
                unsafe { $repeat(x) }
            }

            #[inline(always)]
            fn plus(self, a: $vector, b: $vector) -> $vector {
                // SAFETY: `self` proves the instruction set.
                unsafe { $plus(a, b) }
            }

            #[inline(always)]
            fn times_plus(self, $a: $vector, $b: $vector, $c: $vector) -> $vector {
                // SAFETY: `self` proves the instruction set.
                unsafe { $times_plus }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
lanes!(Avx512, f64, __m512d, _mm512_set1_pd, _mm512_add_pd, |a, b, c| _mm512_fmadd_pd(a, b, c));
#[cfg(target_arch = "x86_64")]
lanes!(Avx512, i64, __m512i, _mm512_set1_epi64, _mm512_add_epi64, |a, b, c| {
    _mm512_add_epi64(_mm512_mullo_epi64(a, b), c)
});
#[cfg(target_arch = "x86_64")]
lanes!(Avx2, f64, __m256d, _mm256_set1_pd, _mm256_add_pd, |a, b, c| _mm256_fmadd_pd(a, b, c));
#[cfg(target_arch = "aarch64")]
lanes!(Neon, f64, float64x2_t, vdupq_n_f64, vaddq_f64, |a, b, c| vfmaq_f64(c, a, b));

/// Plain arrays of two elements, for the sets that cannot multiply vectors of them.
#[derive(Clone, Copy)]
pub(super) struct Pairs;

impl<T: Element> Lanes<T> for Pairs {
    type Vector = [T; 2];

    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn within<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn repeat(self, x: T) -> [T; 2] {
        [x; 2]
    }

    #[inline(always)]
    fn plus(self, a: [T; 2], b: [T; 2]) -> [T; 2] {
        [a[0].plus(b[0]), a[1].plus(b[1])]
    }

    #[inline(always)]
    fn times_plus(self, a: [T; 2], b: [T; 2], c: [T; 2]) -> [T; 2] {
        self.plus([a[0].times(b[0]), a[1].times(b[1])], c)
    }
}
