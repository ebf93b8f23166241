//! A map as ONNX nodes: one or a few for each instruction, and then its reductions.

use sintered_ir::expr::{Binary, Expr, Instr, Var};
use sintered_ir::op::{Fold, Map};
use sintered_ir::{Dims, Layout, broadcast_shapes};

use super::graph::{Attribute, Graph, Wire};
use super::lower::Value;
use super::{reduce, scalar};
use crate::{DType, Tensor};

pub(super) fn lower(graph: &mut Graph, map: &Map, inputs: &[Value], domain: &Layout) -> Vec<Value> {
    let expr = &map.expr;
    let mut vars: Vec<Value> = Vec::new();
    for (var, instr) in expr.vars() {
        let of = |var: Var| &vars[var.index()];
        let widest = |shape: Dims, var| broadcast_shapes(&shape, &of(var).held).expect("the trace broadcast them");
        let mut held = instr.operands().fold(Dims::new(), widest);
        let wire = if let Instr::Input(input) = instr {
            held = inputs[input].held.clone();
            inputs[input].wire.clone()
        } else if let Some(parts) = channel_norm(graph, expr, var, &vars) {
            batch_norm(graph, parts)
        } else {
            let operands: Vec<_> = instr.operands().map(|var| (&of(var).wire, of(var).dtype)).collect();
            scalar::lower(graph, instr, &operands)
        };
        vars.push(Value { wire, held, shape: domain.shape().into(), dtype: expr.kind(var).dtype() });
    }
    let finish = |(&(var, dtype), fold): (&(Var, DType), &Option<Fold>)| {
        let value = match (*fold, expr.instr(var)) {
            (Some(fold), _) => reduce::fold(graph, fold, &vars[var.index()]),
            // A copy into another layout has nothing to round, and is made at some sizes only.
            (None, Instr::Input(input)) if expr.inputs()[input] == dtype => return vars[var.index()].clone(),
            (None, _) => vars[var.index()].clone(),
        };
        Value { wire: scalar::convert(graph, &value.wire, value.dtype, dtype), ..value }
    };
    expr.outputs().iter().zip(&map.folds).map(finish).collect()
}

/// `[x, scale, bias, mean]`, if `var` is `(x - mean) · scale + bias` with one of each for every channel. Batch norm in
/// evaluation mode is such a map.
fn channel_norm<'a>(graph: &mut Graph, expr: &Expr, var: Var, vars: &'a [Value]) -> Option<[&'a Value; 4]> {
    let Instr::Binary(Binary::Add, product, bias) = expr.instr(var) else { return None };
    let Instr::Binary(Binary::Mul, centred, scale) = expr.instr(product) else { return None };
    let Instr::Binary(Binary::Sub, x, mean) = expr.instr(centred) else { return None };
    let parts = [x, scale, bias, mean].map(|var| &vars[var.index()]);
    let x = parts[0];
    let per_channel: Dims = x.held.iter().enumerate().map(|(axis, &size)| if axis == 1 { size } else { 1 }).collect();
    let fits = x.dtype == DType::F32 && x.held.len() >= 2 && parts[1..].iter().all(|part| part.held == per_channel);
    graph.facts.steady(fits.then(|| x.held[1])).then_some(parts)
}

/// The scale already holds the variance. Runtimes fold this op into a convolution before it.
fn batch_norm(graph: &mut Graph, [x, rest @ ..]: [&Value; 4]) -> Wire {
    let [scale, bias, mean] = rest.map(|part| graph.reshape(&part.wire, &x.held[1..2]));
    let variance = Wire::Tensor(Tensor::ones(x.held[1]), None);
    let attributes = vec![("epsilon", Attribute::Float(0.0))];
    graph.with("BatchNormalization", &[&x.wire, &scale, &bias, &mean, &variance], attributes)
}
