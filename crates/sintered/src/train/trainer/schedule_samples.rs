//! Recognises a schedule, which is code and cannot be saved, by the values that it gave.

use serde::{Deserialize, Serialize};

/// How many values are kept one by one, to be named in an error.
const NAMED_SAMPLES: usize = 16;
/// How many values go into the sum.
const SUMMED_SAMPLES: usize = 4096;

/// The values that a schedule gave to the steps that have been taken. Those of later steps are free to change.
#[derive(Debug, Serialize, Deserialize)]
pub struct ScheduleSamples {
    steps: usize,
    /// A few steps, each with its value.
    samples: Vec<(usize, f64)>,
    /// A sum over many more values, each weighted by its step so that a change of order shows.
    sum: f64,
    /// The value for the step to come.
    next: f64,
}

impl ScheduleSamples {
    /// Samples the first `steps` steps of `schedule`, at even distances.
    pub fn of(schedule: &dyn Fn(usize) -> f64, steps: usize) -> Self {
        let evenly_spaced = |count: usize| (0..steps).step_by(steps.div_ceil(count).max(1));
        Self {
            steps,
            samples: evenly_spaced(NAMED_SAMPLES).map(|step| (step, schedule(step))).collect(),
            sum: evenly_spaced(SUMMED_SAMPLES).map(|step| schedule(step) * (steps + step) as f64).sum(),
            next: schedule(steps),
        }
    }

    /// Says how `schedule` differs from the one that was sampled, if it does. `what` names its values in the message.
    pub fn difference(&self, what: &str, schedule: &dyn Fn(usize) -> f64) -> Option<String> {
        let now = Self::of(schedule, self.steps);
        for (&(step, was), &(_, is)) in self.samples.iter().zip(&now.samples) {
            if !is_near(was, is) {
                return Some(format!("{what} at step {step} was {was}, but is now {is}"));
            }
        }
        (!is_near(self.sum, now.sum)).then(|| format!("{what} has changed for some steps before step {}", self.steps))
    }

    /// Whether the schedule that was sampled gives `value` to the step to come.
    pub(super) fn comes_next(&self, value: f64) -> bool {
        is_near(value, self.next)
    }
}

/// Another system's `cos` or `powf` may round differently, so equality would be too strict.
fn is_near(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-9 * a.abs().max(b.abs()) + 1e-16
}
