//! What every loss has in common: a function with the defaults, a builder for the options, and a reduction.

use sintered_core::internal::{InOp, require};
use sintered_ir::AxisSet;
use sintered_ir::mixed_dtypes;
use sintered_ir::op::{self, Fold};

use super::Reduction;
use crate::{Formula, Operand, Result, Tensor};

/// Defines a loss as a function and as a builder struct, for which the caller must write a method `compute`.
///
/// Each option gets a setter. If it has a `where` condition, the setter panics on a value that fails it. An option in
/// brackets is an optional tensor.
macro_rules! loss {
    (
        $(#[$doc:meta])* fn $function:ident($($input:ident),*);
        struct $name:ident {
            $($(#[$option_doc:meta])* $option:ident: $type:ty = $default:literal $(where $valid:expr, $rule:literal)?;)*
            $([$(#[$tensor_doc:meta])* $tensor:ident])*
        }
    ) => {
        $(#[$doc])*
        ///
        #[doc = concat!("This is the mean, with the defaults of [`", stringify!($name), "`].")]
        #[track_caller]
        #[inline]
        pub fn $function($($input: &Tensor),*) -> Tensor {
            $name::new().forward($($input),*)
        }

        #[doc = concat!("[`", stringify!($function), "`] with options.")]
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name {
            $($option: $type,)*
            $($tensor: Option<Tensor>,)*
            reduction: $crate::Reduction,
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                Self::new()
            }
        }

        impl $name {
            /// A loss that takes the mean, with each option at its default.
            #[inline]
            pub fn new() -> Self {
                Self { $($option: $default,)* $($tensor: None,)* reduction: $crate::Reduction::Mean }
            }

            $(
                $(#[$option_doc])*
                #[doc = concat!("The default is `", stringify!($default), "`.")]
                #[track_caller]
                #[inline]
                pub fn $option(mut self, $option: $type) -> Self {
                    $(assert!($valid, "{}: `{}` must be {}, not {}", stringify!($name), stringify!($option), $rule, $option);)?
                    self.$option = $option;
                    self
                }
            )*

            $(
                $(#[$tensor_doc])*
                pub fn $tensor(mut self, $tensor: impl std::borrow::Borrow<Tensor>) -> Self {
                    self.$tensor = Some($tensor.borrow().clone());
                    self
                }
            )*

            /// How the individual losses are reduced.
            #[inline]
            pub fn reduction(mut self, reduction: $crate::Reduction) -> Self {
                self.reduction = reduction;
                self
            }

            #[doc = concat!("The loss of tensors as [`", stringify!($function), "`] describes them.")]
            #[track_caller]
            #[inline]
            pub fn forward(&self, $($input: &Tensor),*) -> Tensor {
                sintered_core::internal::OrPanic::or_panic(self.try_forward($($input),*))
            }

            /// As [`forward`](Self::forward), with an error in place of a panic.
            #[inline]
            pub fn try_forward(&self, $($input: &Tensor),*) -> Result<Tensor> {
                sintered_core::internal::InOp::in_op(self.compute($($input),*), stringify!($function))
            }
        }
    };
}

pub(super) use loss;

/// The op that errors name inside a loss. `try_forward` replaces it with the loss function's name.
pub(super) const OP: &str = "loss";

impl Reduction {
    pub(super) fn reduce(self, losses: Tensor) -> Tensor {
        match self {
            Self::Mean => losses.mean(),
            Self::Sum => losses.sum(),
            Self::BatchMean => losses.sum() / losses.shape().first().copied().unwrap_or(1),
            Self::None => losses,
        }
    }

    /// Computes and reduces an elementwise loss in one kernel. The formula takes the tensors and then the settings,
    /// which must not have a higher rank.
    pub(super) fn reduce_formula(
        self,
        formula: &Formula,
        tensors: &[&Tensor],
        settings: &[&dyn Operand],
    ) -> Result<Tensor> {
        require_floats(tensors)?;
        let operands: Vec<_> = tensors.iter().map(|&x| x as &dyn Operand).chain(settings.iter().copied()).collect();
        let reduction = match self {
            Self::Mean => op::Reduction::Mean,
            Self::Sum => op::Reduction::Sum,
            Self::BatchMean | Self::None => return Ok(self.reduce(formula.try_apply_all(&operands)?.swap_remove(0))),
        };
        let axes = AxisSet::all(tensors.iter().map(|x| x.rank()).fold(0, usize::max));
        formula.try_fold(&operands, &[Some(Fold { reduction, axes })])?[0].try_reshape(())
    }
}

/// Checks that the tensors share a float dtype.
pub(super) fn require_floats(tensors: &[&Tensor]) -> Result<()> {
    let dtype = tensors[0].dtype();
    require!(dtype.is_float(), OP, "needs a float tensor, not {dtype}; convert it with `cast`");
    tensors
        .iter()
        .find(|x| x.dtype() != dtype)
        .map_or(Ok(()), |other| Err(mixed_dtypes(dtype, other.dtype())).in_op(OP))
}

/// Either may be broadcast to the other, but not both. `[n, 1]` and `[n]` would compare every input with every target.
pub(super) fn require_comparable(input: &Tensor, target: &Tensor) -> Result<()> {
    let (got, want) = (input.shape(), target.shape());
    let fits = got == want || target.spec().expand(got).is_ok() || input.spec().expand(want).is_ok();
    require!(fits, OP, "the input has shape {got:?}, but the target has {want:?}");
    Ok(())
}

pub(super) fn require_same_shape(input: &Tensor, target: &Tensor) -> Result<()> {
    let (got, want) = (input.shape(), target.shape());
    require!(got == want, OP, "the input has shape {got:?}, but the target has {want:?}");
    Ok(())
}
