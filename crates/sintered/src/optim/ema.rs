//! A moving average of the weights.

use sintered_core::internal::{OnExit, formula};

use super::fraction;
use super::slot::Slots;
use crate::module::Parameters;
use crate::{Hyper, Stateful};

/// An exponential moving average of parameters, which often evaluates better than their latest values.
///
/// The first update copies them, as that of PyTorch's `AveragedModel` does. Buffers are not averaged. It saves its
/// `decay`, and the `average` and `step` count of each parameter.
///
/// ```
/// use sintered::prelude::*;
///
/// let w = Param::new(Tensor::zeros([1]));
/// let ema = Ema::new([&w], 0.75);
/// ema.update();
/// w.set(Tensor::ones([1]));
/// ema.update();
/// assert_eq!(ema.averaged(|| w.tensor().item()), 0.25);
/// assert_eq!(w.tensor().item(), 1.0);
/// ```
#[derive(Debug, Stateful)]
pub struct Ema {
    decay: Hyper,
    state: Slots,
}

impl Ema {
    /// An average of `params` that keeps the share `decay` at each update.
    ///
    /// # Panics
    /// If there are no parameters, or `decay` is not from 0 to 1.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, decay: f64) -> Self {
        let params = params.into();
        assert!(!params.is_empty(), "Ema: there are no parameters to average");
        Self { decay: Hyper::new(fraction("the decay", decay)), state: Slots::new(params, &["average"]) }
    }

    /// The share that it keeps. It can be changed between updates.
    pub fn decay(&self) -> &Hyper {
        &self.decay
    }

    /// Takes in the present values. Call it after the optimiser's `step`, inside a compiled step too.
    #[track_caller]
    pub fn update(&self) {
        let blend = formula!("ema", |mean, p, step, decay| step.eq(1.0).select(p, mean + (1.0 - decay) * (p - mean)));
        for slot in &self.state.0 {
            let step = slot.count();
            let weight = slot.param.tensor().detach().cast(slot.state[0].1.dtype());
            blend.update(&[&slot.state[0].1], &[&weight, &step, &self.decay]);
        }
    }

    /// Exchanges the parameters with their averages; a second call undoes it, and must come before more training.
    /// Before the first update it changes nothing.
    #[track_caller]
    pub fn swap(&self) {
        let exchange = formula!("ema", |p, mean, step| => [step.eq(0.0).select(p, mean), p]);
        for slot in &self.state.0 {
            slot.follow();
            // The master of a narrow parameter keeps the whole average until it is swapped back.
            slot.update(|weight| exchange.update(&slot.states(weight), &[&slot.step.tensor()]));
        }
    }

    /// Runs `f` with the averages in the parameters' place, and swaps back afterwards, even if it panics.
    #[track_caller]
    pub fn averaged<R>(&self, f: impl FnOnce() -> R) -> R {
        self.swap();
        let _restore = OnExit(|| self.swap());
        f()
    }
}
