//! Free axes: making one model that is right at every size of an axis, from traces that each have one size.
//!
//! A trace holds no symbolic shapes. `x.reshape((x.size(0) * 4, -1))` at a batch of 3 records just the number 12, and
//! nothing says where that came from. So the function is traced at many sizes, and the formulas are inferred from how
//! the numbers change:
//!
//! ```text
//! batch = 2:   Reshape(x, [8, 5])
//! batch = 3:   Reshape(x, [12, 5])      becomes      Reshape(x, Concat(Shape(x)[0] * 4, [5]))
//! batch = 64:  Reshape(x, [256, 5])
//! ```
//!
//! A *point* is one size for each free axis, and there is one trace for each point that the function takes. The steps
//! are:
//!
//! 1. **Choose the points** (`search`). A few near the example come first. Then each axis is swept from 1 to millions
//!    while the others are held, and then the axes are moved together. So a threshold on a size has traces on both of
//!    its sides. A point at which the function panics has no right answer; it only narrows the range that the model
//!    accepts.
//! 2. **Align the traces** (`align`), so that they have the same nodes and differ only in integers. If that cannot be
//!    done, the function branches or loops on a size, and the export is refused.
//! 3. **Find a formula for each integer that differs** (`size_expr`). Formulas are guessed from a few traces, and one
//!    counts only if it gives the integer in all of them. If none does, the export is refused.
//! 4. **Merge the traces into one graph** (`merge`), in which nodes compute those formulas from the shapes at run time.
//! 5. **Add range checks** (`range_checks`), so that the model fails at a size outside the range that was traced.
//!
//! This is inference from samples, not a proof: a branch that is taken only at a size that is never tried is not seen.

mod align;
mod axis;
mod merge;
mod range_checks;
mod search;
mod size_expr;
mod slice_bounds;
mod traces;

pub(super) use self::axis::{FreeAxis, SizeRange};
pub(super) use self::traces::{TraceAtPoint, TraceSet};
use super::graph::OnnxGraph;
use crate::Result;

/// One graph that is right at every point that was traced, and fails outside the range of those. It comes with the
/// traces.
pub(super) fn infer_graph<'a>(tracer: TraceAtPoint<'a>, axes: &'a [FreeAxis]) -> Result<(OnnxGraph, TraceSet<'a>)> {
    let mut traces = TraceSet::new(tracer, axes);
    search::trace_first_sizes(&mut traces)?;
    let mut ranges = search::find_ranges(&mut traces)?;
    search::move_axes_together(&mut traces, &ranges)?;
    let mut merged = traces.merge()?;

    let has_new_traces = search::trace_around_breakpoints(&mut traces, &merged.breakpoints, &ranges)?;
    if has_new_traces {
        merged = traces.merge()?;
    }
    if let Some(with_empty_axes) = search::merge_with_empty_axes(&mut traces, &mut ranges) {
        merged = with_empty_axes;
    }
    traces.check_function_survived_panics()?;

    range_checks::add(&mut merged.graph, axes, &ranges);
    Ok((merged.graph, traces))
}
