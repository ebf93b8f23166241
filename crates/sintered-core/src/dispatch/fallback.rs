//! How an op is computed when the device has no kernel for it.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{self, Op};
use sintered_ir::{DType, Kind, Spec};

use super::{Call, Inputs, Outputs, try_apply};
use crate::autograd::rules;
use crate::{Precision, Result, Tensor, precision, trace, with_precision};

/// Why an op is decomposed although the device may have a kernel for it.
pub(super) const NO_DERIVATIVE_RULE: &str =
    "it is differentiated through its parts, as in a second derivative or for a mask that needs a gradient";

/// Takes the first of these ways that applies:
///
/// 1. The same op, on factors that are stored in the 16 bits that it would round them to.
/// 2. The same op in full precision, on widened inputs and on factors that maps have rounded.
/// 3. The op's decomposition.
///
/// The first two are new calls, and so may end in a decomposition themselves.
pub(super) fn emulate(call: &Call, inputs: &[&Tensor], NoKernel(reason): NoKernel) -> Result<Outputs> {
    // Its weights are narrow by definition, so it has no form for wider numbers.
    if let Op::NarrowMatmul(_) = call.op {
        return decompose(call, inputs, reason);
    }
    let factors = call.op.factor_positions();
    // A recurrent layer rounds values that it makes itself, so rounding its inputs would not give its result.
    let formats = call.op.formats().filter(|formats| !factors.is_empty() || !formats.is_mixed());

    if let Some(formats) = formats.filter(|formats| has_kernel_for_narrow(call, &factors, formats.operands)) {
        let narrow = |(index, &x): (usize, &&Tensor)| {
            if factors.contains(&index) { precision::narrowed(x, formats.operands) } else { x.clone() }
        };
        return apply_instead(call, call.op.clone(), inputs.iter().enumerate().map(narrow).collect());
    }

    let mut op = call.op.clone();
    if let (Some(own), Some(formats)) = (op.formats_mut(), formats) {
        *own = op::Precision::of(formats.accumulator);
    }
    // Integers are widened only for a product. In other ops they are indices or lengths.
    let is_product = call.op.precision().is_some();
    let widen = |(index, &x): (usize, &&Tensor)| match formats {
        Some(formats) if factors.contains(&index) => precision::rounded(x, formats),
        _ if x.dtype().is_float() || is_product => x.cast(Kind::of(x.dtype()).dtype()),
        _ => x.clone(),
    };
    let widened: Outputs = inputs.iter().enumerate().map(widen).collect();
    let nothing_changed = op == call.op && widened.iter().zip(inputs).all(|(new, old)| new.dtype() == old.dtype());
    if nothing_changed { decompose(call, inputs, reason) } else { apply_instead(call, op, widened) }
}

/// Whether a GPU would have a kernel if these `f32` factors were stored as the 16-bit `dtype`.
fn has_kernel_for_narrow(call: &Call, factors: &[usize], dtype: DType) -> bool {
    let factors_are_f32 = !factors.is_empty() && factors.iter().all(|&index| call.inputs[index].dtype == DType::F32);
    if call.device.is_cpu() || dtype.size() != 2 || !factors_are_f32 {
        return false;
    }
    let mut inputs = call.inputs.clone();
    for &index in factors {
        inputs[index] = Spec::new(dtype, inputs[index].packed());
    }
    call.op.check(&inputs, &call.outputs).is_ok()
        && call.device.backend().supports(&call.op, &inputs, &call.outputs).is_ok()
}

fn apply_instead(call: &Call, op: Op, inputs: Outputs) -> Result<Outputs> {
    conform(call, try_apply(call.op.name(), op, &inputs.iter().collect::<Inputs>())?)
}

/// Computes the op from lighter ones. An open trace notes `reason`, which a compiled function's explanation shows.
pub(super) fn decompose(call: &Call, inputs: &[&Tensor], reason: &'static str) -> Result<Outputs> {
    trace::with(|trace| trace.decomposed.push((call.op.name(), reason)));
    // The products in a decomposition round as its op does, whatever the mode is by now.
    let mode = call.op.formats().map_or(Precision::F32, Precision::giving);
    conform(call, with_precision(mode, || rules(&call.op).decompose(inputs))?)
}

/// Gives results the dtypes and layouts that the op's kernel would have.
fn conform(call: &Call, outputs: Outputs) -> Result<Outputs> {
    outputs.iter().zip(&call.outputs).map(|(output, spec)| output.try_conform(spec)).collect()
}
