//! Activations as layers, for use in a [`Sequential`](super::Sequential).

use super::Layer;
use crate::{Module, Tensor};

/// Layers that are one tensor method, with no setting or with one.
macro_rules! activations {
    ($($name:ident $method:ident,)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Debug, Default, Module)]
        pub struct $name;

        impl Layer for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                x.$method()
            }
        }
    )*};
    ($($(#[$doc:meta])* $name:ident $method:ident($setting:ident: $ty:ty),)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Debug, Module)]
        pub struct $name($ty);

        impl $name {
            $(#[$doc])*
            pub fn new($setting: $ty) -> Self {
                Self($setting)
            }
        }

        impl Layer for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                x.$method(self.0)
            }
        }
    )*};
}

activations! {
    Relu relu,
    Relu6 relu6,
    Silu silu,
    Mish mish,
    Sigmoid sigmoid,
    LogSigmoid log_sigmoid,
    Tanh tanh,
    Softplus softplus,
    Hardswish hardswish,
    Hardsigmoid hardsigmoid,
}

activations! {
    /// With this slope below zero. PyTorch's default is 0.01.
    LeakyRelu leaky_relu(slope: f64),
    /// Saturating at `-alpha`. PyTorch's default is 1.
    Elu elu(alpha: f64),
    /// Over this axis.
    Softmax softmax(axis: isize),
    /// Over this axis.
    LogSoftmax log_softmax(axis: isize),
}

/// [`Tensor::gelu`] or [`Tensor::gelu_tanh`] as a layer.
#[derive(Debug, Default, Module)]
pub struct Gelu {
    tanh: bool,
}

impl Gelu {
    /// The exact form.
    pub fn new() -> Self {
        Self::default()
    }

    /// The approximation through `tanh`.
    pub fn tanh() -> Self {
        Self { tanh: true }
    }
}

impl Layer for Gelu {
    fn forward(&self, x: &Tensor) -> Tensor {
        if self.tanh { x.gelu_tanh() } else { x.gelu() }
    }
}
