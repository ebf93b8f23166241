//! The loop that the tiling pass makes of a chain of ops.
//!
//! Its body is a plan, so ops, graphs and plans are defined in terms of each other. This op is the only reason for
//! that.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Primitive;
use crate::plan::Plan;
use crate::{Invalid, Spec, ensure};

/// Runs a plan on each of several tiles of a batch, so that its intermediate values stay in cache.
///
/// The inputs are those of the plan that no output replaces. There is one output for each of the plan's, as a vector:
///
/// - Most outputs hold what the plan wrote for the first tile, then what it wrote for the second, and so on.
/// - An output of the plan that replaces an input is an *accumulator*. Each task has a copy of it, which starts as
///   zeros and passes through that task's tiles in order. The output is the sum of all the copies.
#[derive(Clone, Debug)]
pub struct Tiled {
    /// What runs on one tile.
    pub body: Arc<Plan>,
    /// What runs on the last tile instead, if that is shorter.
    pub last: Option<Arc<Plan>>,
    /// How many tiles there are.
    pub tiles: usize,
    /// Into how many tasks they are divided. A task is a run of neighbouring tiles, and tasks can run in parallel.
    pub tasks: usize,
    /// For each input, the elements from one tile's part of it to the next one's. It is 0 if the tiles share the input.
    pub input_strides: Vec<usize>,
}

impl Tiled {
    fn last_body(&self) -> &Arc<Plan> {
        self.last.as_ref().unwrap_or(&self.body)
    }

    /// Checks that what `body` reads for the tile with this index lies within the inputs.
    fn check_reads(&self, body: &Plan, tile: usize, inputs: &[Spec]) -> Result<(), Invalid> {
        let fits = body.read_only_inputs().count() == inputs.len() && self.input_strides.len() == inputs.len();
        ensure!(fits, "the inputs do not fit");
        for (index, input) in body.read_only_inputs().enumerate() {
            let (whole, part) = (&inputs[index], body.graph.whole(body.graph.inputs[input]));
            let end = self.input_strides[index].saturating_mul(tile).saturating_add(part.span());
            ensure!(whole.dtype == part.spec.dtype && end <= whole.span(), "the tiles of {whole} reach beyond it");
        }
        Ok(())
    }
}

/// Bodies are compared by identity, since no two chains share one.
impl PartialEq for Tiled {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.body, &other.body)
            && Arc::ptr_eq(self.last_body(), other.last_body())
            && self.tiles == other.tiles
            && self.tasks == other.tasks
            && self.input_strides == other.input_strides
    }
}

impl Eq for Tiled {}

impl Hash for Tiled {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.body).hash(state);
    }
}

impl Primitive for Tiled {
    fn name(&self) -> &'static str {
        "tiled"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        ensure!((1..=self.tiles).contains(&self.tasks), "{} tiles cannot fill {} tasks", self.tiles, self.tasks);
        // Each body reaches furthest on the last tile that it runs on.
        self.check_reads(&self.body, self.tiles.saturating_sub(2), inputs)?;
        self.check_reads(self.last_body(), self.tiles - 1, inputs)?;

        let (full_outputs, last_outputs) = (&self.body.graph.outputs, &self.last_body().graph.outputs);
        ensure!(full_outputs.len() == last_outputs.len(), "the last tile has other outputs");
        let mut outputs = Vec::with_capacity(full_outputs.len());
        for (full, last) in full_outputs.iter().zip(last_outputs) {
            let (dtype, is_accumulator) = (full.operand.spec.dtype, full.destination.is_state());
            let is_alike = full.destination == last.destination && dtype == last.operand.spec.dtype;
            let can_accumulate = !is_accumulator || full.operand.spec == last.operand.spec;
            ensure!(is_alike && can_accumulate, "the last tile has other outputs");
            let earlier_parts = if is_accumulator { 0 } else { self.tiles - 1 };
            let len = earlier_parts.saturating_mul(full.operand.numel()).saturating_add(last.operand.numel());
            outputs.push(Spec::contiguous(dtype, &[len])?);
        }
        Ok(outputs)
    }

    fn can_fail(&self) -> bool {
        self.body.graph.nodes.iter().any(|node| node.can_fail)
    }

    fn flops(&self, _: &[Spec], _: &[Spec]) -> f64 {
        let flops = |body: &Plan| body.graph.nodes.iter().map(|node| node.flops()).sum::<f64>();
        (self.tiles - 1) as f64 * flops(&self.body) + flops(self.last_body())
    }
}
