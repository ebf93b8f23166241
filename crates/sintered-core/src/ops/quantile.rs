//! Values at a given place in the order of an axis.

use sintered_ir::op::{ArgSort, OrderStatistics};
use smallvec::smallvec;

use super::sort::Rows;
use crate::autograd::Rules;
use crate::dispatch::{Outputs, apply, try_apply};
use crate::error::OrPanic;
use crate::tensor::axis_index;
use crate::{Integer, Result, Tensor};

impl Tensor {
    /// The middle value along `axis`, which is dropped. Of two it is the lower, and with a NaN it is NaN.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([[9i64, 1, 4, 3]]).median(1).to_vec::<i64>(), [3]);
    /// ```
    #[track_caller]
    pub fn median(&self, axis: impl Integer) -> Self {
        self.in_order("median", axis.wide(), &|len| ((len - 1) / 2) as f64)
    }

    /// The value below which the share `q` of `axis` lies, interpolated linearly. With a NaN it is NaN.
    ///
    /// # Panics
    /// Unless `q` is from 0 to 1 and the tensor holds floats.
    #[track_caller]
    pub fn quantile(&self, q: f64, axis: impl Integer) -> Self {
        assert!((0.0..=1.0).contains(&q), "quantile: q must be from 0 to 1, not {q}");
        assert!(
            self.dtype().is_float(),
            "quantile: needs a float tensor, not {}; convert it with `cast`",
            self.dtype()
        );
        self.in_order("quantile", axis.wide(), &|len| q * (len - 1) as f64)
    }

    /// The value of the rank that `place` gives for the length of the axis. Between two ranks it is interpolated.
    #[track_caller]
    fn in_order(&self, op: &str, axis: i64, place: &dyn Fn(usize) -> f64) -> Self {
        let x = self.with_an_axis();
        let axis = axis_index(op, axis, x.shape()).or_panic();
        assert!(x.size(axis) > 0, "{op}: axis {axis} of shape {:?} holds no elements", x.shape());
        let (rows, place) = (Rows::along(&x, axis).or_panic(), place(x.size(axis)));
        let ranks = OrderStatistics { first: place as usize, count: if place.fract() == 0.0 { 1 } else { 2 } };
        let mut values = rows.matrix.gather(1, &apply(op, ranks, &[&rows.sortable()]));
        if values.size(1) == 2 {
            values = values.narrow(1, 0, 1).lerp(values.narrow(1, 1, 1), place.fract());
        }
        rows.restore(&values).squeeze(axis)
    }
}

impl Rules for OrderStatistics {
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (x, keep) = (inputs[0], inputs[0].size(1));
        let order = try_apply("argsort", ArgSort { descending: false, keep }, &[x])?.swap_remove(0);
        // NaN sorts last.
        let last = order.try_narrow(1, -1, 1)?;
        Ok(smallvec![x.try_gather(1, &last)?.is_nan().where_cond(&last, order.narrow(1, self.first, self.count))])
    }
}
