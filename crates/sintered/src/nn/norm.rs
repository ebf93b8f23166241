//! Layer, RMS, group and instance normalisation. Each treats every sample on its own, so it is the same in training and
//! in evaluation.

use sintered_core::internal::{OrPanic, sizes};

use super::Layer;
use super::weights::with_shape_checked;
use crate::{DType, Module, Param, Shape, Tensor};

/// The scale and shift that follow a norm. They start as ones and zeros.
#[derive(Debug, Module)]
struct Affine {
    weight: Option<Param>,
    bias: Option<Param>,
    shape: Vec<usize>,
}

impl Affine {
    #[track_caller]
    fn new(shape: &[usize]) -> Self {
        let [weight, bias] = [1.0, 0.0].map(|value| Some(Param::new(Tensor::full(shape, value))));
        Self { weight, bias, shape: shape.to_vec() }
    }

    fn without_parameters(self) -> Self {
        Self { weight: None, bias: None, ..self }
    }

    fn tensors(&self) -> [Option<Tensor>; 2] {
        [&self.weight, &self.bias].map(|param| param.as_ref().map(Param::tensor))
    }
}

/// The methods of a norm with the fields `affine` and `eps`.
macro_rules! norm_methods {
    ($name:ident $(, $bias:ident)?) => {
        /// The number that is added to the variance, or to the mean square, before its square root is taken.
        ///
        /// # Panics
        /// If it is negative.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn eps(self, eps: f64) -> Self {
            assert!(eps >= 0.0, "{}: eps must not be negative, but is {eps}", stringify!($name));
            Self { eps: eps.into(), ..self }
        }

        /// Leaves out all parameters.
        #[must_use]
        #[inline]
        pub fn without_affine(self) -> Self {
            Self { affine: self.affine.without_parameters(), ..self }
        }

        /// Uses `weight`, which may be shared with another layer.
        ///
        /// # Panics
        /// If its shape is not that of the layer's own.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn with_weight(mut self, weight: Param) -> Self {
            let op = concat!(stringify!($name), "::with_weight");
            self.affine.weight = Some(with_shape_checked(op, weight, &self.affine.shape));
            self
        }

        /// The scale, if there is one.
        #[inline]
        pub fn weight(&self) -> Option<&Param> {
            self.affine.weight.as_ref()
        }

        $(
            /// Leaves the shift out.
            #[must_use]
            #[inline]
            pub fn without_bias(mut self) -> Self {
                self.affine.$bias = None;
                self
            }

            /// The shift, if there is one.
            #[inline]
            pub fn bias(&self) -> Option<&Param> {
                self.affine.$bias.as_ref()
            }
        )?
    };
}

const EPS: f64 = 1e-5;

/// Normalises the last axes to mean 0 and variance 1, then scales by `weight` and shifts by `bias`. Both have the shape
/// of those axes.
///
/// See Ba, Kiros and Hinton, "Layer Normalization" (2016).
///
/// ```
/// use sintered::prelude::*;
///
/// let y = LayerNorm::new(16).forward(&(Tensor::randn([2, 5, 16]) * 3.0 + 7.0));
/// assert!(y.mean_axis(-1).abs().max().item() < 1e-5);
/// ```
#[derive(Debug, Module)]
#[layer_kind]
pub struct LayerNorm {
    #[module(flatten)]
    affine: Affine,
    eps: f64,
}

impl LayerNorm {
    /// A layer for inputs that end in `shape`, with an `eps` of 1e-5.
    #[track_caller]
    pub fn new(shape: impl Shape) -> Self {
        Self { affine: Affine::new(&sizes("LayerNorm", &shape.list()).or_panic()), eps: EPS }
    }

    norm_methods!(LayerNorm, bias);
}

impl Layer for LayerNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let [weight, bias] = self.affine.tensors();
        x.layer_norm(&self.affine.shape, weight.as_ref(), bias.as_ref(), self.eps)
    }
}

/// Divides by the root mean square over the last axes, then scales by `weight`, which has the shape of those axes.
///
/// See Zhang and Sennrich, "Root Mean Square Layer Normalization" (2019).
#[derive(Debug, Module)]
#[layer_kind]
pub struct RmsNorm {
    #[module(flatten)]
    affine: Affine,
    eps: Option<f64>,
}

impl RmsNorm {
    /// A layer for inputs that end in `shape`. Its `eps` is the machine epsilon of `f32`, or of `f64` for such inputs.
    #[track_caller]
    pub fn new(shape: impl Shape) -> Self {
        Self { affine: Affine { bias: None, ..Affine::new(&sizes("RmsNorm", &shape.list()).or_panic()) }, eps: None }
    }

    norm_methods!(RmsNorm);
}

impl Layer for RmsNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let [weight, _] = self.affine.tensors();
        let eps = self.eps.unwrap_or(if x.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
        x.rms_norm(&self.affine.shape, weight.as_ref(), eps)
    }
}

/// Normalises each group of channels of each sample of `[n, channels, ..]`, then scales by `weight` and shifts by
/// `bias`, which are `[channels]`.
///
/// See Wu and He, "Group Normalization" (2018).
#[derive(Debug, Module)]
#[layer_kind]
pub struct GroupNorm {
    #[module(flatten)]
    affine: Affine,
    groups: usize,
    eps: f64,
}

impl GroupNorm {
    /// A layer with an `eps` of 1e-5.
    ///
    /// # Panics
    /// If `groups` does not divide `channels`.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> Self {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        assert!(divides, "GroupNorm: {groups} groups do not divide {channels} channels");
        Self { affine: Affine::new(&[channels]), groups, eps: EPS }
    }

    norm_methods!(GroupNorm, bias);
}

impl Layer for GroupNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let ([weight, bias], shape, channels) = (self.affine.tensors(), x.shape(), self.affine.shape[0]);
        assert!(shape.get(1) == Some(&channels), "GroupNorm: expected [n, {channels}, ..], but got {shape:?}");
        x.group_norm(self.groups, weight.as_ref(), bias.as_ref(), self.eps)
    }
}

macro_rules! instance_norms {
    ($($name:ident $rank:literal $shape:literal;)*) => {$(
        #[doc = concat!("Normalises each channel of each sample of ", $shape, ", or of one sample without `n`.")]
        ///
        /// It has no parameters unless [`affine`](Self::affine) is called, and keeps no running statistics.
        ///
        /// See Ulyanov, Vedaldi and Lempitsky, "Instance Normalization: The Missing Ingredient for Fast Stylization"
        /// (2016).
        #[derive(Debug, Module)]
        #[layer_kind]
        pub struct $name {
            #[module(flatten)]
            affine: Affine,
            eps: f64,
        }

        impl $name {
            /// A layer with an `eps` of 1e-5.
            #[track_caller]
            #[inline]
            pub fn new(channels: usize) -> Self {
                Self { affine: Affine::new(&[channels]).without_parameters(), eps: EPS }
            }

            /// Adds the parameters `weight` and `bias`, each `[channels]`.
            #[must_use]
            #[inline]
            pub fn affine(self) -> Self {
                Self { affine: Affine::new(&self.affine.shape), ..self }
            }

            norm_methods!($name, bias);
        }

        impl Layer for $name {
            #[inline]
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                let ([weight, bias], shape, channels) = (self.affine.tensors(), x.shape(), self.affine.shape[0]);
                let batch = if shape.len() == $rank - 1 { x.unsqueeze(0) } else { x.clone() };
                assert!(
                    batch.rank() == $rank && batch.size(1) == channels,
                    "{}: expected {} with c = {channels}, but got {shape:?}",
                    stringify!($name),
                    $shape,
                );
                batch.instance_norm(weight.as_ref(), bias.as_ref(), self.eps).reshape(shape)
            }
        }
    )*};
}

instance_norms! {
    InstanceNorm1d 3 "`[n, c, length]`";
    InstanceNorm2d 4 "`[n, c, h, w]`";
    InstanceNorm3d 5 "`[n, c, d, h, w]`";
}
