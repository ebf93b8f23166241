//! What each `f32` pooling kernel does with one source pixel. Indices are `i32`, carried in the lanes of `f32` vectors.

use super::loops::{Accumulators, PixelPosition, PoolingRule, load};
use crate::simd::{Simd, Vector};

#[derive(Clone, Copy)]
pub(super) struct Max<'a> {
    pub x: &'a [f32],
}

impl PoolingRule for Max<'_> {
    const USUAL_TAPS: usize = 2;
    const HAS_INDICES: bool = true;

    #[inline(always)]
    fn start<S: Simd>(self, s: S, first: Option<usize>) -> [S::V; 2] {
        [s.splat(f32::NEG_INFINITY), s.bits(first.map_or(u32::MAX, |index| index as u32))]
    }

    #[inline(always)]
    fn tap<S: Simd, const U: usize>(
        self,
        s: S,
        block: &mut Accumulators<S, U>,
        offset: usize,
        from: PixelPosition,
        _: PixelPosition,
    ) {
        let (values, here) = (load::<S, U>(s, self.x, offset), s.bits(from.index as u32));
        for ([best, index], &value) in block.iter_mut().zip(&values) {
            let keeps_best = value.le(*best).or(best.ne(*best));
            (*best, *index) = (keeps_best.select(*best, value), keeps_best.select(*index, here));
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct MaxGrad<'a> {
    pub gradient: &'a [f32],
    pub indices: &'a [f32],
}

impl PoolingRule for MaxGrad<'_> {
    const USUAL_TAPS: usize = 1;

    #[inline(always)]
    fn tap<S: Simd, const U: usize>(
        self,
        s: S,
        block: &mut Accumulators<S, U>,
        offset: usize,
        _: PixelPosition,
        to: PixelPosition,
    ) {
        let (gradients, indices) = (load::<S, U>(s, self.gradient, offset), load::<S, U>(s, self.indices, offset));
        for (at, [sum, _]) in block.iter_mut().enumerate() {
            *sum = *sum + gradients[at].and(indices[at].int_eq(s.bits(to.index as u32)));
        }
    }
}

/// A window's sum is divided by `down[y] · across[x]`.
#[derive(Clone, Copy)]
pub(super) struct Avg<'a> {
    pub x: &'a [f32],
    pub down: &'a [f32],
    pub across: &'a [f32],
}

impl PoolingRule for Avg<'_> {
    const USUAL_TAPS: usize = 2;

    #[inline(always)]
    fn tap<S: Simd, const U: usize>(
        self,
        s: S,
        block: &mut Accumulators<S, U>,
        offset: usize,
        _: PixelPosition,
        _: PixelPosition,
    ) {
        for ([sum, _], &value) in block.iter_mut().zip(&load::<S, U>(s, self.x, offset)) {
            *sum = *sum + value;
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(self, s: S, sum: S::V, to: PixelPosition) -> S::V {
        sum / s.splat(self.down[to.y] * self.across[to.x])
    }
}

/// Each element of a window gets its gradient, divided by `down[y] · across[x]`.
#[derive(Clone, Copy)]
pub(super) struct AvgGrad<'a> {
    pub gradient: &'a [f32],
    pub down: &'a [f32],
    pub across: &'a [f32],
}

impl PoolingRule for AvgGrad<'_> {
    const USUAL_TAPS: usize = 1;

    #[inline(always)]
    fn tap<S: Simd, const U: usize>(
        self,
        s: S,
        block: &mut Accumulators<S, U>,
        offset: usize,
        from: PixelPosition,
        _: PixelPosition,
    ) {
        let share = s.splat((self.down[from.y] * self.across[from.x]).recip());
        for ([sum, _], &gradient) in block.iter_mut().zip(&load::<S, U>(s, self.gradient, offset)) {
            *sum = gradient.mul_add(share, *sum);
        }
    }
}
