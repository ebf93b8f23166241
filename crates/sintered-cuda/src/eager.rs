//! Runs one op at a time, outside any plan.
//!
//! An op that can fail is waited for, so that its error comes from the call that caused it. Any other returns as soon
//! as it is queued.

use std::sync::Arc;

use parking_lot::Mutex;
use sintered_ir::backend::{InputLocation, Kernel, Memory};
use sintered_ir::op::Op;
use sintered_ir::{Spec, ensure};
use smallvec::SmallVec;

use crate::commands::{Binding, Bindings, CommandGroup, CommandList};
use crate::driver::{Address, Result};
use crate::error_flag::{CallId, StepLabel, StepLabels};
use crate::gpu::Gpu;
use crate::host_block::HostBlock;
use crate::memory::checked_slice;
use crate::recipe::{Array, Base, Ptr, Recipe, VECTOR_BYTES, is_deterministic};
use crate::select;

/// An op on fixed specs. Its commands refer to buffers by number: its inputs, and then its outputs.
pub struct EagerKernel {
    gpu: &'static Gpu,
    op: Op,
    inputs: Vec<Spec>,
    outputs: Vec<Spec>,
    /// Each is compiled when a launch first needs it.
    variants: Mutex<Vec<Arc<Variant>>>,
}

/// What the commands of an op depend on beyond its specs, and so is known only at launch.
#[derive(PartialEq)]
struct VariantKey {
    inputs: SmallVec<[InputPlacement; 12]>,
    deterministic: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum InputPlacement {
    /// It can be read with vector loads.
    Aligned,
    Unaligned,
    /// It is in the memory of the output with this index.
    Overwritten(usize),
}

/// The op, compiled for one [`VariantKey`].
struct Variant {
    key: VariantKey,
    commands: CommandList,
    scratch_bytes: usize,
    uses_counters: bool,
    /// For each input, whether it is used only as a single number. If such an input is on the host, it goes to the
    /// kernels as an argument and is not uploaded.
    by_value: Vec<bool>,
    /// The label of its one step, or `None` if it cannot fail.
    fallible_steps: Option<StepLabels>,
}

/// The checked arguments of one launch.
struct Arguments<'a> {
    /// Those of the inputs in `on_host` are still to be filled in.
    buffers: SmallVec<[Binding; 16]>,
    /// The index and the bytes of each input that is in host memory.
    on_host: SmallVec<[(usize, &'a [u8]); 8]>,
    /// The latest call that could fail among those that the inputs were computed from.
    depends_on: CallId,
}

impl EagerKernel {
    pub fn new(gpu: &'static Gpu, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<Self> {
        op.check(inputs, outputs)?;
        if let Err(reason) = select::select(gpu.context.hardware, op, inputs, outputs) {
            return Err(select::no_kernel(op, reason).into());
        }
        Ok(Self { gpu, op: op.clone(), inputs: inputs.into(), outputs: outputs.into(), variants: Mutex::default() })
    }

    fn check_arguments<'a>(
        &self,
        inputs: &[InputLocation<'a>],
        outputs: &mut [&mut dyn Memory],
    ) -> Result<(Arguments<'a>, VariantKey)> {
        let (allocator, counts) = (self.gpu.allocator, (inputs.len(), outputs.len()));
        ensure!(counts == (self.inputs.len(), self.outputs.len()), "{} got {counts:?} arguments", self.op.name());
        let mut buffers = SmallVec::from_elem(Binding::default(), inputs.len());
        let mut placements = SmallVec::from_elem(InputPlacement::Aligned, inputs.len());
        let mut on_host = SmallVec::new();
        let mut depends_on = CallId::NONE;
        for (index, (location, spec)) in inputs.iter().zip(&self.inputs).enumerate() {
            match *location {
                InputLocation::Output(output) => {
                    let allowed = self.outputs.get(output) == Some(spec) && self.op.may_overwrite(index, output);
                    ensure!(allowed, "output {output} of {} cannot overwrite its input {index}", self.op.name());
                    placements[index] = InputPlacement::Overwritten(output);
                    depends_on = depends_on.max(allocator.downcast(outputs[output])?.depends_on);
                }
                InputLocation::Memory(memory, offset) => {
                    if let Some(host) = memory.host() {
                        on_host.push((index, checked_slice(host, offset, spec.bytes())?));
                        continue;
                    }
                    let buffer = allocator.downcast(memory)?;
                    let address = buffer.checked_address(offset, spec.bytes())?;
                    buffers[index] = Binding::at(address);
                    if !address.is_multiple_of(VECTOR_BYTES as Address) {
                        placements[index] = InputPlacement::Unaligned;
                    }
                    depends_on = depends_on.max(buffer.depends_on);
                }
            }
        }
        for (memory, spec) in outputs.iter_mut().zip(&self.outputs) {
            let buffer = allocator.downcast_mut(*memory)?;
            buffers.push(Binding::at(buffer.checked_address(0, spec.bytes())?));
            buffer.depends_on = depends_on;
        }
        let key = VariantKey { inputs: placements, deterministic: is_deterministic() };
        Ok((Arguments { buffers, on_host, depends_on }, key))
    }

    fn variant(&self, key: VariantKey) -> Result<Arc<Variant>> {
        let mut variants = self.variants.lock();
        if let Some(variant) = variants.iter().find(|variant| variant.key == key) {
            return Ok(variant.clone());
        }
        let variant = Arc::new(self.compile(key)?);
        variants.push(variant.clone());
        Ok(variant)
    }

    fn compile(&self, key: VariantKey) -> Result<Variant> {
        let first_output = self.inputs.len();
        let array = |buffer: usize, spec: &Spec, aligned: bool| Array {
            ptr: Ptr { aligned, ..Ptr::start(Base::Buffer(buffer)) },
            spec: spec.clone(),
        };
        let input = |(index, spec): (usize, &Spec)| match key.inputs[index] {
            InputPlacement::Aligned => array(index, spec, true),
            InputPlacement::Unaligned => array(index, spec, false),
            InputPlacement::Overwritten(output) => array(first_output + output, spec, true),
        };
        let inputs: Vec<Array> = self.inputs.iter().enumerate().map(input).collect();
        let output = |(index, spec): (usize, &Spec)| array(first_output + index, spec, true);
        let outputs: Vec<Array> = self.outputs.iter().enumerate().map(output).collect();

        let mut recipe = Recipe::new(self.gpu.context.hardware, key.deterministic);
        select::write_recipe(&mut recipe, &self.op, &inputs, &outputs)?;
        let needs_address = |input: usize| recipe.commands.iter().any(|command| command.addresses(Base::Buffer(input)));
        let by_value = self.inputs.iter().enumerate().map(|(index, spec)| spec.is_uniform() && !needs_address(index));
        Ok(Variant {
            key,
            by_value: by_value.collect(),
            scratch_bytes: recipe.scratch_bytes,
            uses_counters: recipe.counters > 0,
            fallible_steps: recipe
                .can_fail
                .then(|| [StepLabel { op: self.op.name().into(), rule: recipe.rule }].into()),
            commands: CommandList::compile(self.gpu, recipe.commands.into_iter().map(CommandGroup::Single).collect())?,
        })
    }

    /// Queues the op, and gives the id of the call if it can fail. The workspace holds the scratch memory, and then the
    /// host block.
    fn enqueue(&self, variant: &Variant, Arguments { buffers, on_host, .. }: &mut Arguments<'_>) -> Result<CallId> {
        let (gpu, steps) = (self.gpu, variant.fallible_steps.as_ref());
        let mut host_block = HostBlock::new();
        let mut offsets_in_block = SmallVec::<[(usize, usize); 4]>::new();
        for &(input, bytes) in on_host.iter() {
            if variant.by_value[input] {
                bytemuck::bytes_of_mut(&mut buffers[input].value)[..bytes.len()].copy_from_slice(bytes);
            } else {
                offsets_in_block.push((input, host_block.push(bytes)));
            }
        }
        let block_bytes = if steps.is_some() || host_block.has_inputs() { host_block.len() } else { 0 };

        let mut queue = gpu.lock_queue()?;
        let workspace = gpu.allocator.workspace(variant.scratch_bytes + block_bytes)?;
        let block_address = workspace.address() + variant.scratch_bytes as Address;
        for (input, offset) in offsets_in_block {
            buffers[input] = Binding::at(block_address + offset as Address);
        }
        let bindings = Bindings {
            buffers,
            scratch: workspace.address(),
            counters: if variant.uses_counters { queue.counters(gpu)? } else { 0 },
            error_flag: if steps.is_some() { block_address } else { 0 },
            batch_tables: 0,
        };
        // SAFETY: every buffer has been checked against its spec, and the workspace has room for the rest.
        unsafe {
            let call = host_block.begin_call(gpu, &mut queue, steps, block_address)?;
            variant.commands.launch(0..variant.commands.len(), &mut queue, gpu.stream, &bindings)?;
            Ok(call)
        }
    }
}

impl Kernel for EagerKernel {
    fn launch(&self, inputs: &[InputLocation<'_>], outputs: &mut [&mut dyn Memory]) -> Result {
        let (mut arguments, key) = self.check_arguments(inputs, outputs)?;
        let call = self.enqueue(&*self.variant(key)?, &mut arguments)?;
        if call == CallId::NONE {
            return Ok(());
        }
        let mut queue = self.gpu.synchronize()?;
        let own_outcome = queue.errors.outcome(call).map_err(|failure| failure.fault);
        // An earlier failure is reported first, since it may be what gave this op bad inputs.
        queue.errors.check_earlier_calls(arguments.depends_on).and(own_outcome)
    }
}
