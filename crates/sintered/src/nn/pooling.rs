//! Pooling as layers.

use super::Layer;
use crate::{Module, Pair, Tensor, Window};

macro_rules! windowed {
    ($($name:ident $method:ident),*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Debug, Module)]
        pub struct $name(Window);

        impl $name {
            /// Pools over `window`: a side, which is also the stride, or a [`Window`].
            #[track_caller]
            pub fn new(window: impl Into<Window>) -> Self {
                Self(window.into())
            }
        }

        impl Layer for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                x.$method(self.0)
            }
        }
    )*};
}

windowed!(MaxPool2d max_pool2d, AvgPool2d avg_pool2d);

/// [`Tensor::adaptive_avg_pool2d`] as a layer.
#[derive(Debug, Module)]
pub struct AdaptiveAvgPool2d([usize; 2]);

impl AdaptiveAvgPool2d {
    /// Pools to `size`: one number for both axes, or a height and a width.
    pub fn new(size: impl Pair) -> Self {
        Self(size.pair())
    }
}

impl Layer for AdaptiveAvgPool2d {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.adaptive_avg_pool2d(self.0)
    }
}
