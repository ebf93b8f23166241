//! Layers applied one after another.

use std::fmt;

use super::Layer;
use crate::{Module, Tensor};

/// A chain of layers, named by their positions as in PyTorch. An empty one returns its input.
///
/// ```
/// use sintered::prelude::*;
///
/// let model = Sequential::new().then(Linear::new(4, 8)).then(Relu).then(Linear::new(8, 2));
/// assert_eq!(model.forward(&Tensor::ones([5, 4])).shape(), [5, 2]);
/// assert!(model.parameters().get("2.weight").is_some());
/// ```
#[derive(Default, Module)]
pub struct Sequential(Vec<Box<dyn Layer>>);

impl Sequential {
    /// An empty chain.
    pub fn new() -> Self {
        Self::default()
    }

    /// This chain with `layer` at its end.
    #[must_use]
    pub fn then(mut self, layer: impl Layer) -> Self {
        self.push(layer);
        self
    }

    /// Adds `layer` at the end.
    pub fn push(&mut self, layer: impl Layer) {
        self.0.push(Box::new(layer));
    }

    /// How many layers there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The layers in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &dyn Layer> + ExactSizeIterator {
        self.0.iter().map(|layer| &**layer)
    }
}

impl Layer for Sequential {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        // A loop, not a fold: a panic inside a closure would lose the caller's line.
        let mut x = x.clone();
        for layer in &self.0 {
            x = layer.forward(&x);
        }
        x
    }
}

impl<L: Layer> FromIterator<L> for Sequential {
    fn from_iter<I: IntoIterator<Item = L>>(layers: I) -> Self {
        layers.into_iter().fold(Self::new(), Self::then)
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequential({} layers)", self.len())
    }
}
