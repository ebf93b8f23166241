//! What a pass may ask about the device that it optimises for.

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::HashMap;

use crate::backend::Backend;
use crate::graph::Node;
use crate::pipeline::{Costs, Pass, Switches};

/// A back end, with the user's switches.
pub(super) struct Target<'a> {
    pub backend: &'a dyn Backend,
    pub costs: &'a Costs,
    pub switches: &'a Switches,
    /// What [`Target::supports`] has answered, by a hash of the op and its specs. The layers of a model repeat.
    supported: RefCell<HashMap<u64, bool>>,
}

impl<'a> Target<'a> {
    pub fn new(backend: &'a dyn Backend, switches: &'a Switches) -> Self {
        Self { backend, costs: backend.costs(), switches, supported: RefCell::default() }
    }

    /// Whether a node that a pass proposes obeys its op's shape rule, and the back end has a kernel for it.
    pub fn supports(&self, node: &Node) -> bool {
        let state = &mut foldhash::quality::FixedState::default().build_hasher();
        (&node.op, node.inputs.len()).hash(state);
        node.operands().for_each(|operand| operand.spec.hash(state));
        *self.supported.borrow_mut().entry(state.finish()).or_insert_with(|| {
            let (inputs, outputs) = (node.input_specs(), node.output_specs());
            node.op.check(&inputs, &outputs).is_ok() && self.backend.supports(&node.op, &inputs, &outputs).is_ok()
        })
    }

    /// Whether the back end lists this pass and the user has not switched it off.
    pub fn runs(&self, pass: Pass) -> bool {
        self.backend.passes().contains(&pass) && !self.switches.is_disabled(pass)
    }
}
