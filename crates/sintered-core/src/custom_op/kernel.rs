//! Adapts a user's [`CustomOp`] to the IR's `CustomKernel`, and lets a compiled plan run it with each call's own
//! fields.

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use sintered_ir::op::{Custom, CustomKernel};
use sintered_ir::{Fault, Invalid, Spec};
use smallvec::SmallVec;

use super::{CpuInput, CpuOutput, CustomOp, TensorType};
use crate::autograd::with_derivative;
use crate::context::ThreadContext;
use crate::dispatch::try_apply;
use crate::{Result, Tensor, no_grad, trace};

#[derive(Clone)]
pub(super) struct UserOp {
    pub op: Arc<dyn CustomOp>,
    pub type_id: TypeId,
    pub has_fields: bool,
}

/// One use of a user's op in a trace. Two have the same hash if a plan that was built for one can run the other.
#[derive(Clone)]
pub(crate) struct CustomOpCall {
    user: UserOp,
    /// The source, launch sizes and arguments of its GPU kernel. These are fixed when a plan is built.
    gpu_kernel: Option<String>,
}

impl CustomOpCall {
    /// Whether the op's type has fields, so that two values of it may compute different things.
    pub fn has_fields(&self) -> bool {
        self.user.has_fields
    }
}

impl Hash for CustomOpCall {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.user.type_id, &self.gpu_kernel).hash(state);
    }
}

/// What a user's kernel has to know of the plan that calls it.
pub(crate) struct RunningPlan {
    /// The ids of the cells that the call has locked, sorted.
    pub locked: Arc<[u64]>,
    /// Each op that the plan was built with, and the one that this call's trace has made in its place.
    pub replaced: Vec<[CustomOpCall; 2]>,
}

/// Panics if this thread is about to wait for state that its own compiled call has locked.
pub(crate) fn refuse_deadlock(state: u64) {
    let is_ours =
        ThreadContext::with(|context| context.running_plan.with(|plan| plan.locked.binary_search(&state).is_ok()));
    assert!(
        is_ours != Some(true),
        "CustomOp: the kernel uses a parameter or buffer that its compiled function has locked; pass the value as an input"
    );
}

pub(super) fn apply(user: UserOp, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let (name, op) = (user.op.name(), user.op.clone());
    let dense: Vec<Tensor> = inputs.iter().map(|input| input.detach().contiguous()).collect();
    if trace::is_open() {
        let application = CustomOpCall { user: user.clone(), gpu_kernel: gpu_kernel(&*op, &dense) };
        trace::with(|trace| trace.custom_ops.push(application));
    }
    let outputs = no_grad(|| try_apply(name, Custom(Arc::new(user)), &dense.iter().collect::<Vec<_>>()))?;
    with_derivative(name, inputs, outputs, move |context| op.backward(context))
}

#[cfg(feature = "cuda")]
fn gpu_kernel(op: &dyn CustomOp, inputs: &[Tensor]) -> Option<String> {
    let on_gpu = inputs.iter().any(|input| !input.device().is_cpu());
    on_gpu.then(|| format!("{:?}", op.cuda_kernel(&types(inputs.iter().map(Tensor::spec)))))
}

#[cfg(not(feature = "cuda"))]
fn gpu_kernel(_: &dyn CustomOp, _: &[Tensor]) -> Option<String> {
    None
}

fn types<'a>(specs: impl IntoIterator<Item = &'a Spec>) -> Vec<TensorType> {
    specs.into_iter().map(|spec| TensorType::new(spec.dtype, spec.shape())).collect()
}

impl UserOp {
    /// The op that the running plan's current call has in place of this one, with that call's fields.
    fn current(&self) -> Arc<dyn CustomOp> {
        let replacement = |plan: &mut RunningPlan| {
            let [_, new] = plan.replaced.iter().find(|[old, _]| Arc::ptr_eq(&old.user.op, &self.op))?;
            Some(new.user.op.clone())
        };
        ThreadContext::with(|context| context.running_plan.with(replacement))
            .flatten()
            .unwrap_or_else(|| self.op.clone())
    }
}

impl CustomKernel for UserOp {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let outputs = self.op.output_types(&types(inputs)).map_err(|error| Invalid(error.to_string()))?;
        outputs.iter().map(|output| Spec::contiguous(output.dtype, &output.shape)).collect()
    }

    fn run_on_host(&self, inputs: &[(&Spec, &[u8])], outputs: &mut [(&Spec, &mut [u8])]) -> Result<(), Fault> {
        let inputs: SmallVec<[_; 8]> = inputs.iter().map(|&(spec, bytes)| CpuInput(spec, bytes)).collect();
        let mut outputs: SmallVec<[_; 8]> = outputs.iter_mut().map(|(spec, bytes)| CpuOutput(spec, bytes)).collect();
        self.current().run_cpu(&inputs, &mut outputs).map_err(|error| Fault::Other(error.into_cause()))
    }

    #[cfg(feature = "cuda")]
    fn device_kernel(&self, inputs: &[Spec]) -> Option<Box<dyn std::any::Any>> {
        Some(Box::new(self.op.cuda_kernel(&types(inputs))?))
    }
}
