//! An exponential moving average (EMA) of the weights.

use sintered_core::internal::{OnExit, formula};

use super::fraction;
use super::param_state::ParamStates;
use crate::module::Parameters;
use crate::{Hyper, Stateful};

/// An exponential moving average of parameters, which often evaluates better than their latest values. It is a form of
/// the averaging in Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging" (1992).
///
/// The first update copies the parameters, as with PyTorch's `AveragedModel`. Buffers are not averaged. It saves its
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
    state: ParamStates,
}

impl Ema {
    /// An average of `params`, with the update `average = decay · average + (1 - decay) · param`.
    ///
    /// # Panics
    /// If there are no parameters, or `decay` is not from 0 to 1.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, decay: f64) -> Self {
        let params = params.into();
        assert!(!params.is_empty(), "Ema: there are no parameters to average");
        Self { decay: Hyper::new(fraction("the decay", decay)), state: ParamStates::new(params, &["average"]) }
    }

    /// The decay rate. It can be changed between updates.
    pub fn decay(&self) -> &Hyper {
        &self.decay
    }

    /// Updates the averages from the current values. Call it after the optimiser's `step`. It can be part of a compiled
    /// step.
    #[track_caller]
    pub fn update(&self) {
        let blend = formula!("ema", |mean, p, step, decay| step.eq(1.0).select(p, mean + (1.0 - decay) * (p - mean)));
        for state in &self.state.0 {
            let step = state.count_step();
            let weight = state.param.tensor().detach().cast(state.first_buffer().dtype());
            blend.update(&[state.first_buffer()], &[&weight, &step, &self.decay]);
        }
    }

    /// Swaps the parameters with their averages. A second call swaps them back, and must come before any more training.
    /// Before the first update, it changes nothing.
    #[track_caller]
    pub fn swap(&self) {
        let exchange = formula!("ema", |p, mean, step| => [step.eq(0.0).select(p, mean), p]);
        for state in &self.state.0 {
            state.follow_param();
            // The master weight of a 16-bit parameter keeps the average's full precision until it is swapped back.
            state.update_weight(|weight| exchange.update(&state.weight_and_buffers(weight), &[&state.step.tensor()]));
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
