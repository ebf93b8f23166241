//! How layers get their weights: drawn lazily from a reserved stream, or given by the user.

use crate::{Generator, Param, Tensor, with_generator};

/// The random stream that a layer reserves for its weights.
#[derive(Clone, Debug)]
pub(super) struct Stream(Generator);

impl Stream {
    pub fn reserve() -> Self {
        Self(Generator::fork())
    }

    /// The layer's `index`th parameter, uniform within `±1/√fan_in`, which is PyTorch's default.
    #[track_caller]
    pub fn uniform(&self, index: u64, shape: &[usize], fan_in: usize) -> Param {
        let bound = if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() };
        let (stream, size) = (self.0.clone(), shape.to_vec());
        Param::lazy(shape, move || {
            with_generator(&stream.substream(index), || Tensor::uniform(-bound, bound, size.as_slice()))
        })
    }
}

/// Returns `param`, which a user gives in place of a parameter of this shape.
#[track_caller]
pub(super) fn replacement(op: &str, param: Param, shape: &[usize]) -> Param {
    let given = param.shape();
    assert!(given == shape, "{op}: the parameter has shape {given:?}, but {shape:?} is needed");
    param
}
