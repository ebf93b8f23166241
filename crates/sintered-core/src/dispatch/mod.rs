//! The one path that every op takes: check it, run it or record it in the open trace, and attach its derivative.
//!
//! Checking shapes and choosing a kernel depend only on the op and the specs of its inputs, so each thread remembers
//! the outcome as a [`Call`]. Where the device has no kernel, [`fallback`] finds another way to compute the op.

mod call;
mod fallback;

use std::sync::Arc;

use sintered_ir::op::{Op, OperandList, Operands, View};
use sintered_ir::{Invalid, Spec};
use smallvec::{SmallVec, smallvec};

pub(crate) use self::call::Call;
use crate::autograd::{self, rules};
use crate::error::{InOp, OrPanic};
use crate::{Result, Tensor, is_grad_enabled, no_grad, trace};

/// The results of an op.
pub type Outputs = SmallVec<[Tensor; 3]>;

type Inputs<'a> = OperandList<&'a Tensor>;

/// Applies an op with one output, or panics at the caller's line. `name` is what the user called.
#[track_caller]
pub(crate) fn apply(name: &str, op: impl Into<Op>, inputs: &[&Tensor]) -> Tensor {
    try_apply(name, op, inputs).or_panic().swap_remove(0)
}

/// As [`apply`], for a heavy op's struct of inputs.
#[track_caller]
pub(crate) fn apply_named<'a>(name: &str, op: impl Into<Op>, inputs: impl Operands<&'a Tensor>) -> Tensor {
    try_apply_named(name, op, inputs).or_panic().swap_remove(0)
}

/// Applies an op.
pub fn try_apply(name: &str, op: impl Into<Op>, inputs: &[&Tensor]) -> Result<Outputs> {
    apply_op(name, op.into(), inputs)
}

/// As [`try_apply`], for a heavy op's struct of inputs.
pub(crate) fn try_apply_named<'a>(name: &str, op: impl Into<Op>, inputs: impl Operands<&'a Tensor>) -> Result<Outputs> {
    let mut list = Inputs::new();
    inputs.append_to(&mut list);
    apply_op(name, op.into(), &list)
}

/// The part of [`try_apply`] that is compiled only once.
fn apply_op(name: &str, op: Op, inputs: &[&Tensor]) -> Result<Outputs> {
    if let (Op::View(view), [x]) = (&op, inputs) {
        return apply_view(view, x).in_op(name).map(|view| smallvec![view]);
    }
    let call = if trace::is_verbatim() { Call::verbatim(op, inputs) } else { Call::find(op, inputs) };
    dispatch(name, &call.in_op(name)?, inputs)
}

/// As [`try_apply`], but an output may take the memory of an input that nobody else holds. Such an input then holds
/// that output too. A call that fails leaves the inputs as they were.
pub(crate) fn try_apply_reusing(name: &str, op: impl Into<Op>, inputs: &mut [Tensor]) -> Result<Outputs> {
    let shared: Inputs = inputs.iter().collect();
    let call = Call::find(op.into(), &shared).in_op(name)?;
    let inputs_are_kept = trace::is_open() || autograd::is_taping() || is_tracked(&shared) || autograd::is_watching();
    let may_fail_halfway = matches!(&call.op, Op::Map(map) if map.expr.can_fail());
    if inputs_are_kept || may_fail_halfway || call.support.is_err() {
        return dispatch(name, &call, &shared);
    }
    drop(shared);
    call.run_reusing(inputs).in_op(name)
}

fn is_tracked(inputs: &[&Tensor]) -> bool {
    inputs.iter().any(|input| input.requires_grad()) && is_grad_enabled()
}

fn check_tracked(inputs: &[&Tensor]) -> Result<(), Invalid> {
    trace::with(|trace| inputs.iter().try_for_each(|input| trace.check_tracked(input))).unwrap_or(Ok(()))
}

/// Computes a checked call, and attaches its derivative if an input is tracked.
fn dispatch(name: &str, call: &Arc<Call>, inputs: &[&Tensor]) -> Result<Outputs> {
    if autograd::is_watching() {
        return autograd::watch_forward(name, inputs, &|| dispatch(name, call, inputs));
    }
    let compute = || match call.support {
        Ok(()) => call.run_or_record(inputs).in_op(name),
        Err(no_kernel) => no_grad(|| fallback::emulate(call, inputs, no_kernel)).in_op(name),
    };
    let needs_derivative = is_tracked(inputs) && call.outputs.iter().any(|output| output.dtype.is_float());
    if !needs_derivative {
        return compute();
    }
    check_tracked(inputs).in_op(name)?;

    // A number from the host that needs a gradient is moved by an op of its own, so that the gradient is moved back.
    let must_move = |x: &Tensor| x.requires_grad() && x.device() != call.device;
    if inputs.iter().any(|x| must_move(x)) {
        let moved = inputs.iter().map(|&x| if must_move(x) { x.try_to(call.device) } else { Ok(x.clone()) });
        let moved = moved.collect::<Result<Outputs>>()?;
        return dispatch(name, call, &moved.iter().collect::<Inputs>());
    }

    let wanted: SmallVec<[bool; 8]> = inputs.iter().map(|input| input.requires_grad()).collect();
    match rules(&call.op).saves(&wanted) {
        Some(saves) => compute().map(|outputs| autograd::attach(call, saves, inputs, outputs)),
        None => fallback::decompose(call, inputs, fallback::NO_DERIVATIVE_RULE).in_op(name),
    }
}

/// A view needs no kernel, and is too cheap to be worth remembering.
fn apply_view(view: &View, x: &Tensor) -> Result<Tensor, Invalid> {
    let (layout, offset) = view.of(x.spec())?;
    let y = match x.symbol() {
        None => x.with_layout(layout, offset)?,
        Some(symbol) => {
            let spec = Spec::new(x.dtype(), layout);
            let recorded = trace::with(|trace| trace.push(&view.clone().into(), &[x], &[spec], x.device()));
            recorded.unwrap_or_else(|| Err(trace::no_elements(symbol)))?.swap_remove(0)
        }
    };
    autograd::tape(|| view.clone().into(), &[x], std::slice::from_ref(&y));
    if !is_tracked(&[x]) {
        return Ok(y);
    }
    check_tracked(&[x])?;
    let call = Call::new(view.clone().into(), vec![x.spec().clone()], vec![y.spec().clone()], x.device(), Ok(()));
    Ok(autograd::attach(&call, autograd::Saves::NOTHING, &[x], smallvec![y]).swap_remove(0))
}
