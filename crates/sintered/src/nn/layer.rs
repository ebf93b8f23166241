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
pub trait Layer: Module + sealed::DynLayer + 'static {
    /// The layer's output for `x`.
    ///
    /// A panic or a [profile](crate::profile) names the line of this method that called the op. Mark it
    /// `#[track_caller]`, as the built-in layers do, to name the line that called the layer instead.
    fn forward(&self, x: &Tensor) -> Tensor;
}

mod sealed {
    use super::{Copier, Layer, Tensor};

    /// What a `dyn Layer` needs of the layer behind it.
    pub trait DynLayer {
        /// Calls `forward`. A call through a `dyn Layer` would not pass its line on to a layer that tracks its caller.
        #[track_caller]
        fn forward_from_caller(&self, x: &Tensor) -> Tensor;

        /// A deep copy.
        fn copy_layer(&self, copier: &mut Copier) -> Box<dyn Layer>;
    }

    impl<L: Layer> DynLayer for L {
        fn forward_from_caller(&self, x: &Tensor) -> Tensor {
            self.forward(x)
        }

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
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                L::forward_from_caller(self, x)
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
