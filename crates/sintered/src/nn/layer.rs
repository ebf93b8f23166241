//! The [`Layer`] trait, for modules that map one tensor to one tensor, and the identity layer.

use std::sync::Arc;

use crate::module::{Copier, Visitor};
use crate::{Module, Stateful, Tensor};

/// A module that maps one tensor to one tensor, and so can be part of a [`Sequential`](super::Sequential).
///
/// ```
/// use sintered::prelude::*;
///
/// #[derive(Module)]
/// struct Residual<L>(L);
///
/// impl<L: Layer> Layer for Residual<L> {
///     fn forward(&self, x: &Tensor) -> Tensor {
///         x + self.0.forward(x)
///     }
/// }
///
/// assert_eq!(Residual(Linear::new(3, 3)).forward(&Tensor::ones([5, 3])).shape(), [5, 3]);
/// ```
pub trait Layer: Module + sealed::CopyLayer + 'static {
    /// The layer's output for `x`.
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor;
}

mod sealed {
    use super::{Copier, Layer};

    /// Lets a `dyn Layer` be deep-copied.
    pub trait CopyLayer {
        fn copy_layer(&self, copier: &mut Copier) -> Box<dyn Layer>;
    }

    impl<L: Layer> CopyLayer for L {
        fn copy_layer(&self, copier: &mut Copier) -> Box<dyn Layer> {
            Box::new(self.copy_state(copier))
        }
    }
}

macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl Stateful for $pointer<dyn Layer> {
            fn visit_state(&self, visitor: &mut Visitor<'_>) {
                (**self).visit_state(visitor);
            }

            fn copy_state(&self, copier: &mut Copier) -> Self {
                (**self).copy_layer(copier).into()
            }
        }

        impl Module for $pointer<dyn Layer> {}

        impl<L: Layer + ?Sized> Layer for $pointer<L>
        where
            Self: Module,
        {
            fn forward(&self, x: &Tensor) -> Tensor {
                L::forward(self, x)
            }
        }
    )*};
}

pointers!(Box, Arc);

/// Returns its input.
#[derive(Debug, Default, Module)]
#[layer_kind]
pub struct Identity;

impl Layer for Identity {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.clone()
    }
}
