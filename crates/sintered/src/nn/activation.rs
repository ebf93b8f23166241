//! Activation functions as layers, for use in a [`Sequential`](super::Sequential). The tensor methods give the
//! formulas.

use sintered_core::internal::formula;

use super::Layer;
use crate::{Module, Param, Tensor};

/// Defines layers that each call one tensor method, which takes either no setting or one.
macro_rules! activations {
    ($($name:ident $method:ident,)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Debug, Default, Module)]
        #[layer_kind]
        pub struct $name;

        impl Layer for $name {
            #[inline]
            #[track_caller]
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
            #[inline]
            pub fn new($setting: $ty) -> Self {
                Self($setting)
            }
        }

        impl Layer for $name {
            #[inline]
            #[track_caller]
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
    /// A layer with this slope for negative inputs. PyTorch's default is 0.01.
    LeakyRelu leaky_relu(slope: f64),
    /// A layer that approaches `-alpha` for very negative inputs. PyTorch's default is 1.
    Elu elu(alpha: f64),
    /// A layer that normalises over `axis`.
    Softmax softmax(axis: isize),
    /// A layer that normalises over `axis`.
    LogSoftmax log_softmax(axis: isize),
    /// A layer that splits `axis` in two, and gates the first half with the second.
    Glu glu(axis: isize),
}

/// [`Tensor::gelu`] or [`Tensor::gelu_tanh`] as a layer. See Hendrycks and Gimpel, "Gaussian Error Linear Units
/// (GELUs)" (2016).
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

    /// The approximation by `tanh`, which GPT-2 uses. It is PyTorch's `approximate="tanh"`.
    pub fn tanh() -> Self {
        Self { tanh: true }
    }
}

impl Layer for Gelu {
    #[track_caller]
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
    /// A layer with a `beta` of 1 and a threshold of 20.
    pub fn new() -> Self {
        Self { beta: 1.0, threshold: 20.0 }
    }

    /// Sets `beta` in `ln(1 + exp(beta · x)) / beta`. The larger it is, the closer the function is to ReLU.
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
    #[track_caller]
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
    /// A layer that clamps to `min..=max`. PyTorch's defaults are -1 and 1.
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
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.hardtanh(self.min, self.max)
    }
}

/// Parametric ReLU: a leaky ReLU that learns its slopes. `weight` is `[channels]` and starts at 0.25.
///
/// See He et al., "Delving Deep into Rectifiers" (2015).
#[derive(Debug, Module)]
#[layer_kind]
pub struct PRelu {
    weight: Param,
}

impl PRelu {
    /// A layer with a slope for each channel of `[n, channels, ..]`. If `channels` is 1, it accepts any shape.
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
    #[track_caller]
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
