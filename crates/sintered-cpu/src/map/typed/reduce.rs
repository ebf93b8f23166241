//! Adds a run of floats or integers to the totals of a reduction.

use sintered_ir::DType;
use sintered_ir::op::Reduction;

use crate::map::totals::{Partial, Reducer};
use crate::map::view::TileView;
use crate::simd::{Isa, Simd, fold, largest_number};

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
            DType::F32 => each_row!(f32, add_floats),
            DType::I64 => each_row!(i64, add_integers),
            DType::I32 => each_row!(i32, add_integers),
            DType::U8 | DType::Bool => each_row!(u8, add_integers),
            other => unreachable!("{other} values are reduced as f32"),
        }
    }

    #[inline(always)]
    unsafe fn add_floats<T: Copy + Into<f64> + PartialOrd>(&self, values: &[T], totals: TileView) {
        let (to, stride) = (totals.start.cast(), totals.strides[1]);
        if stride != 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.merge_floats(to, stride, values.len(), |at| Partial::single(values[at].into())) };
        }
        let (count, mut squares) = (values.len() as f64, 0.0);
        // Looking for NaN apart leaves a choice that is one instruction.
        let has_nan = || values.iter().fold(false, |found, x| found | x.partial_cmp(x).is_none());
        let value = match self.reduction {
            Reduction::Sum | Reduction::Mean => fold(values, 0.0, T::into, |a, b| a + b),
            Reduction::Prod => fold(values, 1.0, T::into, |a, b| a * b),
            Reduction::Max | Reduction::Min if has_nan() => f64::NAN,
            Reduction::Max => largest_number(values),
            Reduction::Min => fold(values, f64::INFINITY, T::into, |a, b| if b < a { b } else { a }),
            // The two-pass algorithm, with a mean that is summed from the distances to the first value.
            Reduction::Variance => {
                let first: f64 = values[0].into();
                let mean = first + fold(values, 0.0, |x| x.into() - first, |a, b| a + b) / count;
                squares = fold(values, 0.0, |x| (x.into() - mean) * (x.into() - mean), |a, b| a + b);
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
