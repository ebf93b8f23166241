//! Batch normalisation layers.

use sintered_core::internal::formula;

use super::Layer;
use super::weights::with_shape_checked;
use crate::{BatchNormOptions, Buffer, Mode, Module, Param, Tensor};

#[derive(Debug, Module)]
struct RunningStats {
    running_mean: Buffer,
    running_var: Buffer,
    num_batches_tracked: Buffer,
}

/// The implementation that `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d` share.
#[derive(Debug, Module)]
struct BatchNorm {
    weight: Option<Param>,
    bias: Option<Param>,
    #[module(flatten)]
    running: Option<RunningStats>,
    mode: Mode,
    channels: usize,
    options: BatchNormOptions,
}

impl BatchNorm {
    #[track_caller]
    fn new(channels: usize) -> Self {
        let running = RunningStats {
            running_mean: Buffer::new(Tensor::zeros([channels])),
            running_var: Buffer::new(Tensor::ones([channels])),
            num_batches_tracked: Buffer::new(Tensor::new(0i64)),
        };
        Self {
            weight: Some(Param::new(Tensor::ones([channels]))),
            bias: Some(Param::new(Tensor::zeros([channels]))),
            running: Some(running),
            mode: Mode::new(),
            channels,
            options: BatchNormOptions::new(),
        }
    }

    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let training = self.mode.is_training() || self.running.is_none();
        let running = self.running.as_ref().map(|running| (&running.running_mean, &running.running_var));
        let [weight, bias] = [&self.weight, &self.bias].map(|param| param.as_ref().map(Param::tensor));
        let y = x.batch_norm(running, weight.as_ref(), bias.as_ref(), self.options.training(training));
        if training && let Some(running) = &self.running {
            formula!("count_batch", |count| count + 1.0).update(&[&running.num_batches_tracked], &[]);
        }
        y
    }
}

macro_rules! batch_norm {
    ($(#[$doc:meta])* $name:ident, $ranks:pat, $shapes:literal) => {
        #[doc = concat!("Normalises each channel of ", $shapes, " over all other axes, then scales and shifts it.")]
        ///
        /// In training mode, it uses the batch's mean and variance, and updates the running statistics. In evaluation
        /// mode, it uses the running statistics. A channel's running statistics ignore a batch in which that channel is
        /// not finite.
        ///
        /// Training on a batch with only one value for each channel panics, and changes nothing.
        /// `DataLoader::drop_last` avoids such a last batch.
        ///
        /// Its state is `weight`, `bias`, `running_mean`, `running_var` and `num_batches_tracked`. See Ioffe and
        /// Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing Internal Covariate Shift"
        /// (2015).
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $name(BatchNorm);

        impl $name {
            /// A layer with a momentum of 0.1 and an `eps` of 1e-5.
            #[track_caller]
            #[inline]
            pub fn new(channels: usize) -> Self {
                Self(BatchNorm::new(channels))
            }

            /// The weight of each new batch: `running = (1 - momentum) · running + momentum · batch`.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn momentum(self, momentum: f64) -> Self {
                Self(BatchNorm { options: self.0.options.momentum(momentum), ..self.0 })
            }

            /// The number that is added to the variance before its square root is taken.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn eps(self, eps: f64) -> Self {
                Self(BatchNorm { options: self.0.options.eps(eps), ..self.0 })
            }

            /// Leaves out the weight and the bias.
            #[must_use]
            #[inline]
            pub fn without_affine(self) -> Self {
                Self(BatchNorm { weight: None, bias: None, ..self.0 })
            }

            /// Keeps no running statistics, and uses the batch's in evaluation too.
            #[must_use]
            #[inline]
            pub fn without_running_stats(self) -> Self {
                Self(BatchNorm { running: None, ..self.0 })
            }

            /// Uses `weight`, which may be shared with another layer.
            ///
            /// # Panics
            /// If its shape is not `[channels]`.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn with_weight(self, weight: Param) -> Self {
                let weight = with_shape_checked(concat!(stringify!($name), "::with_weight"), weight, &[self.0.channels]);
                Self(BatchNorm { weight: Some(weight), ..self.0 })
            }

            /// The scale, `[channels]`, if there is one.
            #[inline]
            pub fn weight(&self) -> Option<&Param> {
                self.0.weight.as_ref()
            }

            /// The shift, `[channels]`, if there is one.
            #[inline]
            pub fn bias(&self) -> Option<&Param> {
                self.0.bias.as_ref()
            }

            /// The running mean, `[channels]`, if it is kept.
            #[inline]
            pub fn running_mean(&self) -> Option<&Buffer> {
                self.0.running.as_ref().map(|running| &running.running_mean)
            }

            /// The running unbiased variance, `[channels]`, if it is kept.
            #[inline]
            pub fn running_var(&self) -> Option<&Buffer> {
                self.0.running.as_ref().map(|running| &running.running_var)
            }
        }

        impl Layer for $name {
            #[inline]
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                let (shape, channels) = (x.shape(), self.0.channels);
                assert!(
                    matches!(shape.len(), $ranks) && shape[1] == channels,
                    "{}: expected {} with c = {channels}, but got {shape:?}",
                    stringify!($name),
                    $shapes,
                );
                self.0.forward(x)
            }
        }
    };
}

batch_norm!(BatchNorm1d, 2 | 3, "`[n, c]` or `[n, c, length]`");
batch_norm!(
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let y = BatchNorm2d::new(3).forward(&(Tensor::randn([8, 3, 4, 4]) + 5.0));
    /// assert!(y.mean().item().abs() < 1e-5);
    /// ```
    BatchNorm2d,
    4,
    "`[n, c, h, w]`"
);
batch_norm!(BatchNorm3d, 5, "`[n, c, d, h, w]`");
