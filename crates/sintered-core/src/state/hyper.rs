//! [`Hyper`]: a hyperparameter that can change between calls of a compiled function.

use std::fmt;
use std::sync::Arc;

use sintered_ir::Number;

use super::StateCell;
use crate::error::OrPanic;
use crate::tensor::{Argument, sealed};
use crate::{Operand, Scalar, Tensor, trace};

/// A hyperparameter that changes during training, such as a learning rate or a loss weight.
///
/// It is accepted wherever a Rust number is, and takes the dtype of the other operand. Unlike a captured `f64`, it can
/// change between calls of a [compiled](crate::compile) function without a recompilation. A clone is another handle to
/// the same number.
///
/// ```
/// # use sintered::prelude::*;
/// let blend = Hyper::new(0.2);
/// blend.set(0.5);
/// assert_eq!((Tensor::ones([1]) * &blend).item(), 0.5);
/// ```
#[derive(Clone)]
pub struct Hyper(Arc<StateCell>);

impl Hyper {
    /// Starts at `value`.
    pub fn new(value: f64) -> Self {
        Self(StateCell::holding(&Tensor::from_number(Number::F64(value))))
    }

    /// The current value.
    #[track_caller]
    pub fn get(&self) -> f64 {
        let value = trace::materialized(&self.0.value()).or_panic();
        let remedy = "use the `Hyper` itself in place of a number, and step schedules between calls";
        assert!(value.symbol().is_none(), "Hyper::get: {}", trace::would_freeze(remedy));
        value.item()
    }

    /// Changes the value.
    #[track_caller]
    pub fn set(&self, value: f64) {
        trace::forbid("set_lr or Hyper::set");
        self.0.write(Some(Tensor::from_number(Number::F64(value))));
    }

    /// A number that all clones of this handle share, and no other state has.
    pub fn id(&self) -> u64 {
        self.0.id()
    }

    #[doc(hidden)]
    pub fn cell(&self) -> &Arc<StateCell> {
        &self.0
    }

    /// A separate number with the same value.
    pub fn deep_copy(&self) -> Self {
        Self::new(self.get())
    }
}

impl Scalar for Hyper {}
impl Operand for Hyper {}
impl sealed::Operand for Hyper {
    fn argument(&self) -> Argument<'_> {
        Argument::Varying(self.0.value())
    }
}

impl From<f64> for Hyper {
    fn from(value: f64) -> Self {
        Self::new(value)
    }
}

impl From<&Hyper> for Hyper {
    fn from(handle: &Hyper) -> Self {
        handle.clone()
    }
}

impl fmt::Debug for Hyper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hyper({})", trace::suspended(|| self.get()))
    }
}
