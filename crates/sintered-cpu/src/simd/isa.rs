//! The instruction set as a value: which ones this processor has, which one is used, and how a kernel reaches it.

use std::fmt;
use std::sync::LazyLock;

use sintered_ir::Invalid;

use super::multiplier::Multiplier;
#[cfg(target_arch = "aarch64")]
use super::neon;
#[cfg(any(test, not(target_arch = "x86_64")))]
use super::portable;
use super::vector::Simd;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512, sse2};

/// An instruction set that kernels can be run on.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) DetectedIsa);

/// Each variant holds the proof that the processor has that set.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DetectedIsa {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Scalar(Fallback),
    /// Has the lanes and registers of AVX-512, so that its tiling is tested on every machine.
    #[cfg(test)]
    Wide(portable::Portable<16>),
}

/// The set that every processor of the target has.
#[cfg(target_arch = "x86_64")]
type Fallback = sse2::Sse2;
#[cfg(not(target_arch = "x86_64"))]
type Fallback = portable::Portable<4>;

/// Evaluates `$body` with `$s` bound to the [`Simd`] value of an [`Isa`]. It is compiled once for each set.
macro_rules! with_simd {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DetectedIsa::Avx512($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DetectedIsa::Avx2($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::DetectedIsa::Neon($s) => $body,
            $crate::simd::DetectedIsa::Scalar($s) => $body,
            #[cfg(test)]
            $crate::simd::DetectedIsa::Wide($s) => $body,
        }
    };
}

impl Isa {
    /// The sets that this processor has, best first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        let proofs = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(DetectedIsa::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(DetectedIsa::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(DetectedIsa::Neon),
            Some(DetectedIsa::Scalar(Fallback {})),
            #[cfg(test)]
            Some(DetectedIsa::Wide(portable::Portable)),
        ];
        proofs.into_iter().flatten().map(Self)
    }

    /// The set for rows of this many floats: one with shorter vectors if they hold a row. A masked store of half a
    /// vector takes far longer than a plain one.
    pub(crate) fn for_rows_of(self, floats: usize) -> Self {
        #[cfg(target_arch = "x86_64")]
        if matches!(self.0, DetectedIsa::Avx512(_))
            && floats <= avx2::Avx2::LANES
            && let Some(narrower) = avx2::Avx2::detect()
        {
            return Self(DetectedIsa::Avx2(narrower));
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = floats;
        self
    }

    /// The lanes of a vector.
    pub(crate) fn lanes(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::LANES
        }
        with_simd!(self, |s| of(s))
    }

    /// The lanes of a vector, if this is AVX2 or AVX-512.
    pub(crate) fn avx_lanes(self) -> Option<usize> {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            DetectedIsa::Avx512(_) => Some(avx512::Avx512::LANES),
            #[cfg(target_arch = "x86_64")]
            DetectedIsa::Avx2(_) => Some(avx2::Avx2::LANES),
            _ => None,
        }
    }

    /// The best set, or the one that `SINTERED_ISA` names.
    pub fn chosen() -> Result<Self, Invalid> {
        static CHOSEN: LazyLock<Result<Isa, Invalid>> = LazyLock::new(|| {
            // This runs once, before the first kernel.
            crate::unoptimised::warn();
            Isa::named(&std::env::var("SINTERED_ISA").unwrap_or_default())
        });
        CHOSEN.clone()
    }

    /// The available set of this name, or the best if the name is blank.
    pub(super) fn named(wanted: &str) -> Result<Self, Invalid> {
        let mut names = String::new();
        for isa in Self::available() {
            if wanted.trim().is_empty() || wanted.trim().eq_ignore_ascii_case(isa.name()) {
                return Ok(isa);
            }
            names += if names.is_empty() { "" } else { ", " };
            names += isa.name();
        }
        Err(Invalid(format!("SINTERED_ISA is {wanted:?}, but this processor has only: {names}")))
    }

    pub(super) fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            DetectedIsa::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            DetectedIsa::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            DetectedIsa::Neon(_) => "neon",
            DetectedIsa::Scalar(_) => "scalar",
            #[cfg(test)]
            DetectedIsa::Wide(_) => "portable-16",
        }
    }

    /// The multiplier for lanes that each hold two `bf16`s, if the processor has one for this set's vectors.
    pub(crate) fn bf16_dots(self) -> Option<impl Multiplier> {
        #[cfg(target_arch = "x86_64")]
        return if let DetectedIsa::Avx512(set) = self.0 { set.bf16_dots() } else { None };
        #[cfg(not(target_arch = "x86_64"))]
        None::<Fallback>
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
