//! Activations as layers, for use in a [`Sequential`](super::Sequential).

use sintered_core::internal::formula;

use super::Layer;
use crate::{Module, Param, Tensor};

/// Layers that are one tensor method, with no setting or with one.
macro_rules! activations {
    ($($name:ident $method:ident,)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Debug, Default, Module)]
        #[layer_kind]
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
        #[layer_kind]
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
    ClippedRelu clipped_relu,
    SquaredClippedRelu squared_clipped_relu,
    Silu silu,
    Mish mish,
    Sigmoid sigmoid,
    LogSigmoid log_sigmoid,
    Tanh tanh,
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
    /// Halving this axis.
    Glu glu(axis: isize),
}

/// [`Tensor::gelu`] or [`Tensor::gelu_tanh`] as a layer.
#[derive(Debug, Default, Module)]
#[layer_kind]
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

/// [`Tensor::softplus_with`] as a layer.
#[derive(Debug, Module)]
#[layer_kind]
pub struct Softplus {
    beta: f64,
    threshold: f64,
}

impl Softplus {
    /// With a `beta` of 1 and a threshold of 20.
    pub fn new() -> Self {
        Self { beta: 1.0, threshold: 20.0 }
    }

    /// How sharp the bend is.
    ///
    /// # Panics
    /// If it is 0 or not finite.
    #[must_use]
    #[track_caller]
    pub fn beta(self, beta: f64) -> Self {
        assert!(beta != 0.0 && beta.is_finite(), "Softplus: beta must be finite and not 0, but is {beta}");
        Self { beta, ..self }
    }

    /// The value of `beta · x` above which it returns `x`.
    #[must_use]
    pub fn threshold(self, threshold: f64) -> Self {
        Self { threshold, ..self }
    }
}

impl Default for Softplus {
    fn default() -> Self {
        Self::new()
    }
}

impl Layer for Softplus {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.softplus_with(self.beta, self.threshold)
    }
}

/// [`Tensor::hardtanh`] as a layer.
#[derive(Debug, Module)]
#[layer_kind]
pub struct Hardtanh {
    min: f64,
    max: f64,
}

impl Hardtanh {
    /// Within `min..=max`. PyTorch's defaults are -1 and 1.
    ///
    /// # Panics
    /// Unless `min <= max`.
    #[track_caller]
    pub fn new(min: f64, max: f64) -> Self {
        assert!(min <= max, "Hardtanh: the lower bound {min} is above the upper bound {max}");
        Self { min, max }
    }
}

impl Layer for Hardtanh {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.hardtanh(self.min, self.max)
    }
}

/// A leaky ReLU that learns its slopes. `weight` is `[channels]` and starts at 0.25.
#[derive(Debug, Module)]
#[layer_kind]
pub struct PRelu {
    weight: Param,
}

impl PRelu {
    /// With a slope for each channel of `[n, channels, ..]` or, if `channels` is 1, one slope for any input.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        Self { weight: Param::new(Tensor::full([channels], 0.25)) }
    }

    /// The slopes, `[channels]`.
    pub fn weight(&self) -> &Param {
        &self.weight
    }
}

impl Layer for PRelu {
    fn forward(&self, x: &Tensor) -> Tensor {
        let (slopes, mut shape) = (self.weight.tensor(), vec![1; x.rank()]);
        let channels = slopes.numel();
        if channels != 1 {
            assert!(x.shape().get(1) == Some(&channels), "PRelu: expected [n, {channels}, ..], not {:?}", x.shape());
            shape[1] = channels;
        }
        formula!("prelu", |x, slope| x.gt(0.0).select(x, x * slope)).apply(&[x, &slopes.reshape(shape)])
    }
}
