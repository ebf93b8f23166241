//! Cutting a tensor into parts, or an axis into several. All of these are views.

use crate::autograd::attach_parts;
use crate::error::{InOp, OrPanic};
use crate::tensor::existing_axis;
use crate::{Integer, Shape, Tensor};

impl Tensor {
    /// Parts of `size` entries of `axis`. The last may be shorter.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let parts = Tensor::arange(5).split(2, 0);
    /// assert_eq!(parts.iter().map(Tensor::numel).collect::<Vec<_>>(), [2, 2, 1]);
    /// ```
    #[track_caller]
    pub fn split(&self, size: usize, axis: impl Integer) -> Vec<Self> {
        let len = self.shape()[existing_axis("split", axis, self.shape()).or_panic()];
        if len == 0 {
            return vec![self.clone()];
        }
        assert!(size > 0, "split: an axis of {len} entries cannot be cut into parts of 0");
        self.split_sizes((0..len).step_by(size).map(|start| size.min(len - start)).collect::<Vec<_>>(), axis)
    }

    /// Parts of `axis` with these sizes, which must add up to its own.
    #[track_caller]
    pub fn split_sizes(&self, sizes: impl Shape, axis: impl Integer) -> Vec<Self> {
        let axis = existing_axis("split_sizes", axis, self.shape()).or_panic();
        let (len, sizes) = (self.shape()[axis], sizes.list());
        let size = |&size: &i64| usize::try_from(size).unwrap_or(usize::MAX);
        let total = sizes.iter().fold(0usize, |total, part| total.saturating_add(size(part)));
        assert!(total == len, "split_sizes: {sizes:?} add up to {total}, but the axis has {len} entries");
        let mut end = 0;
        let part = |size: usize| {
            end += size;
            self.narrow(axis, end - size, size)
        };
        attach_parts(self, axis, sizes.iter().map(size).map(part).collect()).into_vec()
    }

    /// [`split`](Self::split) with the smallest size that makes no more than `count` parts. There may be fewer.
    #[track_caller]
    pub fn chunk(&self, count: usize, axis: impl Integer) -> Vec<Self> {
        let len = self.shape()[existing_axis("chunk", axis, self.shape()).or_panic()];
        assert!(count > 0, "chunk: the number of parts must be at least 1");
        if len == 0 { vec![self.clone(); count] } else { self.split(len.div_ceil(count), axis) }
    }

    /// Each entry of `axis`, without that axis: the reverse of [`stack`](Self::stack).
    #[track_caller]
    pub fn unbind(&self, axis: impl Integer) -> Vec<Self> {
        let len = self.shape()[existing_axis("unbind", axis, self.shape()).or_panic()];
        self.split_sizes(vec![1; len], axis).iter().map(|part| part.squeeze(axis)).collect()
    }

    /// Replaces `axis` by axes of these sizes. One may be -1, for whatever is left.
    #[track_caller]
    pub fn unflatten(&self, axis: impl Integer, sizes: impl Shape) -> Self {
        let (axis, shape) = (existing_axis("unflatten", axis, self.shape()).or_panic(), self.shape());
        assert!(!sizes.list().is_empty(), "unflatten: needs at least one size; to remove an axis, use `squeeze`");
        let sizes = super::view::complete(&sizes.list(), &shape[axis..=axis]).in_op("unflatten").or_panic();
        let count = sizes.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        assert!(count == shape[axis], "unflatten: {sizes:?} does not make axis {axis} of shape {shape:?}");
        self.try_reshape([&shape[..axis], &sizes, &shape[axis + 1..]].concat()).in_op("unflatten").or_panic()
    }
}
