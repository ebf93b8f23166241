//! The node that stands for a whole call of a compiled function in its caller's graph.

use std::sync::Arc;

use parking_lot::Mutex;

use super::engine::already_freed;
use super::node::{Kind, Node};
use super::{Edge, Edges, Gradients};
use crate::{Result, Tensor};

/// The backward pass of one call, with what it has saved. A result without a gradient takes no part in it.
pub(crate) trait CompiledCall: Send + Sync {
    /// The gradient of each input.
    fn input_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients>;

    /// The gradient of each result, with what reaches it inside the function through the other results.
    fn result_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients>;
}

pub(crate) struct CompiledNode {
    /// For each result, whether it was computed from another.
    builds_on_another: Arc<[bool]>,
    /// `None` once a backward pass has freed it, inside the function or outside.
    call: Mutex<Option<Arc<dyn CompiledCall>>>,
}

impl CompiledNode {
    pub(super) const NAME: &str = "a compiled function";

    /// Adds a node whose inputs have these `edges`, and gives the edge of its first result.
    pub fn attach(edges: Edges, builds_on_another: Arc<[bool]>, call: Option<Arc<dyn CompiledCall>>) -> Edge {
        Edge { node: Node::new(edges, Kind::Compiled(Self { builds_on_another, call: Mutex::new(call) })), output: 0 }
    }

    pub(super) fn outputs(&self) -> usize {
        self.builds_on_another.len()
    }

    pub(super) fn is_freed(&self) -> bool {
        self.call.lock().is_none()
    }

    pub(super) fn take(&self, retain: bool) -> Option<Arc<dyn CompiledCall>> {
        let mut call = self.call.lock();
        if retain { call.clone() } else { call.take() }
    }

    /// The whole gradient of each result, if that can be more than the `cotangents` that have arrived from outside.
    pub(super) fn total_gradients(&self, op: &str, cotangents: &[Option<Tensor>]) -> Result<Option<Gradients>> {
        let flows_to_another =
            cotangents.iter().zip(&*self.builds_on_another).any(|(g, &builds)| g.is_some() && builds);
        if !flows_to_another {
            return Ok(None);
        }
        let call = self.take(true).ok_or_else(|| already_freed(op, Self::NAME))?;
        call.result_gradients(cotangents).map(Some)
    }
}

impl Edge {
    /// Another output of the same node.
    pub fn sibling(&self, output: usize) -> Self {
        Self { node: self.node.clone(), output }
    }

    /// Whether nothing else points at its node.
    pub fn is_only_handle(&self) -> bool {
        Arc::strong_count(&self.node) == 1
    }
}
