//! Autograd: reverse-mode automatic differentiation, with a graph that is built as the ops run, as in PyTorch.
//!
//! A tensor that requires a gradient is called *tracked*. It holds an [`Edge`] to the node that computed it, and each
//! node holds edges to the nodes of its inputs. Nothing points the other way, so a graph lives exactly as long as its
//! results. A *cotangent* is the gradient of the final result with respect to one output of a node.
//!
//! | File | What it does |
//! |---|---|
//! | `node.rs` | Builds the graph, and runs the derivative of one node. |
//! | `rules.rs` | Says what each primitive op must provide for that. |
//! | `engine.rs`, `accumulate.rs` | Run a backward pass, and add its results to the parameters' gradients. |
//! | `custom.rs`, `checkpoint.rs`, `anomaly.rs`, `gradcheck.rs` | Are the tools of those names. |
//! | `compiled.rs`, `ancestors.rs` | Let a compiled function be one node of the graph. |

mod accumulate;
mod ancestors;
mod anomaly;
mod checkpoint;
mod compiled;
mod custom;
mod engine;
mod gradcheck;
mod node;
mod rules;
mod slices;

pub(crate) use ancestors::{Ancestors, hash_graph};
pub use anomaly::detect_anomaly;
pub(crate) use anomaly::{is_watching, watch_forward};
pub use checkpoint::checkpoint;
pub(crate) use checkpoint::{TapeRecorder, is_taping, tape, untaped};
pub(crate) use compiled::{CompiledCall, CompiledNode};
pub(crate) use custom::with_derivative;
pub use custom::{GradContext, custom_grad};
pub use engine::{Backward, Differentiable, grad};
pub use gradcheck::gradcheck;
pub(crate) use node::{BackwardFn, Edge, Edges, attach, attach_parts, attach_rule, attach_sparse_lookup, edges};
pub use rules::decompose;
pub(crate) use rules::rules;
pub(crate) use rules::{BackwardStep, Gradients, RecordedInput, RecordedOutput, Rules, Saves};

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
        if self.requires_grad() { self.clone() } else { self.with_grad_edge(Some(Edge::leaf())) }
    }
}

/// The error for a backward pass that needs the saved tensors of the op `name`, which an earlier one has freed.
fn already_freed(op: &str, name: &str) -> crate::Error {
    let remedy = "pass `retain_graph(true)` to the first `Backward`, or run the forward pass again";
    crate::Error::invalid(op, format_args!("an earlier backward pass freed what {name} saved; {remedy}"))
}
