//! Signatures: 64-bit hashes by which a new trace is compared with the one that a plan was built from.
//!
//! A signature covers the ops and how they are connected, but not the captured values, which are compared bit by bit.
//!
//! The trainer traces every step, and most of a step is the library's own code: the backward pass and the optimiser.
//! Those follow from the forward pass. So if the *forward prefix* of a trace equals that of a plan, tracing can stop
//! there.

use std::hash::{BuildHasher, Hash, Hasher};

use sintered_ir::op::Op;

use super::{Trace, TraceInput};
use crate::{Generator, Tensor, autograd};

/// The signature and the captured values of a trace, up to the point where its function called [`rest_is_known`].
pub(crate) struct ForwardPrefix {
    signature: u64,
    captures: Vec<Tensor>,
}

/// A hasher for signatures. Two different traces have the same one with a probability of about 2⁻⁶⁴.
pub(crate) fn signature_hasher() -> impl Hasher {
    foldhash::quality::FixedState::default().build_hasher()
}

/// Called by a traced function to promise that all that it has yet to do follows from what it has done so far. The only
/// tensors that it may still differentiate are `roots`.
///
/// It returns true if the expected plan has the same prefix, and so already contains the rest. The function must then
/// return at once.
pub fn rest_is_known(roots: &[&Tensor]) -> bool {
    let prefixes = super::with(|trace| Some((trace.prefix_with(roots)?, trace.expected_prefix.take())));
    let Some((prefix, expected)) = prefixes.flatten() else { return false };
    let is_known = expected.is_some_and(|expected| expected.equals(&prefix));
    super::with(|trace| {
        trace.prefix = Some(prefix.into());
        trace.stopped_at_prefix = is_known;
    });
    is_known
}

impl ForwardPrefix {
    fn equals(&self, other: &Self) -> bool {
        let mut captures = self.captures.iter().zip(&other.captures);
        self.signature == other.signature && captures.all(|(old, new)| old.has_same_bits(new).unwrap_or(false))
    }
}

impl Trace {
    /// The value of each use of a captured number or tensor, in order.
    pub fn captures(&self) -> Vec<Tensor> {
        let captured = |source: &TraceInput| if let TraceInput::Constant(x) = source { Some(x.clone()) } else { None };
        self.input_sources.iter().filter_map(captured).collect()
    }

    /// The prefix so far. `None` if the rest of the function could depend on something that a prefix does not cover.
    fn prefix_with(&mut self, roots: &[&Tensor]) -> Option<ForwardPrefix> {
        // A user's op may have fields, and only a full trace hands those to the plan.
        if !self.custom_ops.is_empty() {
            return None;
        }
        let state = &mut signature_hasher();
        autograd::hash_graph(roots, state)?;
        let mut written = Vec::new();
        for (id, traced) in self.cells.iter().filter(|(_, traced)| traced.written) {
            (id, traced.current.is_some()).hash(state);
            written.extend(traced.current.clone());
        }
        for x in written.iter().chain(roots.iter().copied()) {
            self.operand(x).ok()?.value.hash(state);
        }
        self.hash(state);
        // The backward pass of a captured, tracked tensor reads saved values that the trace has not seen.
        (!self.captured_tracked).then(|| ForwardPrefix { signature: state.finish(), captures: self.captures() })
    }
}

/// Hashes the inputs, ops and outputs so far, but not the captured values.
impl Hash for Trace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { graph, input_sources, random_uses, custom_ops, device, .. } = self;
        (graph.inputs.len(), graph.nodes.len(), device, custom_ops, self.differentiates_arguments).hash(state);
        for (&input, source) in graph.inputs.iter().zip(input_sources) {
            (input, std::mem::discriminant(source)).hash(state);
            match source {
                TraceInput::Constant(x) => (x.fingerprint(), x.device()).hash(state),
                TraceInput::State(id) => id.hash(state),
                TraceInput::Argument(index) | TraceInput::RandomKey(index) | TraceInput::Cotangent(index) => {
                    index.hash(state)
                }
                TraceInput::Saved => {}
            }
        }
        // The specs of an op's results follow from it and from its inputs.
        for node in &graph.nodes {
            match &node.op {
                // These ops hash by identity, which is different in every trace.
                Op::Custom(_) | Op::Collective(_) | Op::Barrier(_) => (node.op.name(), node.output_specs()).hash(state),
                op => op.hash(state),
            }
            node.inputs.len().hash(state);
            node.inputs.iter().for_each(|input| input.value.hash(state));
        }
        graph.outputs.iter().for_each(|output| output.operand.value.hash(state));
        random_uses
            .iter()
            .for_each(|random_use| (random_use.generator.as_ref().map(Generator::id), random_use.blocks).hash(state));
    }
}
