//! Replays a plan. Kernels and the bytes of each operand are fixed, and checked, when it is loaded; running only adds
//! those offsets to the addresses of this call's buffers.

mod arena;
mod node;
mod shared_kernels;
mod teams;
mod wave;

use std::sync::Arc;
use std::time::Instant;

use node::{ARGUMENT_LISTS, ArgumentLists, BufferStarts, ByteRange, LoadedNode, NodeFault, NodeInput};
use sintered_ir::backend::{Executable, Memory, Observer};
use sintered_ir::graph::{Node, Operand};
use sintered_ir::plan::{Location, Plan};
use sintered_ir::{Invalid, ensure};
pub(crate) use teams::wave_limits;
use wave::Wave;

use crate::kernel::SignedKernel;
use crate::pool;
use crate::simd::{FlushDenormals, Isa};

pub(crate) struct LoadedPlan {
    nodes: Vec<LoadedNode>,
    /// In order.
    waves: Vec<Wave>,
    /// The bytes that each buffer must have.
    sizes: Vec<usize>,
    first_output: usize,
}

impl LoadedPlan {
    pub fn new(isa: Isa, plan: &Plan) -> Result<Self, Invalid> {
        let graph = &plan.graph;
        let mut sizes = vec![plan.arena_bytes];
        sizes.extend(plan.read_only_inputs().map(|input| graph[graph.inputs[input]].bytes()));
        let first_output = sizes.len();
        sizes.extend(graph.outputs.iter().map(|output| output.operand.spec.bytes()));
        let waves = plan.waves.shared.iter().filter_map(|nodes| Wave::new(&graph.nodes, nodes.clone())).collect();
        let mut loaded = Self { nodes: Vec::new(), waves, sizes, first_output };
        let mut threads = vec![pool::available_threads(); graph.nodes.len()];
        for wave in &loaded.waves {
            wave.nodes.clone().for_each(|position| threads[position] = wave.threads_of(position));
        }

        for (node, threads) in graph.nodes.iter().zip(threads) {
            let kernel = shared_kernels::kernel_for(isa, node, threads)?;
            let idle = node.outputs.iter().all(|output| output.spec.numel() == 0);
            let bound = loaded.bind(plan, node, (!idle).then_some(kernel))?;
            loaded.nodes.push(bound);
        }
        loaded.waves.iter().try_for_each(|wave| wave.check_independence(&loaded.nodes))?;
        Ok(loaded)
    }

    /// Finds a node's operands, and checks all that makes it sound to borrow them together.
    fn bind(&self, plan: &Plan, node: &Node, kernel: Option<Arc<SignedKernel>>) -> Result<LoadedNode, Invalid> {
        let locate = |operand: &Operand| {
            let (buffer, start) = match plan.locations.get(operand.value.index()) {
                _ if operand.spec.numel() == 0 => return Ok(ByteRange { buffer: 0, bytes: 0..0 }),
                Some(&Some(Location::Arena(start))) => (0, start),
                Some(&Some(Location::Input(input))) => (input.saturating_add(1), 0),
                Some(&Some(Location::Output(output))) => (output.saturating_add(self.first_output), 0),
                _ => return Err(Invalid(format!("{operand:?} has no location"))),
            };
            let start = operand.offset.saturating_mul(operand.spec.dtype.size()).saturating_add(start);
            let end = start.saturating_add(operand.spec.bytes());
            let fits =
                self.sizes.get(buffer).is_some_and(|&size| end <= size) && start % operand.spec.dtype.size() == 0;
            ensure!(fits, "{operand:?} lies outside its buffer");
            Ok(ByteRange { buffer, bytes: start..end })
        };
        let mut writes: Vec<ByteRange> = Vec::new();
        for (index, output) in node.outputs.iter().enumerate() {
            let range = locate(output)?;
            let is_writable = range.buffer == 0 || range.buffer >= self.first_output;
            let is_separate = !writes.iter().any(|other| other.overlaps(&range));
            ensure!(is_writable && is_separate, "output {index} cannot be written");
            writes.push(range);
        }
        let mut reads = Vec::new();
        for (index, input) in node.inputs.iter().enumerate() {
            let range = locate(input)?;
            let Some(output) = writes.iter().position(|write| write.overlaps(&range)) else {
                reads.push(NodeInput::Bytes(range));
                continue;
            };
            let is_exact = writes[output] == range && node.outputs[output].spec == input.spec;
            ensure!(is_exact && node.op.may_overwrite(index, output), "output {output} cannot overwrite input {index}");
            reads.push(NodeInput::Output(output));
        }
        Ok(LoadedNode { kernel, reads, writes })
    }

    pub fn arena_bytes(&self) -> usize {
        self.sizes[0]
    }

    pub fn run<'a>(
        &self,
        inputs: impl Iterator<Item = &'a [u8]>,
        outputs: impl Iterator<Item = &'a mut [u8]>,
        arena: &mut [u8],
        observer: Option<Observer<'_>>,
    ) -> Result<(), NodeFault> {
        let mut lists = ARGUMENT_LISTS.with_borrow_mut(Vec::pop).unwrap_or_default();
        // The list stops growing at the first buffer that does not fit.
        let (starts, mut all_fit) = (&mut lists.starts, true);
        let mut add = |start: *mut u8, len: usize, writable: bool| {
            let buffer = starts.len();
            all_fit &= self.sizes.get(buffer).is_some_and(|&size| size <= len);
            all_fit &= writable || buffer < self.first_output;
            if all_fit {
                starts.push(start);
            }
        };
        add(arena.as_mut_ptr(), arena.len(), true);
        for bytes in inputs {
            add(bytes.as_ptr().cast_mut(), bytes.len(), false);
        }
        for bytes in outputs {
            add(bytes.as_mut_ptr(), bytes.len(), true);
        }
        let outcome = if lists.starts.len() == self.sizes.len() {
            // SAFETY: each buffer has been checked, and stays borrowed until this function returns.
            unsafe { self.replay(&mut lists, observer) }
        } else {
            Err((None, Invalid(format!("buffer {} does not fit the plan", lists.starts.len())).into()))
        };
        lists.starts.clear();
        ARGUMENT_LISTS.with_borrow_mut(|spare| spare.push(lists));
        outcome
    }

    /// # Safety
    /// `lists.starts` must hold separate buffers of at least `self.sizes`, of which all but the inputs may be written.
    unsafe fn replay(&self, lists: &mut ArgumentLists, mut observer: Option<Observer<'_>>) -> Result<(), NodeFault> {
        let starts = std::mem::take(&mut lists.starts);
        let (mut waves, mut position, mut outcome) = (self.waves.iter().peekable(), 0, Ok(()));
        while position < self.nodes.len() && outcome.is_ok() {
            if let Some(wave) = waves.next_if(|wave| wave.nodes.start == position) {
                // SAFETY: the caller's promise.
                outcome = unsafe { wave.run(&self.nodes, &BufferStarts(&starts), &mut observer) };
                position = wave.nodes.end;
                continue;
            }
            let began = observer.is_some().then(Instant::now);
            // SAFETY: the caller's promise, and no other node is running.
            outcome = unsafe { self.nodes[position].run(&BufferStarts(&starts), lists) }
                .map_err(|fault| (Some(position), fault));
            if let (Some(observer), Some(began), Some(_)) = (&mut observer, began, &self.nodes[position].kernel) {
                observer(position, began, began.elapsed());
            }
            position += 1;
        }
        lists.starts = starts;
        outcome
    }
}

impl Executable for LoadedPlan {
    fn run<'a>(
        &self,
        inputs: &mut dyn Iterator<Item = (&'a dyn Memory, usize)>,
        outputs: &mut dyn Iterator<Item = &'a mut dyn Memory>,
        observer: Option<Observer<'_>>,
    ) -> Result<(), NodeFault> {
        let mut arena = arena::take(self.arena_bytes()).map_err(|fault| (None, fault))?;
        let inputs =
            inputs.map(|(memory, offset)| memory.host().and_then(|bytes| bytes.get(offset..)).unwrap_or_default());
        let outputs = outputs.map(|memory| memory.host_mut().unwrap_or_default());
        let (_flush, _awake) = (FlushDenormals::begin(), pool::StayAwake::begin());
        self.run(inputs, outputs, &mut arena, observer)
    }
}
