//! Batches of products that are too small to fill a vector, such as 3x3 rotations. Each lane takes a matrix of its own.
//!
//! A vector's worth of matrices is transposed, so that one vector holds the same element of each. Their product is then
//! the scalar algorithm on vectors, and its results are transposed back. Intel's MKL calls this the compact layout.

use std::array::from_fn;

use sintered_ir::Fault;
use smallvec::smallvec;

use super::problem::{StridedBatch, StridedProduct};
use super::split::SplitK;
use super::square::{read_transposed, write_rows};
use super::view::LINE;
use crate::product::{Epilogue, Factors, Product};
use crate::scratch::ThreadScratch;
use crate::simd::ragged::store;
use crate::simd::{Isa, MAX_LANES, Simd, Vector, prefetch};

/// The columns of a result that are summed at once.
const COLUMNS: usize = 4;

pub(super) struct TinyMatmul {
    isa: Isa,
    sizes: [usize; 4],
    left: InterleavedFactor,
    right: InterleavedFactor,
}

/// A factor, and where its elements are once they have been transposed.
struct InterleavedFactor {
    from: StridedBatch,
    /// Whether the whole batch has the same matrix.
    is_shared: bool,
    /// Where the first matrices start.
    even_starts: [usize; MAX_LANES],
    /// Each matrix is read as `runs` runs of `run_len` neighbouring elements, `run_stride` apart.
    runs: usize,
    run_len: usize,
    run_stride: usize,
    /// In vectors, from one row to the next and from one column to the next.
    steps: [usize; 2],
}

impl InterleavedFactor {
    fn new(from: StridedBatch, [rows, columns]: [usize; 2]) -> Self {
        let StridedBatch { row_stride, column_stride, .. } = from;
        let span = |len: usize, stride: usize| (len - 1) * stride + 1;
        let (row_span, column_span) = (span(columns, column_stride), span(rows, row_stride));
        let whole = (1, row_span + column_span - 1, 0, [row_stride, column_stride]);
        let by_rows = (rows, row_span, row_stride, [row_span, column_stride]);
        let by_columns = (columns, column_span, column_stride, [row_stride, column_span]);
        let squares =
            |&(runs, len, ..): &(usize, usize, usize, [usize; 2])| runs.saturating_mul(len.div_ceil(MAX_LANES));
        let (runs, run_len, run_stride, steps) =
            [whole, by_rows, by_columns].into_iter().min_by_key(squares).unwrap_or(whole);
        let is_shared = from.batch.iter().all(|&(_, stride)| stride == 0);
        Self { even_starts: from_fn(|lane| from.offset(lane)), from, is_shared, runs, run_len, run_stride, steps }
    }

    /// The vectors that it takes, with room for the excess of the last square.
    fn vectors(&self) -> usize {
        self.runs * self.run_len + MAX_LANES
    }

    /// Transposes `count` matrices from `first` on. Any further lanes repeat the last of them.
    #[inline(always)]
    fn interleave<S: Simd>(&self, s: S, data: &[f32], (first, count): (usize, usize), to: &mut [f32]) {
        let stride = self.from.batch.last().map_or(0, |&(_, stride)| stride);
        let uneven;
        let (data, starts, last_start) = if self.from.batch.len() == 1 && count == S::LANES {
            (&data[first * stride..], &self.even_starts, (S::LANES - 1) * stride)
        } else {
            uneven = from_fn(|lane| self.from.offset(first + lane.min(count - 1)));
            (data, &uneven, uneven.into_iter().max().unwrap_or(0))
        };
        for run in 0..self.runs {
            for at in (0..self.run_len).step_by(S::LANES) {
                let from = &data[run * self.run_stride + at..];
                let to = to[(run * self.run_len + at) * S::LANES..][..S::LANES * S::LANES].as_mut_ptr();
                let row = |lane: usize| from.as_ptr().wrapping_add(starts[lane]);
                // Many short runs side by side are not a stream that the processor would fetch by itself.
                if stride >= LINE {
                    (0..S::LANES).for_each(|lane| prefetch(row(lane).wrapping_add(2 * S::LANES * stride)));
                }
                // SAFETY: no row is read past the end of the data, and `to` has just been cut to a square.
                unsafe {
                    let square = read_transposed(s, from[last_start..].len(), row);
                    write_rows(s, square, S::LANES, |element| to.add(element * S::LANES));
                }
            }
        }
    }
}

impl TinyMatmul {
    /// `None` unless this is faster than a register tile for each matrix.
    pub fn new(isa: Isa, product: &StridedProduct) -> Option<Self> {
        /// The most floats that a matrix of each factor and one of the result may take, so that a vector's worth of them
        /// stays in the L1 cache.
        const MAX_FLOATS: usize = 512;
        /// Beyond this many multiply-adds a register tile is faster, on a Zen 5.
        const MAX_WORK: usize = 1024;
        /// Longer rows are left to dot products.
        const MAX_ROW: usize = 63;

        let StridedProduct { mut sizes, mut left, right } = product.clone();
        // The rows of one tall matrix are a batch too, if a register tile would have most of its lanes empty.
        if let [1, m, k @ ..=MAX_ROW, n] = sizes
            && 4 * n <= isa.lanes()
            && left.has_contiguous_rows()
        {
            (sizes, left.batch) = ([m, 1, k, n], smallvec![(m, left.row_stride)]);
        }
        let [batch, m, k, n] = sizes;
        if batch < isa.lanes() || !(1..=MAX_WORK).contains(&(m * n).saturating_mul(k)) {
            return None;
        }
        let (left, right) = (InterleavedFactor::new(left, [m, k]), InterleavedFactor::new(right, [k, n]));
        (left.vectors() + right.vectors() + m * n <= MAX_FLOATS).then_some(Self { isa, sizes, left, right })
    }

    /// Multiplies as many matrices as `result` has room for, which is at most one for each lane. If the scratch
    /// memory `is_warm`, it still holds any factor that all the matrices share.
    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        s: S,
        factors: Factors<'_>,
        (first, is_warm): (usize, bool),
        scratch: &mut [f32],
        result: &mut [f32],
    ) {
        let [_, m, _, n] = self.sizes;
        let (len, count) = (m * n, result.len() / (m * n));
        let (left, scratch) = scratch.split_at_mut(self.left.vectors() * S::LANES);
        let (right, sums) = scratch.split_at_mut(self.right.vectors() * S::LANES);
        for (factor, data, to) in [(&self.left, factors.first, &mut *left), (&self.right, factors.second, &mut *right)]
        {
            if !(is_warm && factor.is_shared) {
                factor.interleave(s, data, (first, count), to);
            }
        }
        for i in 0..m {
            for j in (0..n).step_by(COLUMNS) {
                // SAFETY: both factors have just been interleaved, and this is an element of their product.
                let totals =
                    unsafe { if n == 1 { self.dot(s, [left, right], i) } else { self.sums(s, [left, right], i, j) } };
                // Past the end of a row they are overwritten by the next one.
                let to = &mut sums[(i * n + j) * S::LANES..][..COLUMNS * S::LANES];
                for (column, total) in totals.into_iter().enumerate() {
                    let bias = factors.bias.and_then(|bias| bias.get(j + column));
                    s.store(
                        &mut to[column * S::LANES..],
                        if let Some(&bias) = bias { total + s.splat(bias) } else { total },
                    );
                }
            }
        }
        if len == 1 {
            return store(s, result, s.load(sums));
        }
        if count < S::LANES {
            for (lane, matrix) in result.chunks_exact_mut(len).enumerate() {
                matrix.iter_mut().zip(sums[lane..].iter().step_by(S::LANES)).for_each(|(to, &sum)| *to = sum);
            }
            return;
        }
        let result = result.as_mut_ptr();
        for at in (0..len).step_by(S::LANES) {
            let sums = sums[at * S::LANES..][..S::LANES * S::LANES].as_ptr();
            // SAFETY: `sums` has just been cut to a square, and the result has a matrix of `len` for each lane.
            unsafe {
                let square = read_transposed(s, S::LANES, |element| sums.add(element * S::LANES));
                write_rows(s, square, len - at, |lane| result.add(lane * len + at));
            }
        }
    }

    /// As [`TinyMatmul::sums`] for a result of one column, whose terms are dealt to the sums in turn.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn dot<S: Simd>(&self, s: S, [left, right]: [&[f32]; 2], i: usize) -> [S::V; COLUMNS] {
        let ([_, _, k, _], mut sums) = (self.sizes, [s.zero(); COLUMNS]);
        let ([left_row, left_column], [right_row, _]) = (self.left.steps, self.right.steps);
        for p in 0..k {
            // SAFETY: these are elements of the factors.
            let (x, y) = unsafe {
                (
                    s.read(left.as_ptr().add((i * left_row + p * left_column) * S::LANES)),
                    s.read(right.as_ptr().add(p * right_row * S::LANES)),
                )
            };
            sums = [sums[1], sums[2], sums[3], x.mul_add(y, sums[0])];
        }
        [(sums[0] + sums[1]) + (sums[2] + sums[3]); COLUMNS]
    }

    /// The elements of row `i` from column `j` on. Past the last column, that one is summed again.
    ///
    /// # Safety
    /// The factors must have their interleaved lengths, and `i, j` lie in the result.
    #[inline(always)]
    unsafe fn sums<S: Simd>(&self, s: S, [left, right]: [&[f32]; 2], i: usize, j: usize) -> [S::V; COLUMNS] {
        let ([_, _, k, n], mut sums) = (self.sizes, [s.zero(); COLUMNS]);
        let ([left_row, left_column], [right_row, right_column]) = (self.left.steps, self.right.steps);
        for p in 0..k {
            // SAFETY: these are elements of the factors.
            unsafe {
                let x = s.read(left.as_ptr().add((i * left_row + p * left_column) * S::LANES));
                for (column, sum) in sums.iter_mut().enumerate() {
                    let at = p * right_row + (j + column).min(n - 1) * right_column;
                    *sum = x.mul_add(s.read(right.as_ptr().add(at * S::LANES)), *sum);
                }
            }
        }
        sums
    }
}

impl Product for TinyMatmul {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        /// Transposing an element, in multiply-adds.
        const TRANSPOSING: usize = 8;

        let ([batch, m, k, n], lanes) = (self.sizes, self.isa.lanes());
        let vectors = self.left.vectors() + self.right.vectors() + m * n + MAX_LANES;
        let work = batch as f64 * (2 * m * k * n + TRANSPOSING * vectors) as f64;
        SplitK::new(1, [batch * m, n]).run((batch.div_ceil(lanes), work), result, epilogue, &|tasks, result, feed| {
            let mut scratch = ThreadScratch::new::<f32>(vectors * lanes);
            let scratch = scratch.slice(vectors * lanes);
            for task in tasks.clone() {
                let rows = task * lanes * m..batch.min((task + 1) * lanes) * m;
                // SAFETY: each task has its own matrices.
                let result = unsafe { result.slice(rows.start * n..rows.end * n) };
                with_simd!(self.isa, |s| s.enter(
                    #[inline(always)]
                    || self.multiply(s, factors, (task * lanes, task > tasks.start), scratch, result)
                ));
                feed.push(rows, 0..n);
            }
        })
    }
}
