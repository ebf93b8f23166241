//! Changing some entries of a parameter or a buffer in place, at a cost that depends on those alone.

use sintered_ir::DType;
use sintered_ir::op::{Combine, Scatter};

use super::{Buffer, Param, State, StateValues, update};
use crate::dispatch::try_apply_reusing;
use crate::error::{OrPanic, require};
use crate::tensor::existing_axis;
use crate::{Indices, Integer, Result, Tensor, trace};

macro_rules! entry_updates {
    ($($state:ident),*) => {$(
        impl $state {
            /// Replaces the entries of `axis` that `ids` lists by those of `values`. Among equal ids the last wins.
            ///
            /// It works in place when nobody else holds the old value, also in a compiled function. Nothing is recorded
            /// for a backward pass.
            ///
            /// # Panics
            /// If an id is out of range. Then nothing has changed.
            #[track_caller]
            pub fn set_entries(&self, axis: impl Integer, ids: &(impl Indices + ?Sized), values: &Tensor) {
                let axis = existing_axis("set_entries", axis, &self.shape()).or_panic();
                let ids = ids.tensor(self.device());
                ids.and_then(|ids| replace("set_entries", self, axis, &ids, values)).or_panic();
            }

            /// As [`set_entries`](Self::set_entries), for the neighbouring entries from `start`, a tensor of one
            /// integer. So one compiled function can write at any offset.
            #[track_caller]
            pub fn set_slice(&self, axis: impl Integer, start: &Tensor, values: &Tensor) {
                let axis = existing_axis("set_slice", axis, &self.shape()).or_panic();
                let ids = consecutive_ids(start, values.shape().get(axis).map_or(0, |&len| len), self.device());
                ids.and_then(|ids| replace("set_slice", self, axis, &ids, values)).or_panic();
            }
        }
    )*};
}

entry_updates!(Buffer, Param);

fn consecutive_ids(start: &Tensor, len: usize, device: crate::Device) -> Result<Tensor> {
    require!(
        start.dtype().is_integer() && start.numel() == 1,
        "set_slice",
        "the start must be one integer, not {start:?}"
    );
    Tensor::arange(len).try_to(device)?.try_add(start.cast(DType::I64).try_reshape(())?)
}

pub(super) fn replace(op: &str, state: &dyn State, axis: usize, ids: &Tensor, values: &Tensor) -> Result<()> {
    update(op, &[state], &mut |inputs: &mut StateValues| {
        let (index, size) = (inputs[0].entry_index(axis, ids)?, inputs[0].shape()[axis]);
        let (got, want) = (values.shape(), index.shape());
        require!(got == want, op, "the values have shape {got:?}, not {want:?}");
        require!(size > 0 || index.numel() == 0, op, "axis {axis} of shape {:?} is empty", inputs[0].shape());
        if trace::is_open() && index.numel() > 0 {
            // A plan updates state in place only with an op that cannot fail, but a scatter fails on an id out of
            // range. So the ids are checked first.
            let other_axes = (0..index.rank()).filter(|&other| other != axis);
            let ids = other_axes.fold(index.clone(), |x, other| x.narrow(other, 0, 1));
            ids.check_ids(op, size)?;
        }
        inputs.extend([index, values.detach()]);
        try_apply_reusing(op, Scatter { axis, combine: Combine::Replace }, inputs)
    })
}
