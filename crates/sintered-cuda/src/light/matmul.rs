//! Matmul: cuBLAS for floats, and a plain kernel for integers and for sizes that cuBLAS does not take.

use sintered_ir::backend::NoKernel;
use sintered_ir::expr::{Binary, Builder, Instr};
use sintered_ir::op::{Fused, Map, Matmul, ProductInputs};
use sintered_ir::{DType, Number, Spec};

use super::gemm::{self, GemmOutput};
use crate::recipe::{Array, Launch, Recipe, Selection, accept, source};

pub fn select<'a>(op: &'a Matmul, inputs: &[Spec]) -> Selection<'a> {
    // After a refusal the caller narrows the factors with maps, which a plan can fuse, and share between the forward
    // and the backward pass.
    let must_be_narrowed = ProductInputs::of(inputs).first.dtype == DType::F32 && op.precision.operands.size() == 2;
    NoKernel::unless(!must_be_narrowed, "the factors are not stored in the 16 bits that they are rounded to")?;
    accept(|recipe, inputs, outputs| write(recipe, op, ProductInputs::of(inputs), &outputs[0]))
}

fn write(recipe: &mut Recipe, op: &Matmul, inputs: ProductInputs<&Array>, c: &Array) {
    let ProductInputs { first: a, second: b, bias } = inputs;
    if let Some(bias) = bias {
        recipe.copy(bias, c);
    }
    if c.dtype.is_float() && gemm::fits_cublas(a, b) {
        let output = if bias.is_some() { GemmOutput::Accumulate } else { GemmOutput::Overwrite };
        return gemm::multiply(recipe, [a, b, c], op.precision, output);
    }
    if bias.is_none() {
        recipe.fill(c, Number::I64(0));
    }
    let [a, b] = [a, b].map(|factor| recipe.contiguous(factor, op.precision.operands));
    let [_, m, k, n] = gemm::sizes(&a, &b);
    let accumulator = if c.dtype.is_float() { "f64" } else { "u64" };
    let text = source(include_str!("matmul.cu"), &[("T", &a.dtype), ("Y", &c.dtype), ("A", &accumulator)]);
    let launch = Launch::new(text, "matmul").threads(c.numel());
    recipe.launch(launch.arg(a.ptr).arg(b.ptr).arg(c.ptr).arg(c.numel()).arg(m).arg(n).arg(k));
}

/// cuBLAS has no epilogues, so the only gain from fusing is that the bias joins the map that follows.
pub fn select_fused<'a>(op: &'a Fused, product: &'a Matmul, inputs: &[Spec], outputs: &[Spec]) -> Selection<'a> {
    let ProductInputs { first, second, bias } = ProductInputs::of(&inputs[..op.factors]);
    let map = op.epilogue.as_ref().filter(|_| !op.packed).ok_or(NoKernel("cuBLAS takes no packed weights"))?;
    NoKernel::unless(bias.is_some(), "without a bias, fusing a map with a matmul saves no launch")?;
    NoKernel::unless(
        matches!(outputs[0].dtype, DType::F32 | DType::F64),
        "the product would be rounded before its bias is added",
    )?;
    NoKernel::unless(gemm::fits_cublas(first, second), "a size is too large for cuBLAS")?;
    accept(move |recipe, inputs, outputs| {
        let (factors, map_inputs) = inputs.split_at(op.factors);
        let (factors, c) = (ProductInputs::of(factors), &outputs[0]);
        gemm::multiply(recipe, [factors.first, factors.second, c], product.precision, GemmOutput::Overwrite);
        let read: Vec<Array> = [c].into_iter().chain(map_inputs).chain(factors.bias).cloned().collect();
        recipe.map(&with_bias_added(map, &read), &read, outputs);
    })
}

/// The map, taking a bias as a further, last input, which it adds to its first.
fn with_bias_added(map: &Map, inputs: &[Array]) -> Map {
    let mut builder = Builder::default();
    let mut vars: Vec<_> = inputs.iter().map(|array| builder.input(array.dtype)).collect();
    let bias = vars.pop().expect("the bias is the last input");
    vars[0] = builder.push(Instr::Binary(Binary::Add, vars[0], bias));
    let vars = builder.splice(&map.expr, &vars);
    let results: Vec<_> = map.expr.outputs().iter().map(|&(var, dtype)| (vars[var.index()], dtype)).collect();
    Map { expr: builder.finish(&results), ..map.clone() }
}
