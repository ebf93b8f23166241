//! Products of a few rows of activations. Reading the weights is all the time that they should take, so each weight
//! goes from memory to a register, is widened there, and is never stored.

use std::ops::Range;

use super::arguments::{NarrowArguments, ResultRectangle};
use super::weights::{BLOCK, NarrowElement, WeightRow};
use crate::partition::subranges;
use crate::simd::{Simd, Vector, prefetch, ragged};

/// How many bytes ahead of its reads a thread fetches. On a Zen 5, one stream that is fetched 2 to 4 KB ahead is a
/// tenth faster than four side by side, and a quarter faster than one that is left to the processor.
const AHEAD: usize = 3072;
const LINE: usize = 64;

/// Fills `columns` of the result of `x·wᵀ`, as dot products.
pub(super) fn dots<S: Simd, N: NarrowElement>(
    s: S,
    call: &NarrowArguments<'_, N>,
    columns: Range<usize>,
    out: &mut ResultRectangle<'_>,
) {
    const MOST: usize = 4;
    if !S::TUNED {
        return (0..call.m).for_each(|row| dot::<S, N, 1>(s, call, row, &columns, out));
    }
    // Further rows of activations find a few rows of weights still in the first-level cache.
    for columns in subranges(columns.clone(), if call.m > MOST { 4 } else { columns.len() }) {
        for rows in subranges(0..call.m, MOST) {
            [dot::<S, N, 1>, dot::<S, N, 2>, dot::<S, N, 3>, dot::<S, N, MOST>][rows.len() - 1](
                s, call, rows.start, &columns, out,
            );
        }
    }
}

/// Fills `columns` of `R` rows of the result, from `top`.
fn dot<S: Simd, N: NarrowElement, const R: usize>(
    s: S,
    call: &NarrowArguments<'_, N>,
    top: usize,
    columns: &Range<usize>,
    out: &mut ResultRectangle<'_>,
) {
    s.enter(
        #[inline(always)]
        || {
            let k = call.weights.columns;
            let xs = activation_rows::<R>(call.x, top, k);
            for column in columns.clone() {
                let (row, mut sums) = (call.weights.row(column), [s.zero(); R]);
                for block in 0..k / BLOCK {
                    // SAFETY: the rows of both factors have `k` elements.
                    unsafe { add_block(s, &mut sums, xs, row, block) };
                }
                for at in (k - k % BLOCK..k).step_by(S::LANES) {
                    let w = row.vector(s, at);
                    for r in 0..R {
                        sums[r] = w.mul_add(ragged::load(s, &xs[r][at..]), sums[r]);
                    }
                }
                let bias = call.bias.map_or(0.0, |bias| bias[column]);
                for r in 0..R {
                    out.row(top + r, column..column + 1)[0] = s.sum(sums[r]) + bias;
                }
            }
        },
    );
}

/// `R` rows of `k` activations, from row `top`.
#[inline(always)]
fn activation_rows<const R: usize>(x: &[f32], top: usize, k: usize) -> [&[f32]; R] {
    std::array::from_fn(|r| &x[(top + r) * k..][..k])
}

/// A block is summed by itself, so that it needs one scaling, and need not wait for the block before it.
///
/// # Safety
/// `row` and each of `xs` must have all of the block.
#[inline(always)]
unsafe fn add_block<S: Simd, N: NarrowElement, const R: usize>(
    s: S,
    sums: &mut [S::V; R],
    xs: [&[f32]; R],
    row: WeightRow<'_, N>,
    block: usize,
) {
    // SAFETY: the caller's promise.
    let (values, scale) = unsafe { row.block(block) };
    for line in 0..BLOCK * size_of::<N>() / LINE {
        prefetch(values.as_ptr().wrapping_byte_add(AHEAD + line * LINE).cast());
    }
    let mut partial = [s.zero(); R];
    for vector in 0..BLOCK / S::LANES {
        let w = N::widen(s, &values[vector * S::LANES..]);
        for r in 0..R {
            // SAFETY: the caller's promise.
            let x = unsafe { s.read(xs[r].as_ptr().add(block * BLOCK + vector * S::LANES)) };
            partial[r] = if vector == 0 { w * x } else { w.mul_add(x, partial[r]) };
        }
    }
    for r in 0..R {
        sums[r] = if N::SCALED { partial[r].mul_add(s.splat(scale), sums[r]) } else { partial[r] + sums[r] };
    }
}

/// Fills `columns` of the result of `x·w`, as sums of scaled rows of weights. They start at a multiple of a block.
pub(super) fn sums<S: Simd, N: NarrowElement>(
    s: S,
    call: &NarrowArguments<'_, N>,
    columns: Range<usize>,
    out: &mut ResultRectangle<'_>,
) {
    /// Rows of weights that are added to the result at once.
    const GROUP: usize = 8;
    for r in 0..call.m {
        let row = out.row(r, columns.clone());
        match call.bias {
            Some(bias) => row.copy_from_slice(&bias[columns.clone()]),
            None => row.fill(0.0),
        }
    }
    s.enter(
        #[inline(always)]
        || {
            for first in (0..call.k).step_by(GROUP) {
                let count = GROUP.min(call.k - first);
                let rows = call.weights.rows::<GROUP>(first, first + count - 1);
                for at in columns.clone().step_by(S::LANES) {
                    let mut wide = [s.zero(); GROUP];
                    for i in 0..GROUP {
                        prefetch(rows[i].values.as_ptr().wrapping_add(GROUP * call.weights.columns + at).cast());
                        wide[i] = rows[i].vector(s, at);
                    }
                    for r in 0..call.m {
                        let (xs, mut sum) = (&call.x[r * call.k + first..][..count], s.zero());
                        for i in 0..GROUP {
                            if i < count {
                                sum = wide[i].mul_add(s.splat(xs[i]), sum);
                            }
                        }
                        let to = out.row(r, at..columns.end);
                        ragged::store(s, to, sum + ragged::load(s, to));
                    }
                }
            }
        },
    );
}
