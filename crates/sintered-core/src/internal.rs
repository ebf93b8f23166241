//! All that the layers, optimisers, files and trainer of `sintered` may use beyond the public API, apart from methods
//! that are hidden from the docs. Before adding to it, try to write the caller as a user would.

// Errors that name their op.
pub use crate::__require as require;
pub use crate::error::{InOp, OrPanic};

// Ops that layers and losses share with tensor methods.
pub use crate::__formula as formula;
pub use crate::ops::{at_least, dequantize, expand_scales, narrow_multiply, padding_row};
pub use crate::tensor::{Argument, existing_axis, sizes};

// Saving, loading and updating state.
pub use crate::state::{GuardedFlag, MasterWeight, Saving, SparseGrad, StateCell, widened};
pub use crate::state::{read_atomically, write_atomically};
pub use crate::state::{update_condition, update_only_if, without_update_condition};

// Applying a primitive directly, as a collective is.
pub use crate::dispatch::{Outputs, try_apply};

// Reading a traced graph, as the ONNX exporter does.
pub use crate::autograd::decompose;
pub use crate::ops::AttentionScores;
pub use crate::trace::{ExportedGraph, ExportedInput, export_graph};

/// Asking about the trace that `compile` has open on this thread.
pub mod trace {
    pub use crate::trace::{forbid, is_open, rest_is_known, suspended};
}

// Giving several ops one line in a profile.
pub use crate::profile::as_one_op;

// Plumbing.
pub use crate::__for_tuples as for_tuples;
pub use crate::context::OnExit;

/// Sorting where speed matters little.
pub mod sorting {
    pub use crate::sorting::{by_name, sort_by, sort_by_key};
}
