//! Finds the elements of a placeholder by running the ops that lead to it.
//!
//! Any trace can do that for what depends only on constants, such as the zeros that new state starts from. One that
//! serves a single call has that call's arguments and state too, so it can do it for everything.

use sintered_ir::graph::{Node, Operand, ValueId};
use sintered_ir::op::Op;

use super::{Origin, Trace};
use crate::context::Context;
use crate::dispatch::try_apply;
use crate::error::InOp;
use crate::{Generator, Result, Tensor, autograd, no_grad};

const OP: &str = "compile";

/// Which inputs of the graph may be read.
#[derive(Clone, Copy, PartialEq)]
enum Inputs {
    Constants,
    All,
}

/// `x` with its elements if it is a placeholder of the open trace that is the same on every call, and else `x` itself.
pub(crate) fn resolved(x: &Tensor) -> Tensor {
    with_elements(x, |_| Inputs::Constants).unwrap_or_else(|_| x.clone())
}

/// `x` with its elements if the open trace can know them, and else `x` itself.
pub(crate) fn readable(x: &Tensor) -> Result<Tensor> {
    with_elements(x, Trace::inputs_at_hand)
}

fn with_elements(x: &Tensor, inputs: fn(&Trace) -> Inputs) -> Result<Tensor> {
    let Some(symbol) = x.symbol() else { return Ok(x.clone()) };
    let evaluate = |trace: Option<&mut Trace>| {
        let Some(trace) = trace.filter(|trace| trace.id == symbol.trace) else { return Ok(x.clone()) };
        if !trace.computable(inputs(trace))[symbol.value.index()] {
            return Ok(x.clone());
        }
        trace.evaluate(&[symbol.value])?;
        trace.elements_of(x, symbol.value)
    };
    Context::with(|context| context.trace.lifted(evaluate))
}

impl Trace {
    /// Gives their elements to the placeholders that somebody still holds, where those can be known. The trace must be
    /// closed, and its call must not have run yet.
    pub fn fill_in_escaped(&mut self) -> Result<()> {
        self.cells.values_mut().for_each(|touched| touched.current = None);
        let is_key = |value: ValueId| {
            self.streams.iter().any(|stream| stream.key.symbol().is_some_and(|key| key.value == value))
        };
        let held = self.issued.drain(..).filter_map(|placeholder| placeholder.tensor());
        let mut escaped: Vec<(ValueId, Tensor)> = held.filter_map(|x| Some((x.symbol()?.value, x))).collect();
        escaped.retain(|(value, _)| !is_key(*value));
        if !escaped.is_empty() {
            let computable = self.computable(self.inputs_at_hand());
            escaped.retain(|(value, _)| computable[value.index()]);
            self.evaluate(&escaped.iter().map(|(value, _)| *value).collect::<Vec<_>>())?;
        }
        for (value, placeholder) in &escaped {
            placeholder.fill_in(&self.elements_of(placeholder, *value)?);
        }
        self.evaluated.clear();
        Ok(())
    }

    fn inputs_at_hand(&self) -> Inputs {
        if self.serves_one_call() { Inputs::All } else { Inputs::Constants }
    }

    /// For each value, whether it can be computed from these inputs, and without the other ranks.
    fn computable(&self, inputs: Inputs) -> Vec<bool> {
        let mut known = self.graph.table(false);
        for (input, origin) in self.graph.inputs.iter().zip(&self.origins) {
            known[input.index()] = match origin {
                Origin::Constant(_) => true,
                Origin::Argument(_) | Origin::State(_) | Origin::Key(_) => inputs == Inputs::All,
                Origin::Cotangent(_) | Origin::Saved => false,
            };
        }
        for node in &self.graph.nodes {
            let can_run = !matches!(node.op, Op::Collective(_)) && node.inputs.iter().all(|x| known[x.value.index()]);
            node.outputs.iter().for_each(|output| known[output.value.index()] = can_run);
        }
        known
    }

    /// Computes these values eagerly. What it finds on the way is kept, so that no op runs twice.
    fn evaluate(&mut self, wanted: &[ValueId]) -> Result<()> {
        let mut needed = self.graph.table(false);
        wanted.iter().for_each(|value| needed[value.index()] = true);
        let is_missing =
            |needed: &[bool], value: ValueId| needed[value.index()] && !self.evaluated.contains_key(&value);
        let mut nodes = Vec::new();
        for node in self.graph.nodes.iter().rev() {
            if node.outputs.iter().any(|output| is_missing(&needed, output.value)) {
                node.inputs.iter().for_each(|input| needed[input.value.index()] = true);
                nodes.push(node);
            }
        }
        let inputs = self.graph.inputs.iter().zip(&self.origins).filter(|(input, _)| is_missing(&needed, **input));
        let inputs: Vec<_> = inputs.map(|(&input, origin)| (input, self.input_value(origin))).collect();
        self.evaluated.extend(inputs);

        for node in nodes.into_iter().rev() {
            let outputs = autograd::untaped(|| no_grad(|| self.run(node)))?;
            self.evaluated.extend(node.outputs.iter().map(|output| output.value).zip(outputs));
        }
        Ok(())
    }

    fn input_value(&self, origin: &Origin) -> Tensor {
        match (origin, &self.arguments) {
            (Origin::Constant(x), _) => x.clone(),
            (Origin::Argument(index), Some(arguments)) => arguments[*index].detach(),
            (Origin::State(id), _) => self.cells[id].cell.value(),
            (Origin::Key(stream), _) => {
                let generator: &Generator = self.streams[*stream].generator.as_ref().unwrap_or(&self.generator);
                Tensor::new(generator.position().map(u64::cast_signed))
            }
            _ => unreachable!("only computable values are evaluated"),
        }
    }

    fn run(&self, node: &Node) -> Result<crate::dispatch::Outputs> {
        let fetch = |input: &Operand| self.evaluated[&input.value].transfer(self.device).in_op(OP);
        let inputs: Vec<Tensor> = node.inputs.iter().map(fetch).collect::<Result<_>>()?;
        match node.op {
            Op::Barrier(_) => Ok(inputs.into()),
            _ => try_apply(node.op.name(), node.op.clone(), &inputs.iter().collect::<Vec<_>>()),
        }
    }

    fn elements_of(&self, placeholder: &Tensor, value: ValueId) -> Result<Tensor> {
        let elements = self.evaluated[&value].transfer(placeholder.device()).in_op(OP)?;
        elements.with_layout(placeholder.spec().layout.clone(), 0).in_op(OP)
    }
}
