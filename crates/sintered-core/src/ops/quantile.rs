//! Values at a given place in the order of an axis.

use crate::error::OrPanic;
use crate::tensor::axis_index;
use crate::{Integer, Tensor};

impl Tensor {
    /// The middle value along `axis`, which is dropped. Of two it is the lower, and with a NaN it is NaN.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([[9i64, 1, 4, 3]]).median(1).to_vec::<i64>(), [3]);
    /// ```
    #[track_caller]
    pub fn median(&self, axis: impl Integer) -> Self {
        self.in_order("median", axis, |ranked, len| ranked((len - 1) / 2))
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
        self.in_order("quantile", axis, |ranked, len| {
            let place = q * (len - 1) as f64;
            let (below, share) = (ranked(place as usize), place.fract());
            if share == 0.0 { below } else { below.lerp(ranked(place as usize + 1), share) }
        })
    }

    /// `choose` gets the values of each rank, and how many ranks there are.
    #[track_caller]
    fn in_order(&self, op: &str, axis: impl Integer, choose: impl Fn(&dyn Fn(usize) -> Self, usize) -> Self) -> Self {
        let x = if self.rank() == 0 { &self.unsqueeze(0) } else { self };
        let axis = axis_index(op, axis, x.shape()).or_panic();
        let (sorted, len) = (x.sort(axis).0, x.size(axis));
        assert!(len > 0, "{op}: axis {axis} of shape {:?} holds no elements", x.shape());
        // NaN sorts last.
        let last = sorted.select(axis, -1);
        last.is_nan().where_cond(&last, choose(&|rank| sorted.select(axis, rank), len))
    }
}
