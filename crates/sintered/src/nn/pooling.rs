//! Pooling as layers.

use super::Layer;
use crate::{Module, PerAxis, Tensor, Window};

/// Defines layers, each from its name, its tensor method and the number of axes that it pools.
macro_rules! pools {
    (@layer $name:ident $method:ident $setting:ty) => {
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Debug, Module)]
        #[layer_kind]
        pub struct $name($setting);

        impl Layer for $name {
            #[inline]
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                x.$method(self.0)
            }
        }
    };
    (sliding $($name:ident $method:ident $rank:literal,)*) => {$(
        pools!(@layer $name $method Window<$rank>);

        impl $name {
            /// A layer that pools over `window`. That is either a [`Window`] or a kernel size, which is then also the
            /// stride.
            ///
            /// # Panics
            /// If its size, stride or dilation is 0, or its padding is more than half its size.
            #[track_caller]
            pub fn new(window: impl Into<Window<$rank>>) -> Self {
                Self(window.into().checked(stringify!($name)))
            }
        }
    )*};
    (adaptive $($name:ident $method:ident $rank:literal,)*) => {$(
        pools!(@layer $name $method [usize; $rank]);

        impl $name {
            /// A layer whose output has `size`, which is one number for all axes or one for each.
            pub fn new(size: impl PerAxis<$rank>) -> Self {
                Self(size.sizes())
            }
        }
    )*};
}

pools! { sliding
    MaxPool1d max_pool1d 1,
    MaxPool2d max_pool2d 2,
    MaxPool3d max_pool3d 3,
    AvgPool1d avg_pool1d 1,
    AvgPool2d avg_pool2d 2,
    AvgPool3d avg_pool3d 3,
}

pools! { adaptive
    AdaptiveMaxPool1d adaptive_max_pool1d 1,
    AdaptiveMaxPool2d adaptive_max_pool2d 2,
    AdaptiveMaxPool3d adaptive_max_pool3d 3,
    AdaptiveAvgPool1d adaptive_avg_pool1d 1,
    AdaptiveAvgPool2d adaptive_avg_pool2d 2,
    AdaptiveAvgPool3d adaptive_avg_pool3d 3,
}
