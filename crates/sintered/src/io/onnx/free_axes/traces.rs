//! The traces of the function that have been made so far. Each new one is checked against the first at once, so that a
//! loop on a size is refused before the sizes have grown and the loop is long.

use foldhash::HashMap;
use sintered_core::internal::require;

use super::align::{Alignment, TraceMismatch, are_equal};
use super::axis::{FreeAxis, describe_point};
use super::merge::{MergedGraph, merge};
use crate::io::onnx::error::{OP, REMEDY};
use crate::io::onnx::graph::{OnnxGraph, OnnxValue};
use crate::io::onnx::invariants::Invariants;
use crate::io::onnx::panics::OnPanic;
use crate::{Error, Result};

/// How many more ops than the first a trace may have, needed or not, before it counts as a loop on a size.
const MAX_EXTRA_OPS: usize = 512;

/// Traces and lowers the function at a point. It gives `None` if the function does not take those sizes.
pub(in crate::io::onnx) type TraceAtPoint<'a> = &'a dyn Fn(&[usize], Invariants, OnPanic) -> Result<Option<OnnxGraph>>;

pub(in crate::io::onnx) struct TraceSet<'a> {
    tracer: TraceAtPoint<'a>,
    pub axes: &'a [FreeAxis],
    /// The lowered traces, in the order in which they were made.
    pub graphs: Vec<OnnxGraph>,
    /// For each trace, the size of each free axis.
    pub points: Vec<Vec<usize>>,
    /// The points that have been tried, and whether the function took each.
    was_taken: HashMap<Vec<usize>, bool>,
    has_skipped_a_point: bool,
    /// What has held in all the traces.
    invariants: Invariants,
}

impl<'a> TraceSet<'a> {
    pub(super) fn new(tracer: TraceAtPoint<'a>, axes: &'a [FreeAxis]) -> Self {
        Self {
            tracer,
            axes,
            graphs: Vec::new(),
            points: Vec::new(),
            was_taken: HashMap::default(),
            has_skipped_a_point: false,
            invariants: Invariants::default(),
        }
    }

    /// [`try_point`](Self::try_point) at the first point, with one axis changed to `size`.
    pub(super) fn try_size(&mut self, axis: usize, size: usize) -> Result<bool> {
        let mut point = self.points[0].clone();
        point[axis] = size;
        self.try_point(point)
    }

    /// Whether the model is wanted at `point` and the function takes it. If so, its trace is kept.
    pub(super) fn try_point(&mut self, point: Vec<usize>) -> Result<bool> {
        for (axis, &size) in point.iter().enumerate() {
            if !self.axes[axis].wanted.contains(size) {
                return Ok(false);
            }
        }
        self.add(point, OnPanic::SkipSizes)
    }

    /// Traces the function at `point`, unless that has been tried, and says whether it takes it.
    pub(super) fn add(&mut self, point: Vec<usize>, on_panic: OnPanic) -> Result<bool> {
        if let Some(&was_taken) = self.was_taken.get(&point) {
            return Ok(was_taken);
        }
        let Some(mut trace) = (self.tracer)(&point, self.invariants.for_next_trace(), on_panic)? else {
            self.was_taken.insert(point, false);
            self.has_skipped_a_point = true;
            return Ok(false);
        };
        if trace.invariants != self.invariants {
            self.retrace_all_like(&trace, &point)?;
        } else if let Some(first) = self.graphs.first() {
            self.check_alike(first, &trace, &point)?;
        }
        if let Some(first) = self.graphs.first() {
            share_constants(first, &mut trace);
        }
        self.graphs.push(trace);
        self.points.push(point.clone());
        self.was_taken.insert(point, true);
        Ok(true)
    }

    /// Makes the earlier traces again, after a new `trace` at `point` has ruled out a special form that they took.
    fn retrace_all_like(&mut self, trace: &OnnxGraph, point: &[usize]) -> Result<()> {
        let mut graphs = Vec::new();
        for earlier_point in &self.points {
            let Some(graph) = (self.tracer)(earlier_point, trace.invariants.for_next_trace(), OnPanic::Propagate)?
            else {
                return Err(Error::invalid(OP, "the function does not do the same each time that it is called"));
            };
            if graphs.is_empty() {
                self.check_alike(&graph, trace, point)?;
            }
            graphs.push(graph);
        }
        self.graphs = graphs;
        self.invariants = trace.invariants.clone();
        Ok(())
    }

    /// Refuses a `trace`, made at `point`, that cannot be aligned with the first.
    fn check_alike(&self, first: &OnnxGraph, trace: &OnnxGraph, point: &[usize]) -> Result<()> {
        let mismatch = if trace.traced_op_count > first.traced_op_count + MAX_EXTRA_OPS {
            TraceMismatch::OtherOps("its start")
        } else {
            match Alignment::find(&[first, trace]) {
                Ok(_) => return Ok(()),
                Err(mismatch) => mismatch,
            }
        };
        let (from, to) = (describe_point(self.axes, &self.points[0]), describe_point(self.axes, point));
        Err(refusal(mismatch, &format!(" from {from} to {to}")))
    }

    /// One graph that agrees with all the traces.
    pub(super) fn merge(&self) -> Result<MergedGraph> {
        let graphs: Vec<_> = self.graphs.iter().collect();
        let aligned = Alignment::find(&graphs).map_err(|mismatch| refusal(mismatch, ""))?.into_graphs();
        merge(&aligned, &self.points, self.axes)
    }

    /// Forgets all but the first `count` traces.
    pub(super) fn truncate(&mut self, count: usize) {
        self.graphs.truncate(count);
        self.points.truncate(count);
    }

    /// A panic can leave the function broken, so that it seems to refuse all the sizes that are tried later. Then it
    /// also refuses the first point, which it took before.
    pub(super) fn check_function_survived_panics(&self) -> Result<()> {
        if self.has_skipped_a_point {
            let trace = (self.tracer)(&self.points[0], Invariants::default(), OnPanic::SkipSizes)?;
            require!(
                trace.is_some(),
                OP,
                "the function panicked at a size that it does not take, and no longer takes any, as when a lock is \
                 poisoned; give the sizes that it takes with `sizes`"
            );
        }
        Ok(())
    }
}

/// `change` names the two points whose traces differ, if they are known.
fn refusal(mismatch: TraceMismatch, change: &str) -> Error {
    let cause = match mismatch {
        TraceMismatch::OtherOps(op) => format!(
            "the function runs other ops when a free axis changes{change}, at `{op}`; a loop or a branch on a size \
             cannot be exported, so"
        ),
        TraceMismatch::OtherConstant(op) => format!(
            "`{op}` reads a tensor that is computed on the host and differs when a free axis changes{change}; \
             compute it with tensor ops such as `Tensor::arange`, or"
        ),
    };
    Error::invalid(OP, format_args!("{cause} {REMEDY}"))
}

/// Replaces each constant of `trace` by the first trace's, if the two are equal. A function may build a large constant
/// on every call, and hundreds of traces would each hold a copy.
fn share_constants(first: &OnnxGraph, trace: &mut OnnxGraph) {
    let mut originals = Vec::new();
    for node in &first.nodes {
        for input in &node.inputs {
            if matches!(input, OnnxValue::Tensor { .. }) {
                originals.push(input);
            }
        }
    }
    let mut originals = originals.iter();
    for node in &mut trace.nodes {
        for input in &mut node.inputs {
            if let OnnxValue::Tensor { tensor: copy, state_id } = input
                && let Some(OnnxValue::Tensor { tensor: original, state_id: None }) = originals.next()
                && state_id.is_none()
                && are_equal(original, copy)
            {
                *copy = original.clone();
            }
        }
    }
}
