//! How a layer gets its weights: it draws them lazily, or the user supplies them.

use crate::{Generator, Param, Tensor, with_generator};

/// The random number generator that a layer reserves for its weights.
///
/// Each parameter draws from its own substream, so its value does not depend on when it is first read.
#[derive(Clone, Debug)]
pub(super) struct WeightRng(Generator);

impl WeightRng {
    pub fn reserve() -> Self {
        Self(Generator::fork())
    }

    /// The layer's `index`th parameter, whose value `draw` makes when it is first read.
    #[track_caller]
    pub fn lazy_param(
        &self,
        index: u64,
        shape: &[usize],
        draw: impl Fn(&[usize]) -> Tensor + Send + Sync + 'static,
    ) -> Param {
        let (generator, owned_shape) = (self.0.clone(), shape.to_vec());
        Param::lazy(shape, move || with_generator(&generator.substream(index), || draw(&owned_shape)))
    }

    /// The layer's `index`th parameter, uniform within `±1/√fan_in`, which is PyTorch's default.
    #[track_caller]
    pub fn uniform(&self, index: u64, shape: &[usize], fan_in: usize) -> Param {
        let bound = if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() };
        self.lazy_param(index, shape, move |shape| Tensor::uniform(-bound, bound, shape))
    }
}

/// Returns `param`, which the user has supplied in place of a parameter of this shape.
#[track_caller]
pub(super) fn with_shape_checked(op: &str, param: Param, shape: &[usize]) -> Param {
    let given = param.shape();
    assert!(given == shape, "{op}: the parameter has shape {given:?}, but {shape:?} is needed");
    param
}
