//! The node that stands for a whole call of a compiled function in its caller's graph.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Gradients, already_freed};
use crate::{Result, Tensor};

/// The backward pass of one call, with the tensors that the call saved. A result whose cotangent is `None` takes no
/// part.
pub(crate) trait CompiledCall: Send + Sync {
    /// The gradient of each input.
    fn input_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients>;

    /// The total gradient of each result: its own cotangent, plus what flows to it from the results that were computed
    /// from it.
    fn result_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients>;
}

pub(crate) struct CompiledNode {
    /// For each result, whether it was computed from another result.
    depends_on_result: Arc<[bool]>,
    /// `None` once a backward pass has freed it, inside the function or outside.
    call: Mutex<Option<Arc<dyn CompiledCall>>>,
}

impl CompiledNode {
    pub(super) const NAME: &str = "a compiled function";

    pub fn new(depends_on_result: Arc<[bool]>, call: Option<Arc<dyn CompiledCall>>) -> Self {
        Self { depends_on_result, call: Mutex::new(call) }
    }

    pub(super) fn outputs(&self) -> usize {
        self.depends_on_result.len()
    }

    pub(super) fn is_freed(&self) -> bool {
        self.call.lock().is_none()
    }

    pub(super) fn take(&self, retain: bool) -> Option<Arc<dyn CompiledCall>> {
        let mut call = self.call.lock();
        if retain { call.clone() } else { call.take() }
    }

    /// The total gradient of each result, as `grad` needs it. `None` if that is just `cotangents`, because no gradient
    /// flows from one result to another inside the function.
    pub(super) fn total_gradients(&self, op: &str, cotangents: &[Option<Tensor>]) -> Result<Option<Gradients>> {
        let flows_to_another =
            cotangents.iter().zip(&*self.depends_on_result).any(|(g, &depends)| g.is_some() && depends);
        if !flows_to_another {
            return Ok(None);
        }
        let call = self.take(true).ok_or_else(|| already_freed(op, Self::NAME))?;
        call.result_gradients(cotangents).map(Some)
    }
}
