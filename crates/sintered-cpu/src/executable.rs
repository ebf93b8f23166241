//! Replays a plan. Kernels and the bytes of each operand are fixed, and checked, when it is loaded; running only adds
//! those offsets to the addresses of this call's buffers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use sintered_ir::backend::{Executable, Memory, Observer};
use sintered_ir::graph::{Node, Operand};
use sintered_ir::plan::{Location, Plan};
use sintered_ir::{Fault, Invalid, ensure};

use crate::backend::build;
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::memory::Buffer;
use crate::pool;
use crate::simd::{FlushDenormals, Isa};

/// Bytes of one buffer. Buffers are numbered: the arena, the inputs, and then the outputs.
#[derive(Clone, PartialEq)]
struct Span {
    buffer: usize,
    bytes: Range<usize>,
}

impl Span {
    fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }
}

enum Read {
    Span(Span),
    /// What the output with this index overwrites.
    Output(usize),
}

struct Step {
    /// `None` if there is nothing to write.
    kernel: Option<Arc<dyn Kernel>>,
    reads: Vec<Read>,
    writes: Vec<Span>,
}

pub(crate) struct Steps {
    steps: Vec<Step>,
    /// The bytes that each buffer must have.
    sizes: Vec<usize>,
    first_output: usize,
}

/// Lists that a run fills and empties, kept so that it allocates nothing. Their contents never outlive that run.
#[derive(Default)]
struct Tables {
    starts: Vec<*mut u8>,
    inputs: Vec<Input<'static>>,
    outputs: Vec<&'static mut [u8]>,
}

thread_local! {
    static TABLES: RefCell<Vec<Tables>> = const { RefCell::new(Vec::new()) };
}

impl Steps {
    pub fn new(isa: Isa, plan: &Plan) -> Result<Self, Invalid> {
        let graph = &plan.graph;
        let mut sizes = vec![plan.arena_bytes];
        sizes.extend(plan.read_only_inputs().map(|input| graph[graph.inputs[input]].bytes()));
        let first_output = sizes.len();
        sizes.extend(graph.outputs.iter().map(|output| output.operand.spec.bytes()));
        let mut loaded = Self { steps: Vec::new(), sizes, first_output };

        let mut kernels = HashMap::new();
        for node in &graph.nodes {
            let key = (&node.op, node.input_specs(), node.output_specs());
            if !kernels.contains_key(&key) {
                let kernel = build(isa, &node.op, &key.1, &key.2)?;
                kernels.insert(key.clone(), Arc::from(kernel));
            }
            let idle = node.outputs.iter().all(|output| output.spec.numel() == 0);
            let step = loaded.bind(plan, node, kernels.get(&key).filter(|_| !idle).cloned())?;
            loaded.steps.push(step);
        }
        Ok(loaded)
    }

    /// Finds a node's operands, and checks all that makes it sound to borrow them together.
    fn bind(&self, plan: &Plan, node: &Node, kernel: Option<Arc<dyn Kernel>>) -> Result<Step, Invalid> {
        let span = |operand: &Operand| {
            let (buffer, start) = match plan.locations.get(operand.value.index()) {
                _ if operand.spec.numel() == 0 => return Ok(Span { buffer: 0, bytes: 0..0 }),
                Some(&Some(Location::Arena(start))) => (0, start),
                Some(&Some(Location::Input(input))) => (input.saturating_add(1), 0),
                Some(&Some(Location::Output(output))) => (output.saturating_add(self.first_output), 0),
                _ => return Err(Invalid(format!("{operand:?} has no place"))),
            };
            let start = operand.offset.saturating_mul(operand.spec.dtype.size()).saturating_add(start);
            let end = start.saturating_add(operand.spec.bytes());
            let fits =
                self.sizes.get(buffer).is_some_and(|&size| end <= size) && start % operand.spec.dtype.size() == 0;
            ensure!(fits, "{operand:?} lies outside its buffer");
            Ok(Span { buffer, bytes: start..end })
        };
        let writes: Vec<Span> = node.outputs.iter().map(span).collect::<Result<_, _>>()?;
        for (index, write) in writes.iter().enumerate() {
            let writable = write.buffer == 0 || write.buffer >= self.first_output;
            ensure!(
                writable && !writes[..index].iter().any(|other| other.overlaps(write)),
                "output {index} cannot be written"
            );
        }
        let read = |(index, input): (usize, &Operand)| {
            let span = span(input)?;
            let mut overlapping = (0..writes.len()).filter(|&output| writes[output].overlaps(&span));
            let Some(output) = overlapping.next() else { return Ok(Read::Span(span)) };
            let exact = writes[output] == span && node.outputs[output].spec == input.spec;
            ensure!(exact && node.op.may_overwrite(index, output), "output {output} cannot overwrite input {index}");
            Ok(Read::Output(output))
        };
        let reads = node.inputs.iter().enumerate().map(read).collect::<Result<_, Invalid>>()?;
        Ok(Step { kernel, reads, writes })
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
    ) -> Result<(), (Option<usize>, Fault)> {
        let mut tables = TABLES.with_borrow_mut(Vec::pop).unwrap_or_default();
        let written = |bytes: &mut [u8]| (bytes.as_mut_ptr(), bytes.len(), true);
        let inputs = inputs.map(|bytes| (bytes.as_ptr().cast_mut(), bytes.len(), false));
        let buffers = [written(arena)].into_iter().chain(inputs).chain(outputs.map(written)).enumerate();
        let fits = |&(index, (_, len, writable)): &(usize, (*mut u8, usize, bool))| {
            self.sizes.get(index).is_some_and(|&size| size <= len) && (writable || index < self.first_output)
        };
        tables.starts.extend(buffers.take_while(fits).map(|(_, (start, ..))| start));
        let outcome = if tables.starts.len() == self.sizes.len() {
            // SAFETY: each buffer has been checked, and stays borrowed until this function returns.
            unsafe { self.replay(&mut tables, observer) }
        } else {
            Err((None, Invalid(format!("buffer {} does not fit the plan", tables.starts.len())).into()))
        };
        tables.starts.clear();
        TABLES.with_borrow_mut(|spare| spare.push(tables));
        outcome
    }

    /// # Safety
    /// `tables.starts` must hold separate buffers of at least `self.sizes`, of which all but the inputs may be written.
    unsafe fn replay(
        &self,
        tables: &mut Tables,
        mut observer: Option<Observer<'_>>,
    ) -> Result<(), (Option<usize>, Fault)> {
        let Tables { starts, inputs, outputs } = tables;
        for (index, step) in self.steps.iter().enumerate() {
            let Some(kernel) = &step.kernel else { continue };
            let began = observer.is_some().then(Instant::now);
            let start = |span: &Span| starts[span.buffer].wrapping_add(span.bytes.start);
            // SAFETY: `bind` checked that each span lies within its buffer, and that none overlaps one that is written.
            // The slices are dropped before the next step makes its own.
            unsafe {
                inputs.extend(step.reads.iter().map(|read| match read {
                    Read::Span(span) => Input::Bytes(std::slice::from_raw_parts(start(span), span.bytes.len())),
                    Read::Output(output) => Input::Output(*output),
                }));
                outputs.extend(
                    step.writes.iter().map(|span| std::slice::from_raw_parts_mut(start(span), span.bytes.len())),
                );
            }
            let outcome = kernel.run(Inputs(inputs), Outputs(outputs));
            inputs.clear();
            outputs.clear();
            outcome.map_err(|fault| (Some(index), fault))?;
            observer.iter_mut().zip(began).for_each(|(observer, began)| observer(index, began));
        }
        Ok(())
    }
}

impl Executable for Steps {
    fn run<'a>(
        &self,
        inputs: &mut dyn Iterator<Item = (&'a dyn Memory, usize)>,
        outputs: &mut dyn Iterator<Item = &'a mut dyn Memory>,
        observer: Option<Observer<'_>>,
    ) -> Result<(), (Option<usize>, Fault)> {
        // The buffer cache is the pool of arenas: concurrent calls each take one, and a later call gets it back.
        let mut arena = Buffer::new(self.arena_bytes()).map_err(|fault| (None, fault))?;
        let inputs =
            inputs.map(|(memory, offset)| memory.host().and_then(|bytes| bytes.get(offset..)).unwrap_or_default());
        let outputs = outputs.map(|memory| memory.host_mut().unwrap_or_default());
        let (_flush, _awake) = (FlushDenormals::begin(), pool::StayAwake::begin());
        self.run(inputs, outputs, &mut arena, observer)
    }
}
