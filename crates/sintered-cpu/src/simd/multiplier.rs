//! The instruction at the heart of a matrix product: a set's own multiply-add, or a dot product of `bf16` pairs.

use super::vector::{Simd, Splat, Vector};

type V<M> = <<M as Multiplier>::Set as Splat>::V;

pub(crate) trait Multiplier: Copy {
    type Set: Simd;

    fn set(self) -> Self::Set;

    /// As [`Simd::enter`], with whatever else the instruction needs.
    fn enter_multiplier<R>(self, f: impl FnOnce() -> R) -> R;

    /// `sum + a · b` in each lane.
    fn multiply_add(self, a: V<Self>, b: V<Self>, sum: V<Self>) -> V<Self>;
}

impl<S: Simd> Multiplier for S {
    type Set = S;

    #[inline(always)]
    fn set(self) -> S {
        self
    }

    #[inline(always)]
    fn enter_multiplier<R>(self, f: impl FnOnce() -> R) -> R {
        self.enter(f)
    }

    #[inline(always)]
    fn multiply_add(self, a: S::V, b: S::V, sum: S::V) -> S::V {
        a.mul_add(b, sum)
    }
}
