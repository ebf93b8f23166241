//! A map as ONNX nodes: one or a few for each instruction, and then its reductions.

use sintered_ir::expr::{Binary, Expr, Instr, Var};
use sintered_ir::op::Map;
use sintered_ir::{Dims, broadcast_shapes};

use super::reduce;
use super::tensor::LoweredTensor;
use crate::io::onnx::graph::{Attribute, OnnxGraph, OnnxValue};
use crate::io::onnx::scalar;
use crate::{DType, Tensor};

/// `domain` is the shape that all inputs are broadcast to.
pub(super) fn lower(
    graph: &mut OnnxGraph,
    map: &Map,
    inputs: &[LoweredTensor],
    domain: &[usize],
) -> Vec<LoweredTensor> {
    let expr = &map.expr;
    let mut vars: Vec<LoweredTensor> = Vec::new();
    for (var, instr) in expr.vars() {
        let (value, unexpanded_shape) = match instr {
            Instr::Input(input) => (inputs[input].value.clone(), inputs[input].unexpanded_shape.clone()),
            _ => (lower_instruction(graph, expr, var, &vars), broadcast_of_operands(instr, &vars)),
        };
        let dtype = expr.kind(var).dtype();
        vars.push(LoweredTensor { value, unexpanded_shape, shape: Dims::from_slice(domain), dtype });
    }

    let mut outputs = Vec::new();
    for (index, &(var, dtype)) in expr.outputs().iter().enumerate() {
        let fold = map.folds[index];
        let mut output = match fold {
            Some(fold) => reduce::fold(graph, fold, &vars[var.index()]),
            None => vars[var.index()].clone(),
        };
        // A copy into another layout has nothing to round. It is made at some sizes only, so it must leave no node.
        let is_copy = fold.is_none() && matches!(expr.instr(var), Instr::Input(input) if expr.inputs()[input] == dtype);
        if !is_copy {
            output.value = scalar::convert(graph, &output.value, output.dtype, dtype);
        }
        outputs.push(output);
    }
    outputs
}

/// The value of `var`. `vars` has those of the instructions before it.
fn lower_instruction(graph: &mut OnnxGraph, expr: &Expr, var: Var, vars: &[LoweredTensor]) -> OnnxValue {
    if let Some(norm) = BatchNormOperands::matching(expr, var, vars)
        && graph.invariants.is_same_in_all_traces(norm.channel_count())
    {
        return norm.lower(graph);
    }
    let instr = expr.instr(var);
    let mut operands = Vec::new();
    for operand in instr.operands() {
        let operand = &vars[operand.index()];
        operands.push((&operand.value, operand.dtype));
    }
    scalar::lower(graph, instr, &operands)
}

/// The shape that ONNX's own broadcasting gives the result of `instr`.
fn broadcast_of_operands(instr: Instr, vars: &[LoweredTensor]) -> Dims {
    let mut shape = Dims::new();
    for operand in instr.operands() {
        shape = broadcast_shapes(&shape, &vars[operand.index()].unexpanded_shape).expect("the trace broadcast them");
    }
    shape
}

/// The operands of `(x - mean) · scale + bias`, which is the map of a batch norm in evaluation mode. It becomes a
/// `BatchNormalization`, because runtimes fold that op into a convolution before it.
struct BatchNormOperands<'a> {
    x: &'a LoweredTensor,
    mean: &'a LoweredTensor,
    scale: &'a LoweredTensor,
    bias: &'a LoweredTensor,
}

impl<'a> BatchNormOperands<'a> {
    fn matching(expr: &Expr, var: Var, vars: &'a [LoweredTensor]) -> Option<Self> {
        let Instr::Binary(Binary::Add, product, bias) = expr.instr(var) else { return None };
        let Instr::Binary(Binary::Mul, centred, scale) = expr.instr(product) else { return None };
        let Instr::Binary(Binary::Sub, x, mean) = expr.instr(centred) else { return None };
        let lowered = |var: Var| &vars[var.index()];
        Some(Self { x: lowered(x), mean: lowered(mean), scale: lowered(scale), bias: lowered(bias) })
    }

    /// `None` unless `x` is `f32`, and the other operands have one number for each of its channels.
    fn channel_count(&self) -> Option<usize> {
        let &channels = self.x.unexpanded_shape.get(1)?;
        let mut one_per_channel = vec![1; self.x.unexpanded_shape.len()];
        one_per_channel[1] = channels;
        let is_per_channel = |operand: &LoweredTensor| operand.unexpanded_shape[..] == one_per_channel[..];
        let has_channel_operands = is_per_channel(self.mean) && is_per_channel(self.scale) && is_per_channel(self.bias);
        (self.x.dtype == DType::F32 && has_channel_operands).then_some(channels)
    }

    fn lower(&self, graph: &mut OnnxGraph) -> OnnxValue {
        let channels = self.x.unexpanded_shape[1];
        let scale = graph.reshape(&self.scale.value, &[channels]);
        let bias = graph.reshape(&self.bias.value, &[channels]);
        let mean = graph.reshape(&self.mean.value, &[channels]);
        // The scale already holds the variance.
        let variance = OnnxValue::constant(Tensor::ones(channels));
        let inputs = [&self.x.value, &scale, &bias, &mean, &variance];
        graph.op_with("BatchNormalization", &inputs, &[("epsilon", Attribute::Float(0.0))])
    }
}
