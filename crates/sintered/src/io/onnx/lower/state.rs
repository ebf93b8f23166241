//! The state of the walk over one trace: which of its tensors the results need, and what each has been lowered to.

use sintered_core::internal::{ExportedGraph, ExportedInput};
use sintered_ir::Dims;
use sintered_ir::graph::{Node, Operand};

use super::tensor::LoweredTensor;
use crate::io::onnx::graph::{OnnxGraph, OnnxValue};
use crate::{DType, Tensor};

pub(super) struct LoweringState<'a> {
    pub trace: &'a ExportedGraph,
    /// These two have an entry for each value of the trace.
    lowered: Vec<Option<LoweredTensor>>,
    is_needed: Vec<bool>,
}

impl<'a> LoweringState<'a> {
    /// Starts with the trace's inputs lowered: its placeholders stand for `arguments`, and the rest become constants.
    pub fn new(graph: &mut OnnxGraph, trace: &'a ExportedGraph, arguments: &[LoweredTensor]) -> Self {
        let mut state = Self { trace, lowered: trace.graph.table(None), is_needed: trace.graph.table(false) };
        state.mark_needed();
        for (position, input) in trace.graph.inputs.iter().enumerate() {
            let mut leaf = |tensor: &Tensor, state_id| {
                LoweredTensor::from_leaf(graph, &OnnxValue::Tensor { tensor: tensor.clone(), state_id }, tensor.spec())
            };
            state.lowered[input.index()] = Some(match &trace.inputs[position] {
                ExportedInput::Argument(index) => arguments[*index].clone(),
                ExportedInput::State { id, value } => leaf(value, Some(*id)),
                ExportedInput::Constant(tensor) => leaf(&without_repeats(tensor), None),
                // Only a random op reads a key, and that is refused by name.
                ExportedInput::RandomKey => {
                    LoweredTensor::new(OnnxValue::Absent, trace.graph[*input].shape(), DType::I64)
                }
            });
        }
        state
    }

    /// Marks what the results depend on. That leaves out the ops that only check values, along with all dead code.
    fn mark_needed(&mut self) {
        for output in &self.trace.graph.outputs {
            self.is_needed[output.operand.value.index()] = true;
        }
        for node in self.trace.graph.nodes.iter().rev() {
            if self.needs_any(&node.outputs) {
                for input in &node.inputs {
                    self.is_needed[input.value.index()] = true;
                }
            }
        }
    }

    pub fn needs_any(&self, operands: &[Operand]) -> bool {
        operands.iter().any(|operand| self.is_needed[operand.value.index()])
    }

    /// In a trace an operand is its whole value, or a constant that is broadcast. So only its shape may differ.
    pub fn get(&self, operand: &Operand) -> LoweredTensor {
        let tensor = self.lowered[operand.value.index()].clone().expect("a value is written before it is read");
        LoweredTensor { shape: Dims::from_slice(operand.spec.shape()), ..tensor }
    }

    pub fn inputs_of(&self, node: &Node) -> Vec<LoweredTensor> {
        let mut inputs = Vec::new();
        for input in &node.inputs {
            inputs.push(self.get(input));
        }
        inputs
    }

    pub fn set(&mut self, operand: &Operand, tensor: LoweredTensor) {
        self.lowered[operand.value.index()] = Some(tensor);
    }
}

/// `x` with size 1 on the axes along which it is broadcast, since their sizes may depend on a free axis.
fn without_repeats(x: &Tensor) -> Tensor {
    let mut narrowed = x.clone();
    for (axis, &size) in x.shape().iter().enumerate() {
        if size > 1 && x.spec().strides()[axis] == 0 {
            narrowed = narrowed.narrow(axis, 0, 1);
        }
    }
    narrowed
}
