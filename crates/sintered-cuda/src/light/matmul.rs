//! Matmul: cuBLAS for floats, and a plain kernel for integers.

use sintered_ir::expr::{Binary, Builder, Instr};
use sintered_ir::op::{Fused, Map, Matmul};
use sintered_ir::{DType, Number};

use crate::recipe::{Array, CHECKED, Launch, Product, Recipe, source};

pub fn alone(recipe: &mut Recipe, op: &Matmul, inputs: &[Array], c: &Array) {
    let (a, b, bias, precision) = (&inputs[0], &inputs[1], inputs.get(2), op.precision);
    bias.inspect(|bias| recipe.copy(bias, c));
    let product = Product { beta: f64::from(bias.is_some()), ..Product::new(precision.operands, precision.tf32) };
    if c.dtype.is_float() && recipe.matmul(a, b, c, product).is_some() {
        return;
    }
    if bias.is_none() {
        recipe.fill(c, Number::I64(0));
    }
    let [a, b] = [a, b].map(|factor| recipe.contiguous(factor, precision.operands));
    let (&[m, k], n) = (a.shape().last_chunk().expect(CHECKED), c.shape()[c.rank() - 1]);
    let sum = if c.dtype.is_float() { "f64" } else { "u64" };
    let text = source(include_str!("matmul.cu"), &[("T", &a.dtype), ("Y", &c.dtype), ("A", &sum)]);
    let launch = Launch::new(text, "matmul").threads(c.numel());
    recipe.launch(launch.arg(a.ptr).arg(b.ptr).arg(c.ptr).arg(c.numel()).arg(m).arg(n).arg(k));
}

/// cuBLAS has no epilogues, so the only gain is that the bias joins the map that follows.
pub fn fused(recipe: &mut Recipe, op: &Fused, inputs: &[Array], outputs: &[Array]) -> Option<()> {
    let (map, precision, c) = (op.epilogue.as_ref()?, op.product.precision()?, &outputs[0]);
    let [a, b, bias, others @ ..] = inputs else { return None };
    if op.factors != 3 || op.packed || !matches!(c.dtype, DType::F32 | DType::F64) {
        return None;
    }
    recipe.matmul(a, b, c, Product::new(precision.operands, precision.tf32))?;
    let mut builder = Builder::default();
    let read: Vec<Array> = [c].into_iter().chain(others).chain([bias]).cloned().collect();
    let mut vars: Vec<_> = read.iter().map(|array| builder.input(array.dtype)).collect();
    vars[0] = builder.push(Instr::Binary(Binary::Add, vars[0], vars[read.len() - 1]));
    let vars = builder.splice(&map.expr, &vars);
    let results: Vec<_> = map.expr.outputs().iter().map(|&(var, dtype)| (vars[var.index()], dtype)).collect();
    recipe.map(&Map { expr: builder.finish(&results), ..map.clone() }, &read, outputs);
    Some(())
}
