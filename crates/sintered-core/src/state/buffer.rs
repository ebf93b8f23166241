//! State that is not trained.

use std::sync::Arc;

use sintered_ir::Spec;

use super::cell::{Content, Model};
use super::{Cell, State, tensor_state};
use crate::error::OrPanic;
use crate::{DType, Device, Result, Tensor};

/// A tensor that changes but has no gradient, such as a running mean or an optimiser's moment.
///
/// A clone is another handle to the same buffer.
#[derive(Clone)]
pub struct Buffer(Shared);

#[derive(Clone)]
struct Shared {
    value: Arc<Cell>,
    saving: Saving,
}

/// What files do with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saving {
    /// Files leave it out.
    Never,
    /// The file must hold a tensor of the same shape.
    Plain,
    /// The first axis takes the length that it has in the file.
    Resizable,
    /// The file must hold the same single number.
    Fixed,
    /// Files hold it only while it has elements. It takes any shape from a file, and is emptied by one that lacks it.
    Optional,
}

tensor_state!(Buffer);

impl Buffer {
    /// A buffer that starts as `value`, and is saved with the module that holds it.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        Self(Shared { value: Cell::holding(&value), saving: Saving::Plain })
    }

    /// As [`new`](Self::new), for a value that files leave out, such as a cache or a fixed mask.
    #[track_caller]
    pub fn unsaved(value: Tensor) -> Self {
        Self(Shared { value: Cell::holding(&value), saving: Saving::Never })
    }

    /// As [`new`](Self::new), for a list that grows or shrinks, such as a history. When it is loaded, its first axis
    /// takes the length that it was saved with.
    #[track_caller]
    pub fn resizable(value: Tensor) -> Self {
        assert!(value.rank() > 0, "Buffer::resizable: a tensor of rank 0 has no axis to resize");
        Self(Shared { value: Cell::holding(&value), saving: Saving::Resizable })
    }

    /// A setting that other state makes sense only with. A file that holds another value is refused.
    #[doc(hidden)]
    pub fn fixed(value: usize) -> Self {
        Self(Shared { value: Cell::holding(&Tensor::new(value as i64)), saving: Saving::Fixed })
    }

    /// A buffer that is empty until it is needed.
    pub(crate) fn optional() -> Self {
        Self(Shared { value: Cell::holding(&Self::nothing()), saving: Saving::Optional })
    }

    /// The value of an optional buffer that is not needed.
    #[doc(hidden)]
    pub fn nothing() -> Tensor {
        Tensor::from_slice::<f32>(&[], [0])
    }

    #[doc(hidden)]
    pub fn saving(&self) -> Saving {
        self.0.saving
    }

    /// Zeros with the shape, dtype and device that `model` has when they are first read. Until then they take no
    /// memory.
    pub fn zeros_like(model: &impl State) -> Self {
        Self::zeros(Model { cell: model.cell().clone(), is_widened: false })
    }

    /// As [`zeros_like`](Self::zeros_like), but at least `f32`.
    #[doc(hidden)]
    pub fn wide_zeros_like(model: &impl State) -> Self {
        Self::zeros(Model { cell: model.cell().clone(), is_widened: true })
    }

    fn zeros(model: Model) -> Self {
        Self(Shared { value: Cell::new(Content::ZerosLike(model)), saving: Saving::Plain })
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

    /// What [`Buffer::set`] would store.
    #[track_caller]
    #[doc(hidden)]
    pub fn replacement(&self, value: &Tensor) -> Tensor {
        let value = super::gate::passed(value.detach(), || self.tensor());
        let (old, _) = self.0.value.describe();
        let layout = if old.shape() == value.shape() { old.layout } else { value.spec().packed() };
        value.detach().try_conform(&Spec::new(value.dtype(), layout)).or_panic()
    }

    /// Moves the value to `device`.
    #[track_caller]
    pub fn to_device(&self, device: Device) -> Result<()> {
        self.0.value.convert("to_device", |_, place| *place = device)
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

    #[doc(hidden)]
    pub fn copy_holding(&self, value: &Tensor) -> Self {
        Self(Shared { value: Cell::holding(value), saving: self.0.saving })
    }
}
