//! The one path that every op takes: check it, run it or record it in the open trace, and attach its derivative.
//!
//! Checking shapes and choosing a kernel depend only on the op and the specs of its inputs, so each thread remembers
//! the outcome as a [`Call`].

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use sintered_ir::backend::{Kernel, Memory, Source};
use sintered_ir::op::{self, Op, View};
use sintered_ir::{DType, Fault, Invalid, Kind, Spec};
use smallvec::{SmallVec, smallvec};

use crate::autograd::{self, rules};
use crate::error::{InOp, OrPanic};
use crate::{Device, Precision, Result, Tensor, is_grad_enabled, no_grad, precision, profile, trace, with_precision};

/// The results of an op.
pub type Outputs = SmallVec<[Tensor; 3]>;

/// A thread forgets its calls when it has this many. One training step makes a few hundred distinct ones.
const REMEMBERED: usize = 4096;

/// An op on inputs of known specs that passed its shape rule.
pub(crate) struct Call {
    pub op: Op,
    pub inputs: Vec<Spec>,
    pub outputs: Vec<Spec>,
    pub device: Device,
    /// Whether the device has a kernel for it.
    native: bool,
    kernel: OnceLock<Box<dyn Kernel>>,
}

thread_local! {
    static CALLS: RefCell<HashMap<u64, Arc<Call>>> = RefCell::default();
}

/// Applies an op with one output, or panics at the caller's line. `name` is what the user called.
#[track_caller]
pub(crate) fn apply(name: &str, op: impl Into<Op>, inputs: &[&Tensor]) -> Tensor {
    try_apply(name, op, inputs).or_panic().swap_remove(0)
}

/// Applies an op.
pub fn try_apply(name: &str, op: impl Into<Op>, inputs: &[&Tensor]) -> Result<Outputs> {
    apply_op(name, op.into(), inputs)
}

/// The part of [`try_apply`] that is compiled only once.
fn apply_op(name: &str, op: Op, inputs: &[&Tensor]) -> Result<Outputs> {
    if let (Op::View(view), [x]) = (&op, inputs) {
        return look(view, x).in_op(name).map(|view| smallvec![view]);
    }
    let call = if trace::is_verbatim() { Call::verbatim(op, inputs) } else { Call::find(op, inputs) };
    dispatch(name, &call.in_op(name)?, inputs)
}

/// As [`try_apply`], but an output may take the memory of an input that nobody else holds. Such an input then holds
/// that output too. A call that fails leaves the inputs as they were.
pub(crate) fn try_apply_reusing(name: &str, op: impl Into<Op>, inputs: &mut [Tensor]) -> Result<Outputs> {
    let shared: SmallVec<[&Tensor; 12]> = inputs.iter().collect();
    let call = Call::find(op.into(), &shared).in_op(name)?;
    let recorded = trace::is_open() || autograd::is_taping() || is_tracked(&shared);
    if recorded || autograd::is_watching() || !call.native || matches!(&call.op, Op::Map(map) if map.expr.can_fail()) {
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

fn dispatch(name: &str, call: &Arc<Call>, inputs: &[&Tensor]) -> Result<Outputs> {
    if autograd::is_watching() {
        return autograd::watch_forward(name, inputs, &|| dispatch(name, call, inputs));
    }
    let compute =
        || if call.native { call.perform(inputs).in_op(name) } else { no_grad(|| emulate(call, inputs)).in_op(name) };
    if !is_tracked(inputs) || !call.outputs.iter().any(|output| output.dtype.is_float()) {
        return compute();
    }
    check_tracked(inputs).in_op(name)?;
    // A number from the host that needs a gradient is moved in the open, so that the gradient is moved back.
    let is_guest = |x: &Tensor| x.requires_grad() && x.device() != call.device;
    if inputs.iter().any(|x| is_guest(x)) {
        let moved = inputs.iter().map(|&x| if is_guest(x) { x.try_to(call.device) } else { Ok(x.clone()) });
        return dispatch(name, call, &moved.collect::<Result<Outputs>>()?.iter().collect::<Vec<_>>());
    }
    let wanted: SmallVec<[bool; 8]> = inputs.iter().map(|input| input.requires_grad()).collect();
    match rules(&call.op).saves(&wanted) {
        Some(saves) => compute().map(|outputs| autograd::attach(call, saves, inputs, outputs)),
        None => decompose(call, inputs).in_op(name),
    }
}

/// A view needs no kernel, and is too cheap to be worth remembering.
fn look(view: &View, x: &Tensor) -> Result<Tensor, Invalid> {
    let (layout, offset) = view.of(x.spec())?;
    let y = match x.symbol() {
        None => x.with_layout(layout, offset)?,
        Some(symbol) => {
            let recorded = trace::with(|trace| {
                trace.push(&view.clone().into(), &[x], &[Spec::new(x.dtype(), layout)], x.device())
            });
            recorded.unwrap_or_else(|| Err(trace::no_elements(symbol)))?.swap_remove(0)
        }
    };
    autograd::tape(|| view.clone().into(), &[x], std::slice::from_ref(&y));
    if !is_tracked(&[x]) {
        return Ok(y);
    }
    check_tracked(&[x])?;
    let (inputs, outputs) = (vec![x.spec().clone()], vec![y.spec().clone()]);
    let call =
        Call { op: view.clone().into(), inputs, outputs, device: x.device(), native: true, kernel: OnceLock::new() };
    Ok(autograd::attach(&Arc::new(call), autograd::Saves::NOTHING, &[x], smallvec![y]).swap_remove(0))
}

/// Computes an op that the device has no kernel for: on factors stored as narrow as they are rounded if it has one for
/// those, else on wider numbers, else from lighter ops.
fn emulate(call: &Call, inputs: &[&Tensor]) -> Result<Outputs> {
    // This one has no form for wider numbers.
    if let Op::NarrowMatmul(_) = call.op {
        return decompose(call, inputs);
    }
    let mut op = call.op.clone();
    let (mut formats, mut factors) = (None, &[][..]);
    // An op that rounds values of its own cannot be helped by rounding its inputs.
    if let Some((own, listed)) = op.factors_mut().filter(|(own, listed)| !listed.is_empty() || !own.is_mixed()) {
        (formats, factors) = (Some(std::mem::replace(own, op::Precision::of(own.accumulator))), listed);
    }
    let narrow = formats.map(|formats| formats.operands).filter(|&dtype| takes_narrow(call, factors, dtype));
    let convert = |(index, &x): (usize, &&Tensor)| match (formats.filter(|_| factors.contains(&index)), narrow) {
        (Some(_), Some(dtype)) => precision::narrowed(x, dtype),
        (Some(formats), None) => precision::rounded(x, formats),
        (None, None) if x.dtype().is_float() || call.op.precision().is_some() => x.cast(Kind::of(x.dtype()).dtype()),
        (None, _) => x.clone(),
    };
    let converted: Outputs = inputs.iter().enumerate().map(convert).collect();
    let op = if narrow.is_some() { call.op.clone() } else { op };
    if op == call.op && converted.iter().zip(inputs).all(|(new, x)| new.dtype() == x.dtype()) {
        return decompose(call, inputs);
    }
    conform(call, try_apply(call.op.name(), op, &converted.iter().collect::<Vec<_>>())?)
}

/// Whether the device would have a kernel if these `f32` inputs were stored as the narrower `dtype`.
fn takes_narrow(call: &Call, factors: &[usize], dtype: DType) -> bool {
    if dtype.size() != 2 || factors.is_empty() || factors.iter().any(|&index| call.inputs[index].dtype != DType::F32) {
        return false;
    }
    let mut inputs = call.inputs.clone();
    factors.iter().for_each(|&index| inputs[index] = Spec::new(dtype, inputs[index].packed()));
    !call.device.is_cpu() && call.device.backend().supports(&call.op, &inputs, &call.outputs)
}

/// The products in a decomposition round as its op does, whatever the mode is by now.
fn decompose(call: &Call, inputs: &[&Tensor]) -> Result<Outputs> {
    trace::with(|trace| trace.decomposed.insert(call.op.name()));
    let mode = call.op.clone().factors_mut().map_or(Precision::F32, |(formats, _)| Precision::giving(*formats));
    conform(call, with_precision(mode, || rules(&call.op).decompose(inputs))?)
}

/// Gives results the dtypes and layouts that the op's kernel would have.
fn conform(call: &Call, outputs: Outputs) -> Result<Outputs> {
    outputs.iter().zip(&call.outputs).map(|(output, spec)| output.try_conform(spec)).collect()
}

/// The device that an op on these inputs runs on. Single numbers on the host mix with any.
fn common_device(inputs: &[&Tensor]) -> Result<Device, Invalid> {
    let mut devices = inputs.iter().filter(|x| x.rank() > 0 || !x.device().is_cpu()).map(|x| x.device());
    let first = devices.next().unwrap_or_default();
    let mixed = |other| Err(Invalid(format!("the tensors are on {first} and {other}; move one with `to`")));
    devices.find(|&device| device != first).map_or(Ok(first), mixed)
}

impl Call {
    fn find(op: Op, inputs: &[&Tensor]) -> Result<Arc<Self>, Invalid> {
        let device = common_device(inputs)?;
        let specs = || inputs.iter().map(|input| input.spec());
        let mut hasher = FixedState::default().build_hasher();
        (&op, device).hash(&mut hasher);
        inputs.iter().for_each(|input| hasher.write_u64(input.fingerprint()));
        let key = hasher.finish();

        let same = |call: &&Arc<Self>| {
            call.op == op
                && call.device == device
                && call.inputs.len() == inputs.len()
                && call.inputs.iter().zip(specs()).all(|(a, b)| a == b)
        };
        if let Some(call) = CALLS.with_borrow(|calls| calls.get(&key).filter(same).cloned()) {
            return Ok(call);
        }
        let inputs: Vec<Spec> = specs().cloned().collect();
        let outputs = op.infer(&inputs)?;
        let native = device.backend().supports(&op, &inputs, &outputs);
        let call = Arc::new(Self { op, inputs, outputs, device, native, kernel: OnceLock::new() });
        CALLS.with_borrow_mut(|calls| {
            if calls.len() >= REMEMBERED {
                calls.clear();
            }
            // A user's op, or a collective, is a new object each time, so it would never be found again.
            calls.extend((!matches!(call.op, Op::Custom(_) | Op::Collective(_))).then(|| (key, call.clone())));
        });
        Ok(call)
    }

    /// A call that is recorded as it is, even at sizes for which the device has no kernel. Floats other than `f32` are
    /// still emulated, which they are at every size.
    fn verbatim(op: Op, inputs: &[&Tensor]) -> Result<Arc<Self>, Invalid> {
        let may_run = inputs.iter().all(|x| x.symbol().is_none());
        if may_run || inputs.iter().any(|x| x.dtype().is_float() && x.dtype() != DType::F32) {
            return Self::find(op, inputs);
        }
        let device = common_device(inputs)?;
        let inputs: Vec<Spec> = inputs.iter().map(|input| input.spec().clone()).collect();
        let outputs = op.infer(&inputs)?;
        Ok(Arc::new(Self { op, inputs, outputs, device, native: true, kernel: OnceLock::new() }))
    }

    fn launch(&self, inputs: &[Source<'_>], outputs: &mut [&mut dyn Memory]) -> Result<(), Fault> {
        let kernel = match self.kernel.get() {
            Some(kernel) => kernel,
            None => {
                let kernel = self.device.backend().prepare(&self.op, &self.inputs, &self.outputs)?;
                self.kernel.get_or_init(|| kernel)
            }
        };
        if !profile::is_on() {
            return kernel.launch(inputs, outputs);
        }
        let backend = self.device.backend();
        let began = backend.synchronize().map(|()| Instant::now())?;
        kernel.launch(inputs, outputs).and_then(|()| backend.synchronize())?;
        profile::note(&self.op, &self.inputs, &self.outputs, began, began.elapsed());
        Ok(())
    }

    /// Runs the op, or records it. Arithmetic that gives single numbers from known values runs even in a trace.
    fn perform(&self, inputs: &[&Tensor]) -> Result<Outputs, Fault> {
        let known = || inputs.iter().all(|x| x.symbol().is_none()) && self.outputs.iter().all(|y| y.numel() == 1);
        // A constructor such as `arange(1)` gives a single number at this size only.
        let constructs = || inputs.iter().all(|x| x.rank() == 0) && self.outputs.iter().any(|y| y.rank() > 0);
        let recorded = trace::with(|trace| {
            let runs = known() && !(trace.verbatim && constructs());
            (!runs).then(|| trace.push(&self.op, inputs, &self.outputs, self.device))
        });
        let outputs = match recorded.flatten() {
            Some(placeholders) => placeholders?,
            None => self.run(inputs)?,
        };
        autograd::tape(|| self.op.clone(), inputs, &outputs);
        Ok(outputs)
    }

    fn run(&self, inputs: &[&Tensor]) -> Result<Outputs, Fault> {
        let mut outputs = Outputs::new();
        for spec in &self.outputs {
            outputs.push(Tensor::allocate(spec.clone(), self.device)?);
        }
        let mut sources = SmallVec::<[Source; 12]>::new();
        for input in inputs {
            sources.push(input.source()?);
        }
        let mut targets: SmallVec<[&mut dyn Memory; 4]> = outputs.iter_mut().filter_map(Tensor::memory_mut).collect();
        self.launch(&sources, &mut targets)?;
        drop(targets);
        Ok(outputs)
    }

    fn run_reusing(&self, inputs: &mut [Tensor]) -> Result<Outputs, Fault> {
        let mut donors: SmallVec<[Option<usize>; 4]> = SmallVec::new();
        let mut fresh = Outputs::new();
        for (output, spec) in self.outputs.iter().enumerate() {
            let donor = (0..inputs.len()).find(|&input| {
                !donors.contains(&Some(input))
                    && self.inputs[input] == *spec
                    && self.op.may_overwrite(input, output)
                    && inputs[input].device() == self.device
                    && inputs[input].memory_mut().is_some()
            });
            if donor.is_none() {
                fresh.push(Tensor::allocate(spec.clone(), self.device)?);
            }
            donors.push(donor);
        }
        {
            let mut new = fresh.iter_mut().filter_map(Tensor::memory_mut);
            let mut targets: SmallVec<[Option<&mut dyn Memory>; 4]> =
                donors.iter().map(|donor| if donor.is_none() { new.next() } else { None }).collect();
            let mut sources: SmallVec<[Source; 12]> = SmallVec::new();
            for (index, input) in inputs.iter_mut().enumerate() {
                sources.push(match donors.iter().position(|&donor| donor == Some(index)) {
                    Some(output) => {
                        targets[output] = input.memory_mut();
                        Source::Output(output)
                    }
                    None => input.source()?,
                });
            }
            self.launch(&sources, &mut targets.into_iter().flatten().collect::<SmallVec<[_; 4]>>())?;
        }
        let mut fresh = fresh.into_iter();
        Ok(donors
            .iter()
            .filter_map(|donor| donor.map(|input| inputs[input].detach()).or_else(|| fresh.next()))
            .collect())
    }
}
