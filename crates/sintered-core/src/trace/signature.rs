//! Knowing a trace again, whole or from its start.
//!
//! A training step is mostly the library's own code: the backward pass and the update. That follows from what has been
//! traced by the end of the forward pass, so a step whose *prefix* is known need not be traced any further.

use std::hash::{BuildHasher, Hash, Hasher};

use sintered_ir::op::Op;

use super::{Origin, Trace};
use crate::{Generator, Tensor, autograd};

/// A trace up to the point from which the rest follows.
pub(crate) struct Prefix {
    signature: u64,
    captures: Vec<Tensor>,
}

/// A hasher for signatures. Two different traces have the same one with a probability of about 2⁻⁶⁴.
pub(crate) fn signature_hasher() -> impl Hasher {
    foldhash::quality::FixedState::default().build_hasher()
}

/// Says that all that the traced function has yet to do follows from what it has done, and from `roots`, which it may
/// differentiate. True if a plan is known to do all that: the function must then return at once.
pub fn rest_is_known(roots: &[&Tensor]) -> bool {
    let Some((prefix, known)) =
        super::with(|trace| Some((trace.prefix_with(roots)?, trace.known_prefix.take()))).flatten()
    else {
        return false;
    };
    let same_captures = |known: &Prefix| {
        known.captures.iter().zip(&prefix.captures).all(|(old, new)| old.has_same_bits(new).unwrap_or(false))
    };
    let is_known = known.is_some_and(|known| known.signature == prefix.signature && same_captures(&known));
    super::with(|trace| (trace.prefix, trace.ends_early) = (Some(prefix.into()), is_known));
    is_known
}

impl Trace {
    /// The value of each use of a captured number or tensor, in order.
    pub fn captures(&self) -> Vec<Tensor> {
        let captured = |origin: &Origin| if let Origin::Constant(x) = origin { Some(x.clone()) } else { None };
        self.origins.iter().filter_map(captured).collect()
    }

    /// `None` if the rest may depend on something that a prefix does not hold.
    fn prefix_with(&mut self, roots: &[&Tensor]) -> Option<Prefix> {
        // A user's op has fields, which each call must hand to the plan.
        if !self.custom_ops.is_empty() {
            return None;
        }
        let state = &mut signature_hasher();
        autograd::hash_graph(roots, state)?;
        let mut written = Vec::new();
        for (id, touched) in self.cells.iter().filter(|(_, touched)| touched.written) {
            (id, touched.current.is_some()).hash(state);
            written.extend(touched.current.clone());
        }
        for x in written.iter().chain(roots.iter().copied()) {
            self.operand(x).ok()?.value.hash(state);
        }
        self.hash(state);
        // A tracked constant has saved values that the trace has not seen.
        (!self.captured_tracked).then(|| Prefix { signature: state.finish(), captures: self.captures() })
    }
}

/// The inputs, ops and outputs so far, apart from the captured values.
impl Hash for Trace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { graph, origins, streams, custom_ops, device, .. } = self;
        (graph.inputs.len(), graph.nodes.len(), device, custom_ops, self.differentiates_arguments).hash(state);
        for (&input, origin) in graph.inputs.iter().zip(origins) {
            (input, std::mem::discriminant(origin)).hash(state);
            match origin {
                Origin::Constant(x) => (x.fingerprint(), x.device()).hash(state),
                Origin::State(id) => id.hash(state),
                Origin::Argument(index) | Origin::Key(index) | Origin::Cotangent(index) => index.hash(state),
                Origin::Saved => {}
            }
        }
        // The specs of an op's results follow from it and from its inputs.
        for node in &graph.nodes {
            match &node.op {
                // These are new objects in each trace.
                Op::Custom(_) | Op::Collective(_) | Op::Barrier(_) => (node.op.name(), node.output_specs()).hash(state),
                op => op.hash(state),
            }
            node.inputs.len().hash(state);
            node.inputs.iter().for_each(|input| input.value.hash(state));
        }
        graph.outputs.iter().for_each(|output| output.operand.value.hash(state));
        streams.iter().for_each(|stream| (stream.generator.as_ref().map(Generator::id), stream.blocks).hash(state));
    }
}
