//! One op at a time. An op that can fail is waited for, so that its error comes from the call that caused it; any other
//! returns as soon as it is queued.

use std::sync::Arc;

use parking_lot::Mutex;
use sintered_ir::backend::{InputLocation, Kernel, Memory};
use sintered_ir::op::Op;
use sintered_ir::{Invalid, Spec, ensure};
use smallvec::SmallVec;

use crate::alarm::{CallId, FLAG_BYTES, Steps};
use crate::driver::{Address, Result};
use crate::gpu::Gpu;
use crate::memory::Buffer;
use crate::recipe::{Array, Base, Command, Hole, Ptr, Recipe};
use crate::recipe::{is_deterministic, no_kernel};
use crate::script::{Binding, Bindings, Group, Script};

/// What a recipe may depend on, of where an input is.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    Aligned,
    Unaligned,
    /// In the output with this index.
    Overwritten(usize),
}

/// The arrival of each input, and whether the deterministic mode is on.
type Case = (SmallVec<[Arrival; 12]>, bool);

pub struct Single {
    gpu: &'static Gpu,
    op: Op,
    inputs: Vec<Spec>,
    outputs: Vec<Spec>,
    forms: Mutex<Vec<(Case, Arc<Form>)>>,
}

/// The op, made ready for one [`Case`].
struct Form {
    script: Script,
    scratch_bytes: usize,
    uses_tickets: bool,
    /// The inputs that are used only as single numbers, which can come straight from the host.
    by_value: Vec<bool>,
    /// `None` if it cannot fail.
    steps: Option<Steps>,
}

/// Adds an op to a recipe whose buffers are its inputs and then its outputs.
pub fn describe(
    recipe: &mut Recipe,
    op: &Op,
    inputs: &[Spec],
    outputs: &[Spec],
    arrival: impl Fn(usize) -> Arrival,
) -> Option<()> {
    let array = |buffer: usize, spec: &Spec, aligned| Array {
        ptr: Ptr { aligned, ..Ptr::start(Base::Buffer(buffer)) },
        spec: spec.clone(),
    };
    let input = |(index, spec)| match arrival(index) {
        Arrival::Overwritten(output) => array(inputs.len() + output, spec, true),
        other => array(index, spec, other == Arrival::Aligned),
    };
    let written: Vec<Array> =
        outputs.iter().zip(inputs.len()..).map(|(spec, index)| array(index, spec, true)).collect();
    recipe.op(op, &inputs.iter().enumerate().map(input).collect::<Vec<_>>(), &written)?;
    if outputs.iter().all(|output| output.numel() == 0) {
        recipe.commands.clear();
        recipe.can_fail = false;
    }
    Some(())
}

impl Single {
    pub fn new(gpu: &'static Gpu, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<Self> {
        op.check(inputs, outputs)?;
        Ok(Self { gpu, op: op.clone(), inputs: inputs.into(), outputs: outputs.into(), forms: Mutex::default() })
    }

    fn form(&self, case: Case) -> Result<Arc<Form>> {
        let mut forms = self.forms.lock();
        if let Some((_, form)) = forms.iter().find(|(known, _)| *known == case) {
            return Ok(form.clone());
        }
        let mut recipe = Recipe::new(self.gpu.context.hardware, case.1, true);
        describe(&mut recipe, &self.op, &self.inputs, &self.outputs, |input| case.0[input])
            .ok_or_else(|| no_kernel(&self.op))?;
        let mut by_value: Vec<bool> = self.inputs.iter().map(|input| input.is_uniform()).collect();
        let mut addressed = |ptr: Ptr| {
            if let Base::Buffer(buffer) = ptr.base {
                by_value.get_mut(buffer).into_iter().for_each(|by_value| *by_value = false);
            }
        };
        for command in &recipe.commands {
            match command {
                Command::Gemm(gemm) => gemm.operands.iter().for_each(|operand| addressed(operand.start)),
                Command::Launch(launch) => (launch.args.holes.iter())
                    .filter_map(|&(_, hole)| if let Hole::Address(ptr) = hole { Some(ptr) } else { None })
                    .for_each(&mut addressed),
            }
        }
        let form = Arc::new(Form {
            script: Script::new(self.gpu, recipe.commands.into_iter().map(Group::One).collect())?,
            scratch_bytes: recipe.scratch_bytes,
            uses_tickets: recipe.tickets > 0,
            by_value,
            steps: recipe.can_fail.then(|| [(self.op.name().to_owned(), recipe.rule)].into()),
        });
        forms.push((case, form.clone()));
        Ok(form)
    }
}

/// `bytes` bytes from `offset` into host memory.
pub fn host_window(host: &[u8], offset: usize, bytes: usize) -> Result<&[u8], Invalid> {
    let window = host.get(if bytes == 0 { 0 } else { offset }..).and_then(|rest| rest.get(..bytes));
    window.ok_or_else(|| Invalid(format!("{bytes} bytes do not fit in the buffer")))
}

impl Kernel for Single {
    fn launch(&self, inputs: &[InputLocation<'_>], outputs: &mut [&mut dyn Memory]) -> Result {
        let (gpu, counts) = (self.gpu, (inputs.len(), outputs.len()));
        ensure!(counts == (self.inputs.len(), self.outputs.len()), "{} got {counts:?} arguments", self.op.name());
        let mut buffers = SmallVec::<[Binding; 16]>::from_elem(Binding::default(), inputs.len());
        let mut arrivals = SmallVec::from_elem(Arrival::Aligned, inputs.len());
        let mut on_host = SmallVec::<[(usize, &[u8]); 8]>::new();
        let mut origin = CallId::NONE;
        for (index, (source, spec)) in inputs.iter().zip(&self.inputs).enumerate() {
            match *source {
                InputLocation::Output(output) => {
                    let allowed = self.outputs.get(output) == Some(spec) && self.op.may_overwrite(index, output);
                    ensure!(allowed, "output {output} of {} cannot overwrite its input {index}", self.op.name());
                    arrivals[index] = Arrival::Overwritten(output);
                    origin = origin.max(Buffer::of(outputs[output], gpu)?.origin);
                }
                InputLocation::Memory(memory, offset) => match memory.host() {
                    Some(host) => on_host.push((index, host_window(host, offset, spec.bytes())?)),
                    None => {
                        let buffer = Buffer::of(memory, gpu)?;
                        buffers[index].address = buffer.window(offset, spec.bytes())?;
                        if !buffers[index].address.is_multiple_of(16) {
                            arrivals[index] = Arrival::Unaligned;
                        }
                        origin = origin.max(buffer.origin);
                    }
                },
            }
        }
        for (memory, spec) in outputs.iter_mut().zip(&self.outputs) {
            let buffer = Buffer::of_mut(*memory, gpu)?;
            buffers.push(Binding { address: buffer.window(0, spec.bytes())?, value: 0 });
            buffer.origin = origin;
        }
        let form = self.form((arrivals, is_deterministic()))?;

        // The workspace holds the scratch memory, and then one block from the host: the flag and the inputs.
        let mut block = SmallVec::<[u8; 128]>::from_elem(0, if form.steps.is_some() { FLAG_BYTES } else { 0 });
        let mut places = SmallVec::<[(usize, usize); 4]>::new();
        for (index, bytes) in on_host {
            if form.by_value[index] {
                bytemuck::bytes_of_mut(&mut buffers[index].value)[..bytes.len()].copy_from_slice(bytes);
            } else {
                places.push((index, block.len()));
                block.extend_from_slice(bytes);
                block.resize(block.len().next_multiple_of(16), 0);
            }
        }
        let mut queue = gpu.enter()?;
        let scratch = queue.workspace(gpu, form.scratch_bytes + block.len())?;
        let start = scratch + form.scratch_bytes as Address;
        places.into_iter().for_each(|(index, place)| buffers[index].address = start + place as Address);
        let tickets = if form.uses_tickets { queue.tickets(gpu)? } else { 0 };
        let call = form.steps.as_ref().map(|steps| queue.ledger.begin(gpu, steps)).transpose()?;
        call.inspect(|(_, flag)| block[..FLAG_BYTES].copy_from_slice(flag));
        let bindings = Bindings { buffers: &buffers, scratch, tickets, flag: call.map_or(0, |_| start), tables: 0 };
        // SAFETY: every buffer has been checked against its spec, and the workspace has room for the rest.
        unsafe {
            gpu.upload(&block, start, gpu.stream)?;
            form.script.issue(0..form.script.len(), &mut queue, gpu.stream, &bindings)?;
        }
        drop(queue);
        let Some((call, _)) = call else { return Ok(()) };
        let mut queue = gpu.wait_after(|| Ok(()))?;
        // An earlier failure comes first, since it may be what left this op with nonsense.
        let own = queue.ledger.verdict(call).map_err(|(_, fault)| fault);
        queue.ledger.report(origin).and(own)
    }
}
