//! Slicing by Rust's ranges, with Python's rules.

use std::ops::{Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use crate::error::{InOp, OrPanic};
use crate::tensor::existing_axis;
use crate::{Integer, Tensor};

mod sealed {
    #[derive(Debug)]
    pub enum Cut {
        Index(i64),
        /// The start, and the end if there is one.
        Range(i64, Option<i64>),
    }

    pub trait Slice {
        fn cut(&self) -> Cut;
    }

    pub trait Slices {
        fn cuts(&self) -> Vec<Cut>;
    }
}

use sealed::Cut;

/// What to take of one axis: any range of [`Integer`]s, or one alone, which drops the axis.
pub trait Slice: sealed::Slice {}

/// A [`Slice`] for the first axis, or a tuple with one for each of the first six.
pub trait Slices: sealed::Slices {}

fn range<I: Integer>(range: &impl RangeBounds<I>) -> Cut {
    let start = if let Bound::Included(start) = range.start_bound() { start.wide() } else { 0 };
    let end = match range.end_bound() {
        Bound::Excluded(end) => Some(end.wide()),
        Bound::Included(last) => Some(last.wide().saturating_add(1)).filter(|&end| end != 0),
        Bound::Unbounded => None,
    };
    Cut::Range(start, end)
}

macro_rules! slices {
    ($([$($generics:tt)*] $slice:ty: $cut:expr;)*) => {$(
        impl<$($generics)*> Slice for $slice {}
        impl<$($generics)*> sealed::Slice for $slice {
            fn cut(&self) -> Cut {
                $cut(self)
            }
        }
    )*};
    ($(($($part:ident $field:tt),*))*) => {$(
        impl<$($part: Slice),*> Slices for ($($part,)*) {}
        impl<$($part: Slice),*> sealed::Slices for ($($part,)*) {
            fn cuts(&self) -> Vec<Cut> {
                vec![$(self.$field.cut()),*]
            }
        }
    )*};
}

slices! {
    [I: Integer] I: |index: &I| Cut::Index(index.wide());
    [I: Integer] Range<I>: range::<I>;
    [I: Integer] RangeFrom<I>: range::<I>;
    [I: Integer] RangeTo<I>: range::<I>;
    [I: Integer] RangeInclusive<I>: range::<I>;
    [I: Integer] RangeToInclusive<I>: range::<I>;
    [] RangeFull: range::<i64>;
}

slices! { (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5) }

impl<S: Slice> Slices for S {}
impl<S: Slice> sealed::Slices for S {
    fn cuts(&self) -> Vec<Cut> {
        vec![self.cut()]
    }
}

impl Tensor {
    /// Python's `x[..]`, without a copy. Negative numbers count from the end, and ranges are clamped to the axis.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let x = Tensor::arange(12).reshape([3, 4]);
    /// assert_eq!(x.slice((1.., -1)).to_vec::<i64>(), [7, 11]);
    /// assert_eq!(x.slice((.., ..-1)).shape(), [3, 3]);
    /// ```
    #[track_caller]
    pub fn slice(&self, slices: impl Slices) -> Self {
        let (cuts, mut x) = (slices.cuts(), self.clone());
        assert!(cuts.len() <= self.rank(), "slice: shape {:?} does not have {} axes", self.shape(), cuts.len());
        for (axis, cut) in cuts.into_iter().enumerate().rev() {
            x = x.cut(axis, cut, 1);
        }
        x
    }

    /// Every `step`th entry of a range of one axis: Python's `start:end:step`.
    #[track_caller]
    pub fn slice_axis(&self, axis: impl Integer, range: impl Slice, step: usize) -> Self {
        assert!(step > 0, "slice_axis: the step must be at least 1");
        self.cut(existing_axis("slice_axis", axis, self.shape()).or_panic(), range.cut(), step)
    }

    #[track_caller]
    fn cut(&self, axis: usize, cut: Cut, step: usize) -> Self {
        let size = self.shape()[axis] as i64;
        let place = |bound: i64| (if bound < 0 { bound + size } else { bound }).clamp(0, size) as usize;
        match cut {
            Cut::Index(index) => self.select(axis, index),
            Cut::Range(start, end) => {
                let len = place(end.unwrap_or(size)).saturating_sub(place(start)).div_ceil(step);
                self.try_slice(axis, place(start), len, step).in_op("slice").or_panic()
            }
        }
    }
}
