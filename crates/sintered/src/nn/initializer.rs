//! Weight initialisation schemes, for when a layer's default is not wanted.

use sintered_core::internal::{OrPanic, formula, sizes};

use super::weights::WeightRng;
use crate::{DType, Param, Shape, Tensor};

/// A distribution for a weight, as in `torch.nn.init`.
///
/// A weight is `[outputs, inputs, kernel..]`. Its fan-in is `inputs` and its fan-out is `outputs`, each times the size
/// of the kernel.
///
/// ```
/// use sintered::prelude::*;
///
/// let layer = Linear::new(64, 10);
/// Init::kaiming_normal().apply(layer.weight());
///
/// let q = Init::orthogonal().tensor([3, 5]);
/// assert!((q.matmul(&q.t()) - Tensor::eye(3)).abs().max().item() < 1e-6);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Init {
    scheme: InitScheme,
    gain: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum InitScheme {
    Uniform {
        low: f64,
        high: f64,
    },
    Normal {
        mean: f64,
        std: f64,
    },
    TruncatedNormal {
        mean: f64,
        std: f64,
        low: f64,
        high: f64,
    },
    /// Normal or uniform, with a variance of one over the fan.
    VarianceScaling {
        fan: Fan,
        normal: bool,
    },
    Orthogonal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fan {
    In,
    Out,
    Mean,
}

impl Init {
    fn of(scheme: InitScheme) -> Self {
        Self { scheme, gain: 1.0 }
    }

    /// `value` everywhere.
    ///
    /// # Panics
    /// If it is not finite.
    #[track_caller]
    pub fn constant(value: f64) -> Self {
        assert!(value.is_finite(), "Init: a constant must be finite, not {value}");
        Self::uniform(value, value)
    }

    /// Uniform between `low` and `high`.
    ///
    /// # Panics
    /// If that is not a finite range.
    #[track_caller]
    pub fn uniform(low: f64, high: f64) -> Self {
        assert!(low <= high && (high - low).is_finite(), "Init: {low} to {high} is not a finite range");
        Self::of(InitScheme::Uniform { low, high })
    }

    /// Normal, with this mean and standard deviation.
    ///
    /// # Panics
    /// If `std` is negative, or either is not finite.
    #[track_caller]
    pub fn normal(mean: f64, std: f64) -> Self {
        assert!(std >= 0.0 && (mean + std).is_finite(), "Init: no normal distribution has mean {mean} and std {std}");
        Self::of(InitScheme::Normal { mean, std })
    }

    /// The part of a normal distribution that lies between `low` and `high`. As in PyTorch, the bounds are values, not
    /// multiples of `std`. They may be infinite.
    ///
    /// # Panics
    /// Unless `std` is above 0, `low` is below `high`, and the range comes within a million deviations of the mean.
    #[track_caller]
    pub fn truncated_normal(mean: f64, std: f64, low: f64, high: f64) -> Self {
        assert!(
            std > 0.0 && std.is_finite() && low < high && (mean.clamp(low, high) - mean).abs() / std <= 1e6,
            "Init: a normal distribution with mean {mean} and std {std} has nothing between {low} and {high}"
        );
        Self::of(InitScheme::TruncatedNormal { mean, std, low, high })
    }

    /// Uniform with a variance of `2 / (fan_in + fan_out)`. See Glorot and Bengio, "Understanding the difficulty of
    /// training deep feedforward neural networks" (2010).
    pub fn xavier_uniform() -> Self {
        Self::of(InitScheme::VarianceScaling { fan: Fan::Mean, normal: false })
    }

    /// Normal with a variance of `2 / (fan_in + fan_out)`.
    pub fn xavier_normal() -> Self {
        Self::of(InitScheme::VarianceScaling { fan: Fan::Mean, normal: true })
    }

    /// Uniform with a variance of `gain² / fan_in`. The default gain is `√2`, which suits ReLU. See He et al., "Delving
    /// Deep into Rectifiers" (2015).
    pub fn kaiming_uniform() -> Self {
        Self::of(InitScheme::VarianceScaling { fan: Fan::In, normal: false }).gain(std::f64::consts::SQRT_2)
    }

    /// Normal with a variance of `gain² / fan_in`. The default gain is `√2`, which suits ReLU.
    pub fn kaiming_normal() -> Self {
        Self::of(InitScheme::VarianceScaling { fan: Fan::In, normal: true }).gain(std::f64::consts::SQRT_2)
    }

    /// A random matrix `[outputs, everything else]` whose rows are orthonormal, or whose columns are if there are fewer
    /// of those. See Saxe et al., "Exact solutions to the nonlinear dynamics of learning in deep linear neural
    /// networks" (2014).
    pub fn orthogonal() -> Self {
        Self::of(InitScheme::Orthogonal)
    }

    /// Sets the factor by which every value is multiplied. The usual gains are `√2` before ReLU, `√(2 / (1 + slope²))`
    /// before leaky ReLU, 5/3 before tanh, and otherwise 1.
    ///
    /// # Panics
    /// If it is not finite.
    #[track_caller]
    pub fn gain(self, gain: f64) -> Self {
        assert!(gain.is_finite(), "Init: the gain must be finite, not {gain}");
        Self { gain, ..self }
    }

    /// Makes Kaiming's variance `gain² / fan_out`, which preserves the variance of gradients rather than of
    /// activations.
    ///
    /// # Panics
    /// For any other distribution.
    #[track_caller]
    pub fn fan_out(self) -> Self {
        let InitScheme::VarianceScaling { fan: Fan::In | Fan::Out, normal } = self.scheme else {
            panic!("Init: `fan_out` applies only to `kaiming_uniform` and `kaiming_normal`")
        };
        Self { scheme: InitScheme::VarianceScaling { fan: Fan::Out, normal }, ..self }
    }

    /// Draws an `f32` tensor.
    ///
    /// # Panics
    /// If a Xavier, Kaiming or orthogonal weight has fewer than two axes.
    #[track_caller]
    pub fn tensor(self, shape: impl Shape) -> Tensor {
        let shape = &self.checked(shape)[..];
        if shape.contains(&0) {
            return Tensor::zeros(shape);
        }
        let values = match self.scheme {
            InitScheme::Uniform { low, high } => Tensor::uniform(low, high, shape),
            InitScheme::Normal { mean, std } => Tensor::randn(shape) * std + mean,
            InitScheme::TruncatedNormal { mean, std, low, high } => {
                sample_truncated_normal(shape, mean, std, [low, high])
            }
            InitScheme::VarianceScaling { fan, normal: true } => Tensor::randn(shape) / fan.of(shape).sqrt(),
            InitScheme::VarianceScaling { fan, normal: false } => {
                Tensor::uniform(-1.0, 1.0, shape) * (3.0 / fan.of(shape)).sqrt()
            }
            InitScheme::Orthogonal => {
                let matrix = Tensor::randn(shape).flatten_from(1).cast(DType::F64);
                let tall = matrix.size(0) > matrix.size(1);
                let matrix = if tall { orthonormal_rows(&matrix.t()).t() } else { orthonormal_rows(&matrix) };
                matrix.cast(DType::F32).contiguous().reshape(shape)
            }
        };
        values * self.gain
    }

    /// A parameter whose value is drawn when it is first read, like those of layers. It panics where
    /// [`tensor`](Self::tensor) does.
    #[track_caller]
    pub fn param(self, shape: impl Shape) -> Param {
        let shape = self.checked(shape);
        WeightRng::reserve().lazy_param(0, &shape, move |shape| self.tensor(shape))
    }

    /// Gives `param` a new value, keeping its dtype and device. It panics where [`tensor`](Self::tensor) does.
    #[track_caller]
    pub fn apply(self, param: &Param) {
        param.set(self.tensor(param.shape()).cast(param.dtype()).to(param.device()));
    }

    #[track_caller]
    fn checked(self, shape: impl Shape) -> Vec<usize> {
        let shape = sizes("Init", &shape.list()).or_panic().to_vec();
        assert!(
            shape.len() >= 2 || !matches!(self.scheme, InitScheme::VarianceScaling { .. } | InitScheme::Orthogonal),
            "Init: a Xavier, Kaiming or orthogonal weight needs at least two axes, but the shape is {shape:?}"
        );
        shape
    }
}

impl Fan {
    fn of(self, shape: &[usize]) -> f64 {
        let channels = match self {
            Self::In => shape[1] as f64,
            Self::Out => shape[0] as f64,
            Self::Mean => (shape[0] as f64 + shape[1] as f64) / 2.0,
        };
        shape[2..].iter().fold(channels, |fan, &side| fan * side as f64)
    }
}

/// Recursive block Gram–Schmidt, which splits the rows in halves so that nearly all the work is in matrix products.
fn orthonormal_rows(x: &Tensor) -> Tensor {
    let (rows, half) = (x.size(0), x.size(0) / 2);
    if rows == 1 {
        return x / x.square().sum().sqrt();
    }
    let (top, rest) = (orthonormal_rows(&x.narrow(0, 0, half)), x.narrow(0, half, rows - half));
    let bottom = orthonormal_rows(&(&rest - rest.matmul(&top.t()).matmul(&top)));
    Tensor::cat(&[top, bottom], 0)
}

/// Rejection sampling with a uniform proposal.
///
/// What is sampled is `d`, the distance in standard deviations from the densest point of the range. Proposals cover
/// only where the density is at least e⁻²⁰ of that point's. So at least one in 21 is accepted, however far into the
/// tail the range is.
#[track_caller]
fn sample_truncated_normal(shape: &[usize], mean: f64, std: f64, [low, high]: [f64; 2]) -> Tensor {
    let peak = mean.clamp(low, high);
    let offset = (peak - mean) / std;
    // This solves `d² / 2 + |offset| · d = 20` for `d`.
    let half_width = 40.0 / ((offset * offset + 40.0).sqrt() + offset.abs());
    let (first, last) = (((low - peak) / std).max(-half_width), ((high - peak) / std).min(half_width));
    // A rejected proposal becomes NaN.
    let accept = formula!("truncated_normal", |d, u, offset| u.lt((d * (d * -0.5 - offset)).exp()).select(d, f64::NAN));

    let fill = |values: &mut [f32]| {
        let batch = values.len().saturating_mul(8).min(1 << 16);
        let propose = || accept.apply(&[&Tensor::uniform(first, last, batch), &Tensor::rand(batch), &offset]);
        let accepted = std::iter::repeat_with(propose).flat_map(|d| d.to_vec::<f32>()).filter(|d| !d.is_nan());
        for (value, d) in values.iter_mut().zip(accepted) {
            *value = (peak + std * f64::from(d)).clamp(low, high) as f32;
        }
        Ok(())
    };
    Tensor::from_fill(shape, fill).or_panic()
}
