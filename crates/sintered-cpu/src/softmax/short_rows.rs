//! Rows that fit in one vector. A square of them is transposed, so that each lane has a row and none is idle.

use crate::simd::ragged::{load, store};
use crate::simd::{MAX_LANES, Simd, Vector, math};

/// Up to `LANES` rows, with a vector for each column.
pub(super) struct Square<S: Simd> {
    s: S,
    columns: [S::V; MAX_LANES],
    width: usize,
}

impl<S: Simd> Square<S> {
    /// From the first `LANES` rows of `x`, or as many as it has.
    #[inline(always)]
    pub fn load(s: S, x: &[f32], width: usize) -> Self {
        let mut columns = [s.zero(); MAX_LANES];
        for (row, vector) in columns[..S::LANES].iter_mut().enumerate() {
            // Lanes beyond the row hold the next one, and end up in columns that are not used.
            if row * width < x.len() {
                *vector = load(s, &x[row * width..]);
            }
        }
        s.transpose(&mut columns);
        Self { s, columns, width }
    }

    /// Subtracts each row's largest element, and returns those. A NaN is passed over, since it reaches every result
    /// through the sum.
    #[inline(always)]
    pub fn subtract_largest(&mut self) -> S::V {
        let mut largest = self.s.splat(f32::NEG_INFINITY);
        for x in &self.columns[..self.width] {
            largest = x.max(largest);
        }
        for x in &mut self.columns[..self.width] {
            *x = *x - largest;
        }
        largest
    }

    /// The logarithm of each row's sum of exponentials.
    #[inline(always)]
    pub fn log_sum(&self) -> S::V {
        let mut sum = self.s.zero();
        for &x in &self.columns[..self.width] {
            sum = sum + math::exp(self.s, x);
        }
        math::log(self.s, sum)
    }

    /// Writes the softmax of each row, or its logarithm, for as many rows as `out` has.
    #[inline(always)]
    pub fn softmax(mut self, log: bool, out: &mut [f32]) {
        let (s, width) = (self.s, self.width);
        self.subtract_largest();
        if log {
            let log_sum = self.log_sum();
            for x in &mut self.columns[..width] {
                *x = *x - log_sum;
            }
        } else {
            let mut sum = s.zero();
            for x in &mut self.columns[..width] {
                *x = math::exp(s, *x);
                sum = sum + *x;
            }
            let scale = s.splat(1.0) / sum;
            for x in &mut self.columns[..width] {
                *x = *x * scale;
            }
        }
        s.transpose(&mut self.columns);
        for (start, &row) in (0..out.len()).step_by(width).zip(&self.columns) {
            // What spills into the next row is written over.
            store(s, &mut out[start..], row);
        }
    }
}
