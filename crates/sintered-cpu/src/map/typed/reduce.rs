//! Adds a run of `f64`s or integers to the totals of a reduction.

use sintered_ir::DType;
use sintered_ir::op::Reduction;

use crate::map::totals::{Partial, Reducer};
use crate::map::view::TileView;
use crate::simd::{Isa, Simd};

/// From this length on, a fold of floats has enough independent chains to fill a few vectors.
const LONG_ROW: usize = 128;

impl Reducer {
    /// # Safety
    /// `values` must be dense, and both views valid for `size`. No other thread may use the totals.
    pub(super) unsafe fn add_run(&self, isa: Isa, values: TileView, size: [usize; 2], totals: TileView) {
        // With one total for them all, the rows count as one.
        let [rows, columns] = if totals.strides == [0, 0] { [1, size[0] * size[1]] } else { size };
        macro_rules! each_row {
            ($T:ty, $add:ident) => {
                with_simd!(isa, |s| s.enter(
                    #[inline(always)]
                    // SAFETY: the caller's promise.
                    move || unsafe {
                        for row in 0..rows {
                            let row_values = values.start.cast::<$T>().add(row * columns);
                            self.$add(std::slice::from_raw_parts(row_values, columns), totals.at([row, 0]));
                        }
                    }
                ))
            };
        }
        match values.dtype {
            DType::F64 => each_row!(f64, add_floats),
            DType::I64 => each_row!(i64, add_integers),
            DType::I32 => each_row!(i32, add_integers),
            DType::U8 | DType::Bool => each_row!(u8, add_integers),
            other => unreachable!("{other} values are reduced as f64"),
        }
    }

    #[inline(always)]
    unsafe fn add_floats(&self, values: &[f64], totals: TileView) {
        let (to, stride) = (totals.start.cast(), totals.strides[1]);
        if stride != 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.merge_floats(to, stride, values.len(), |at| Partial::single(values[at])) };
        }
        let (count, mut squares) = (values.len() as f64, 0.0);
        let value = match self.reduction {
            Reduction::Sum | Reduction::Mean => fold(values, 0.0, |x| x, |a, b| a + b),
            Reduction::Prod => fold(values, 1.0, |x| x, |a, b| a * b),
            Reduction::Max => fold(values, f64::NEG_INFINITY, |x| x, |a, b| if (a > b) | a.is_nan() { a } else { b }),
            Reduction::Min => fold(values, f64::INFINITY, |x| x, |a, b| if (a < b) | a.is_nan() { a } else { b }),
            // The two-pass algorithm, with a mean that is summed from the distances to the first value.
            Reduction::Variance => {
                let mean = values[0] + fold(values, 0.0, |x| x - values[0], |a, b| a + b) / count;
                squares = fold(values, 0.0, |x| (x - mean) * (x - mean), |a, b| a + b);
                mean
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.merge_floats(to, 1, 1, |_| Partial { value, squares, count }) };
    }

    #[inline(always)]
    unsafe fn add_integers<T: Copy + Ord + Into<i64>>(&self, values: &[T], totals: TileView) {
        let (to, stride) = (totals.start.cast(), totals.strides[1]);
        if stride != 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.merge_integers(to, stride, values.len(), |at| values[at].into()) };
        }
        let value = match self.reduction {
            Reduction::Max => values.iter().fold(values[0], |a, &b| a.max(b)).into(),
            Reduction::Min => values.iter().fold(values[0], |a, &b| a.min(b)).into(),
            Reduction::Prod => values.iter().fold(1i64, |a, &b| a.wrapping_mul(b.into())),
            _ => values.iter().fold(0i64, |a, &b| a.wrapping_add(b.into())),
        };
        // SAFETY: the caller's promise.
        unsafe { self.merge_integers(to, 1, 1, |_| value) };
    }
}

/// Combines the `term` of each value, in an order that depends only on their number.
#[inline(always)]
fn fold(values: &[f64], identity: f64, term: impl Fn(f64) -> f64, combine: impl Fn(f64, f64) -> f64) -> f64 {
    if values.len() < LONG_ROW {
        fold_in_chains::<4>(values, identity, term, combine)
    } else {
        fold_in_chains::<32>(values, identity, term, combine)
    }
}

#[inline(always)]
fn fold_in_chains<const N: usize>(
    values: &[f64],
    identity: f64,
    term: impl Fn(f64) -> f64,
    combine: impl Fn(f64, f64) -> f64,
) -> f64 {
    let (groups, rest) = values.as_chunks::<N>();
    let mut chains = [identity; N];
    for group in groups {
        for chain in 0..N {
            chains[chain] = combine(chains[chain], term(group[chain]));
        }
    }
    let mut four = [identity; 4];
    for group in chains.as_chunks::<4>().0 {
        for chain in 0..4 {
            four[chain] = combine(four[chain], group[chain]);
        }
    }
    let of_rest = rest.iter().fold(identity, |total, &x| combine(total, term(x)));
    combine(combine(combine(four[0], four[2]), combine(four[1], four[3])), of_rest)
}
