//! [`detect_anomaly`], which finds the op that first produces a NaN.

use std::backtrace::Backtrace;
use std::cell::RefCell;

use foldhash::HashMap;

use super::Gradients;
use crate::context::{OnExit, ThreadContext, set_during};
use crate::dispatch::Outputs;
use crate::error::{InOp, require};
use crate::{Error, Result, Tensor};

thread_local! {
    /// For each node that was made inside `detect_anomaly`, by its id: the op's name, and where it was called.
    static CALL_SITES: RefCell<HashMap<u64, (String, Backtrace)>> = RefCell::default();
}

/// Runs `f`, and stops at the first op on this thread whose result or gradient holds a NaN. It is slow.
///
/// In a forward pass the op itself fails, so the panic names it and points at the caller's line. In a backward pass
/// the message names the op and shows the call stack of its forward call, with lines if the build has debug
/// information. Compiled functions run eagerly meanwhile, so they are looked into too.
///
/// ```should_panic
/// # use sintered::{detect_anomaly, prelude::*};
/// let w = Param::new(Tensor::zeros([1]));
/// // "backward: the derivative of `sqrt` made a NaN; the op was called from ..."
/// detect_anomaly(|| (w.tensor().sqrt() * 0.0).backward());
/// ```
pub fn detect_anomaly<R>(f: impl FnOnce() -> R) -> R {
    let outer = ThreadContext::with(|context| context.anomaly_watch.get());
    let _forget = OnExit(|| {
        if !outer {
            CALL_SITES.take();
        }
    });
    watching(true, f)
}

#[inline]
pub(crate) fn is_watching() -> bool {
    ThreadContext::with(|context| context.anomaly_watch.get() && !context.trace.is_set())
}

fn watching<R>(on: bool, f: impl FnOnce() -> R) -> R {
    ThreadContext::with(|context| set_during(&context.anomaly_watch, on, f))
}

fn any_nan<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<bool> {
    let has_nan = |x: &Tensor| watching(false, || x.detach().is_nan().any().try_item());
    let mut floats = tensors.into_iter().filter(|x| x.dtype().is_float());
    floats.try_fold(false, |found, x| Ok(found || has_nan(x)? == 1.0))
}

/// Runs an op, fails if it gives a NaN, and notes where it was called. The ops inside it count as part of it.
#[cold]
pub(crate) fn watch_forward(name: &str, inputs: &[&Tensor], run: &dyn Fn() -> Result<Outputs>) -> Result<Outputs> {
    let outputs = watching(false, run)?;
    if any_nan(&outputs).in_op(name)? {
        let inherited = any_nan(inputs.iter().copied()).in_op(name)?;
        let verdict = if inherited { "was given a NaN among" } else { "made a NaN from" };
        return Err(Error::invalid(name, format_args!("{verdict} {inputs:?}")));
    }
    if let Some(edge) = outputs.iter().find_map(Tensor::grad_edge) {
        CALL_SITES.with_borrow_mut(|call_sites| {
            call_sites.insert(edge.node.id, (name.to_owned(), Backtrace::force_capture()))
        });
    }
    Ok(outputs)
}

/// Runs the derivative of the node with this id, and fails if it gives a NaN.
#[cold]
pub(super) fn watch_backward(node_id: u64, run: impl FnOnce() -> Result<Gradients>) -> Result<Gradients> {
    let gradients = watching(false, run)?;
    let describe = |call_sites: &HashMap<u64, (String, Backtrace)>| match call_sites.get(&node_id) {
        Some((name, stack)) => format!("the derivative of `{name}` made a NaN; the op was called from\n{stack}"),
        None => "a NaN came from a derivative of your own, or of an op that ran outside `detect_anomaly`".to_owned(),
    };
    require!(!any_nan(gradients.iter().flatten())?, "backward", "{}", CALL_SITES.with_borrow(describe));
    Ok(gradients)
}
