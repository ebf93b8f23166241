//! [`Buffer`]: a tensor that changes but is not trained.

use std::sync::Arc;

use sintered_ir::Spec;

use super::cell::{CellContent, ZerosTemplate};
use super::{State, StateCell, tensor_state};
use crate::error::OrPanic;
use crate::{DType, Device, Result, Tensor};

/// A tensor that changes but has no gradient, such as a running mean or an optimiser's moment.
///
/// A clone is another handle to the same buffer.
#[derive(Clone)]
pub struct Buffer(BufferInner);

#[derive(Clone)]
struct BufferInner {
    value: Arc<StateCell>,
    saving: Saving,
}

/// How a buffer is treated in a state dict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saving {
    /// Files leave it out.
    Never,
    /// The file must hold a tensor of the same shape.
    Plain,
    /// Its first axis takes the length that it has in the file.
    Resizable,
    /// The file must hold the same single number as the buffer does.
    Fixed,
    /// It is saved only if it has elements. It takes any shape from a file, and becomes empty if the file lacks it.
    Optional,
}

tensor_state!(Buffer);

impl Buffer {
    /// A buffer that starts as `value`, and is saved with the module that holds it.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        Self(BufferInner { value: StateCell::holding(&value), saving: Saving::Plain })
    }

    /// As [`new`](Self::new), for a value that files leave out, such as a cache or a fixed mask.
    #[track_caller]
    pub fn unsaved(value: Tensor) -> Self {
        Self(BufferInner { value: StateCell::holding(&value), saving: Saving::Never })
    }

    /// As [`new`](Self::new), for a list that grows or shrinks, such as a history. When it is loaded, its first axis
    /// takes the length that it was saved with.
    #[track_caller]
    pub fn resizable(value: Tensor) -> Self {
        assert!(value.rank() > 0, "Buffer::resizable: a tensor of rank 0 has no axis to resize");
        Self(BufferInner { value: StateCell::holding(&value), saving: Saving::Resizable })
    }

    /// A setting on which the meaning of other saved state depends. Loading a file that holds another value is an
    /// error.
    #[doc(hidden)]
    pub fn fixed(value: usize) -> Self {
        Self(BufferInner { value: StateCell::holding(&Tensor::new(value as i64)), saving: Saving::Fixed })
    }

    /// A buffer that is empty until it is needed.
    pub(crate) fn optional() -> Self {
        Self(BufferInner { value: StateCell::holding(&Self::nothing()), saving: Saving::Optional })
    }

    /// The value of an [optional](Saving::Optional) buffer while it is empty.
    #[doc(hidden)]
    pub fn nothing() -> Tensor {
        Tensor::from_slice::<f32>(&[], [0])
    }

    /// How state dicts treat this buffer.
    #[doc(hidden)]
    pub fn saving(&self) -> Saving {
        self.0.saving
    }

    /// Zeros with the shape, dtype and device that `model` has when they are first read. Until then they take no
    /// memory.
    pub fn zeros_like(model: &impl State) -> Self {
        Self::zeros(ZerosTemplate { cell: model.cell().clone(), at_least_f32: false })
    }

    /// As [`zeros_like`](Self::zeros_like), but at least `f32`.
    #[doc(hidden)]
    pub fn wide_zeros_like(model: &impl State) -> Self {
        Self::zeros(ZerosTemplate { cell: model.cell().clone(), at_least_f32: true })
    }

    fn zeros(model: ZerosTemplate) -> Self {
        Self(BufferInner { value: StateCell::new(CellContent::ZerosLike(model)), saving: Saving::Plain })
    }

    /// Whether the buffer is saved with the module that holds it.
    pub fn is_saved(&self) -> bool {
        self.0.saving != Saving::Never
    }

    /// The current value. Later updates do not change it.
    pub fn tensor(&self) -> Tensor {
        self.0.value.value()
    }

    /// Replaces the value by any other.
    #[track_caller]
    pub fn set(&self, value: Tensor) {
        self.0.value.write(Some(self.replacement(&value)));
    }

    /// The tensor that [`Buffer::set`] would store, for a caller that sets several cells atomically.
    #[track_caller]
    #[doc(hidden)]
    pub fn replacement(&self, value: &Tensor) -> Tensor {
        let value = super::condition::new_or_old(value.detach(), || self.tensor());
        let (old, _) = self.0.value.describe();
        let layout = if old.shape() == value.shape() { old.layout } else { value.spec().packed() };
        value.detach().try_conform(&Spec::new(value.dtype(), layout)).or_panic()
    }

    /// Moves the value to `device`.
    #[track_caller]
    pub fn to_device(&self, device: Device) -> Result<()> {
        self.0.value.convert("to_device", &|_, target| *target = device)
    }

    /// Converts a float value to another float dtype. Integers, such as counts, stay as they are.
    #[track_caller]
    pub fn cast(&self, dtype: DType) {
        self.0.value.cast(dtype).or_panic();
    }

    /// A separate buffer with the same value.
    pub fn deep_copy(&self) -> Self {
        self.copy_holding(&self.tensor())
    }

    /// A separate buffer that holds `value`, and is saved as this one is.
    #[doc(hidden)]
    pub fn copy_holding(&self, value: &Tensor) -> Self {
        Self(BufferInner { value: StateCell::holding(value), saving: self.0.saving })
    }
}
