//! Materialises a placeholder: computes its elements by running the ops that lead to it eagerly.
//!
//! Any trace can do that for a value that depends only on constants, such as the zeros that new state starts from. A
//! trace that serves one call has that call's arguments and state too, so it can do it for any value.

use sintered_ir::graph::{Node, Operand, ValueId};
use sintered_ir::op::Op;

use super::{Dependencies, Trace, TraceInput};
use crate::context::ThreadContext;
use crate::dispatch::try_apply;
use crate::error::InOp;
use crate::{Generator, Result, Tensor, autograd, no_grad};

const OP: &str = "compile";

/// Which inputs of the graph have known values.
#[derive(Clone, Copy, PartialEq)]
enum AvailableInputs {
    Constants,
    All,
}

/// A real tensor for `x`, if `x` is a placeholder of the open trace that has the same value on every call. Otherwise
/// `x`.
pub(crate) fn materialized_if_constant(x: &Tensor) -> Tensor {
    materialize(x, |_| AvailableInputs::Constants).unwrap_or_else(|_| x.clone())
}

/// A real tensor for `x`, if `x` is a placeholder whose elements the open trace can compute. Otherwise `x`.
pub(crate) fn materialized(x: &Tensor) -> Result<Tensor> {
    materialize(x, Trace::available_inputs)
}

fn materialize(x: &Tensor, inputs: fn(&Trace) -> AvailableInputs) -> Result<Tensor> {
    let Some(symbol) = x.symbol() else { return Ok(x.clone()) };
    let evaluate = |trace: Option<&mut Trace>| {
        let Some(trace) = trace.filter(|trace| trace.id == symbol.trace) else { return Ok(x.clone()) };
        if !trace.computable(inputs(trace))[symbol.value.index()] {
            return Ok(x.clone());
        }
        trace.evaluate(&[symbol.value])?;
        trace.elements_of(x, symbol.value)
    };
    ThreadContext::with(|context| context.trace.unset_during(evaluate))
}

impl Trace {
    /// Materialises the placeholders that have *escaped*, which means that the function stored them somewhere and they
    /// are still alive. Those whose elements cannot be computed stay placeholders.
    ///
    /// The trace must no longer be open. Its call must not have run yet, since that changes the state that is read
    /// here.
    pub fn fill_in_escaped(&mut self) -> Result<()> {
        // The trace's own handles must not count as escapes.
        self.cells.values_mut().for_each(|touched| touched.current = None);
        let is_key = |value: ValueId| {
            self.random_uses.iter().any(|random_use| random_use.key.symbol().is_some_and(|key| key.value == value))
        };
        let mut escaped: Vec<(ValueId, Tensor)> = Vec::new();
        for placeholder in self.placeholders.drain(..) {
            if let Some(x) = placeholder.tensor()
                && let Some(value) = x.symbol().map(|symbol| symbol.value)
                && !is_key(value)
            {
                escaped.push((value, x));
            }
        }
        if !escaped.is_empty() {
            let computable = self.computable(self.available_inputs());
            escaped.retain(|(value, _)| computable[value.index()]);
            self.evaluate(&escaped.iter().map(|(value, _)| *value).collect::<Vec<_>>())?;
        }
        for (value, placeholder) in &escaped {
            placeholder.fill_in(&self.elements_of(placeholder, *value)?);
        }
        self.evaluated.clear();
        Ok(())
    }

    fn available_inputs(&self) -> AvailableInputs {
        if self.serves_one_call() { AvailableInputs::All } else { AvailableInputs::Constants }
    }

    /// For each value, whether it can be computed from these inputs. A collective op cannot, since it needs the other
    /// ranks.
    fn computable(&self, inputs: AvailableInputs) -> Vec<bool> {
        let mut known = self.graph.table(false);
        for (input, source) in self.graph.inputs.iter().zip(&self.input_sources) {
            known[input.index()] = match source {
                TraceInput::Constant(_) => true,
                TraceInput::Argument(_) | TraceInput::State(_) | TraceInput::RandomKey(_) => {
                    inputs == AvailableInputs::All
                }
                TraceInput::Cotangent(_) | TraceInput::Saved => false,
            };
        }
        for node in &self.graph.nodes {
            let can_run = !matches!(node.op, Op::Collective(_)) && node.inputs.iter().all(|x| known[x.value.index()]);
            node.outputs.iter().for_each(|output| known[output.value.index()] = can_run);
        }
        known
    }

    /// Computes these values eagerly. All intermediate values are kept in `self.evaluated`, so that no op runs twice.
    fn evaluate(&mut self, wanted: &[ValueId]) -> Result<()> {
        let dependencies = Dependencies::of(&self.graph, wanted, &|value| self.evaluated.contains_key(&value));
        for (&input, source) in self.graph.inputs.iter().zip(&self.input_sources) {
            if dependencies.needs(input) && !self.evaluated.contains_key(&input) {
                let value = self.input_value(source);
                self.evaluated.insert(input, value);
            }
        }
        for node in dependencies.nodes {
            let outputs = autograd::untaped(|| no_grad(|| self.run(node)))?;
            self.evaluated.extend(node.outputs.iter().map(|output| output.value).zip(outputs));
        }
        Ok(())
    }

    fn input_value(&self, source: &TraceInput) -> Tensor {
        match (source, &self.arguments) {
            (TraceInput::Constant(x), _) => x.clone(),
            (TraceInput::Argument(index), Some(arguments)) => arguments[*index].detach(),
            (TraceInput::State(id), _) => self.cells[id].cell.value(),
            (TraceInput::RandomKey(random_use), _) => {
                let generator: &Generator = self.random_uses[*random_use].generator.as_ref().unwrap_or(&self.generator);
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
