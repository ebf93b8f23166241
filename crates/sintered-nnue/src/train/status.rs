//! Where a run stands, in bullet's terms.

use sintered::train::frontend::time_left;

use super::timeline::{Moment, Timeline};

/// Where a run stands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// The superbatch, counted from 1.
    pub superbatch: u64,
    /// How many of its batches are done.
    pub batches: u64,
    /// Their mean loss.
    pub loss: f64,
    /// The loss on the validation positions, after the last superbatch that ended.
    pub validation_loss: Option<f64>,
    /// The learning rate of the last batch.
    pub lr: f64,
    /// The outcome's share of its targets.
    pub wdl: f64,
    /// The speed of this superbatch, over all ranks.
    pub positions_per_second: f64,
    /// Whether the last superbatch is done.
    pub finished: bool,
}

impl Status {
    /// The line that is printed after a superbatch.
    pub(super) fn summary(&self, timeline: Timeline, batch_size: usize) -> String {
        let Self { superbatch, batches, loss, lr, wdl, positions_per_second, .. } = *self;
        let validation = self.validation_loss.map(|loss| format!("  validation {loss:.6}")).unwrap_or_default();
        let time_left = match timeline.total_steps() - timeline.step(Moment { superbatch, batches }) {
            0 => String::new(),
            steps => format!("  {}", time_left(steps, positions_per_second / batch_size as f64)),
        };
        format!(
            "superbatch {superbatch}/{}  loss {loss:.6}{validation}  lr {lr:.2e}  wdl {wdl:.2}  \
             {positions_per_second:.0} pos/s{time_left}",
            timeline.last
        )
    }
}
