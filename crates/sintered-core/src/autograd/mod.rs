//! Reverse-mode differentiation. Each tracked tensor points at the node that made it; nothing points back, so a graph
//! lives exactly as long as its results.

mod accumulate;
mod anomaly;
mod checkpoint;
mod compiled;
mod custom;
mod engine;
mod gradcheck;
mod node;
mod rules;
mod survey;

pub use anomaly::detect_anomaly;
pub(crate) use anomaly::{is_watching, watch_forward};
pub use checkpoint::checkpoint;
pub(crate) use checkpoint::{Recorder, is_taping, tape, untaped};
pub(crate) use compiled::{CompiledCall, CompiledNode};
pub(crate) use custom::with_derivative;
pub use custom::{GradContext, custom_grad};
pub use engine::{Backward, Differentiable, grad};
pub use gradcheck::gradcheck;
pub(crate) use node::{Edge, Edges, Rule, attach, attach_parts, attach_rows, attach_rule, edges};
pub use rules::decompose;
pub(crate) use rules::rules;
pub(crate) use rules::{BackwardStep, Gradients, RecordedInput, RecordedOutput, Rules, Saves};
pub(crate) use survey::{Survey, hash_graph};

use crate::Tensor;

impl Tensor {
    /// Adds the gradient of this one-element tensor to each [`Param`](crate::Param) that it depends on.
    ///
    /// It frees what the forward pass saved, so a second call panics. [`Backward`] has the options.
    #[track_caller]
    pub fn backward(&self) {
        Backward::new(self).accumulate();
    }

    /// The same elements, with a gradient that [`grad`] can give, as after PyTorch's `requires_grad_()`.
    ///
    /// A tensor that already requires a gradient stays connected to what it was computed from. To cut it off,
    /// [`detach`](Self::detach) it first.
    #[track_caller]
    pub fn with_grad(&self) -> Self {
        assert!(self.dtype().is_float(), "with_grad: only float tensors have gradients, not {}", self.dtype());
        if self.requires_grad() { self.clone() } else { self.with_origin(Some(Edge::input())) }
    }
}
