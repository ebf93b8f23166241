//! Dropout of elements and of whole channels.

use super::Layer;
use crate::{Mode, Module, Tensor};

/// In training mode, zeroes each element with probability `p` and scales the others by `1 / (1 - p)`. In evaluation
/// mode, it returns its input.
///
/// See Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting" (2014).
///
/// ```
/// use sintered::prelude::*;
///
/// let (dropout, x) = (Dropout::new(0.5), Tensor::ones([4]));
/// assert!(dropout.forward(&x).to_vec::<f32>().iter().all(|y| [0.0, 2.0].contains(y)));
/// assert_eq!(evaluating(|| dropout.forward(&x)).to_vec::<f32>(), [1.0; 4]);
/// ```
#[derive(Debug, Module)]
#[layer_kind]
pub struct Dropout {
    p: f64,
    mode: Mode,
}

impl Dropout {
    /// A layer that drops with probability `p`.
    ///
    /// # Panics
    /// If `p` is not between 0 and 1.
    #[track_caller]
    pub fn new(p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "Dropout: the probability must be between 0 and 1, not {p}");
        Self { p, mode: Mode::new() }
    }
}

impl Layer for Dropout {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        if self.mode.is_training() { x.dropout(self.p) } else { x.clone() }
    }
}

macro_rules! channel_dropout {
    ($($name:ident $rank:literal $shape:literal,)*) => {$(
        #[doc = concat!("As [`Dropout`], for whole channels of `", $shape, "`. The batch axis may be left out.")]
        ///
        /// This is the *spatial dropout* of Tompson et al., "Efficient Object Localization Using Convolutional
        /// Networks" (2015).
        #[derive(Debug, Module)]
        #[layer_kind]
        pub struct $name(Dropout);

        impl $name {
            /// A layer that drops with probability `p`.
            ///
            /// # Panics
            /// If `p` is not between 0 and 1.
            #[track_caller]
            #[inline]
            pub fn new(p: f64) -> Self {
                Self(Dropout::new(p))
            }
        }

        impl Layer for $name {
            #[inline]
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                let (name, mut shape) = (stringify!($name), x.shape().to_vec());
                let has_channels = matches!(x.rank().checked_sub($rank), Some(1 | 2));
                assert!(has_channels, "{name}: expected {}, not {shape:?}", $shape);
                // The mask has one element for each channel of each sample.
                shape[x.rank() - $rank..].fill(1);
                if self.0.mode.is_training() { x * x.new_ones(shape).dropout(self.0.p) } else { x.clone() }
            }
        }
    )*};
}

channel_dropout! {
    Dropout1d 1 "[n, c, length]",
    Dropout2d 2 "[n, c, h, w]",
    Dropout3d 3 "[n, c, d, h, w]",
}
