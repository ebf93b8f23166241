//! Turns the nodes of a plan into one list of commands, whose addresses are still symbolic.
//!
//! Each node gives a recipe, which is its kernel launches and cuBLAS calls. That becomes a *stage*, which batching may
//! merge with an earlier one. The stages between two all-reduce steps form a *segment*, which is what one CUDA graph
//! holds. Without several ranks, the whole plan is one segment.

use std::ops::Range;

use sintered_ir::ensure;
use sintered_ir::graph::{Node, Operand};
use sintered_ir::op::{Op, Phase};
use sintered_ir::plan::Plan;

use super::all_reduce::AllReduceStep;
use super::batching::{Access, Stage};
use super::buffers::BufferTable;
use crate::commands::{Bindings, CommandList};
use crate::driver::Result;
use crate::error_flag::{StepLabel, StepLabels};
use crate::gpu::Gpu;
use crate::memory::Buffer;
use crate::recipe::{Array, Command, Placeholder, Recipe};
use crate::select;

/// What the commands depend on, apart from the plan. Either can change between calls.
#[derive(Clone, Copy, PartialEq)]
pub struct LoweringOptions {
    /// Whether atomic sums of floats are ruled out.
    pub deterministic: bool,
    /// Whether several nodes may share a launch.
    pub batch_launches: bool,
}

pub struct LoweredPlan {
    pub options: LoweringOptions,
    pub commands: CommandList,
    /// In order. There is at least one.
    pub segments: Vec<Segment>,
    /// For each stage, its range of `commands`.
    pub commands_of_stage: Vec<Range<usize>>,
    /// The most scratch memory that any stage needs.
    pub scratch_bytes: usize,
    /// Whether a kernel needs the device's [counters](Recipe::counters), by which the last block finishes a reduction.
    pub uses_counters: bool,
    /// A label for each node, to word its failure with, or `None` if no node can fail.
    pub node_labels: Option<StepLabels>,
}

/// Commands that run without the host stepping in, and what the host does after them.
pub struct Segment {
    /// A range of [`LoweredPlan::commands`].
    pub commands: Range<usize>,
    /// A range of [`LoweredPlan::commands_of_stage`].
    pub stages: Range<usize>,
    /// `None` for the last segment.
    pub all_reduce: Option<AllReduceStep>,
}

impl LoweredPlan {
    /// Uploads the tables from which batched launches read their arguments. The context must be bound.
    pub fn upload_batch_tables(&self, gpu: &Gpu, bindings: &Bindings<'_>) -> Result<Buffer> {
        let tables = self.commands.batch_tables(bindings);
        let buffer = gpu.allocator.allocate(tables.len())?;
        // SAFETY: the buffer has that length.
        unsafe { gpu.upload(&tables, buffer.address())? };
        Ok(buffer)
    }
}

pub fn lower(gpu: &'static Gpu, plan: &Plan, buffers: &BufferTable, options: LoweringOptions) -> Result<LoweredPlan> {
    let mut lowering = Lowering {
        gpu,
        plan,
        buffers,
        options,
        closed_segments: Vec::new(),
        open_segment: Vec::new(),
        labels: Vec::new(),
        any_can_fail: false,
    };
    for (index, node) in plan.graph.nodes.iter().enumerate() {
        lowering.add_node(index, node)?;
    }
    lowering.finish()
}

/// A plan that is being lowered, node by node.
struct Lowering<'a> {
    gpu: &'static Gpu,
    plan: &'a Plan,
    buffers: &'a BufferTable,
    options: LoweringOptions,
    /// The stages of each finished segment, and the step that ends it.
    closed_segments: Vec<(Vec<Stage>, AllReduceStep)>,
    /// The stages since the latest all-reduce step. A launch can join only one of these.
    open_segment: Vec<Stage>,
    labels: Vec<StepLabel>,
    /// Whether any node so far can fail.
    any_can_fail: bool,
}

impl Lowering<'_> {
    fn add_node(&mut self, index: usize, node: &Node) -> Result {
        node.op.check(&node.input_specs(), &node.output_specs())?;
        let (inputs, outputs) = (self.locate(&node.inputs, false)?, self.locate(&node.outputs, true)?);
        let mut recipe = Recipe::new(self.gpu.context.hardware, self.options.deterministic);
        recipe.checks_indices = node.can_fail;
        // An all-reduce node has no commands. It ends a segment, and leaves an empty stage at the start of the next.
        if let Op::Collective(op) = &node.op {
            let parts = if op.phase == Phase::Start { &inputs[..op.parts.len()] } else { &outputs[..] };
            let parts = parts.iter().map(|part| part.ptr).collect();
            self.close_segment(AllReduceStep { op: op.clone(), parts, is_last_of_phase: true });
        } else {
            select::write_recipe(&mut recipe, &node.op, &inputs, &outputs)?;
        }

        let mut accesses: Vec<Access> = inputs.iter().map(|input| Access::to_array(input, false)).collect();
        accesses.extend(outputs.iter().map(|output| Access::to_array(output, true)));
        accesses.extend(self.connect_error_flag(index, node, &mut recipe)?);
        self.labels.push(StepLabel { op: node.op.label(), rule: recipe.rule });
        Stage::new(recipe, accesses, self.options.batch_launches).add_to(&mut self.open_segment);
        Ok(())
    }

    fn locate(&self, operands: &[Operand], is_written: bool) -> Result<Vec<Array>> {
        operands.iter().map(|operand| Ok(self.buffers.locate(self.plan, operand, is_written)?)).collect()
    }

    /// Gives the error flag to the kernels of a node that needs it, and a null pointer to those of any other.
    ///
    /// A node that can fail sets the flag. A node that writes state after such a node reads it, and writes nothing if
    /// it is set. The plan's scheduler has put every write of state after every node that can fail. That is how a failed
    /// call changes no parameter, although the host cannot stop the launches.
    fn connect_error_flag(&mut self, index: usize, node: &Node, recipe: &mut Recipe) -> Result<Option<Access>> {
        let writes_state = node.outputs.iter().any(|output| self.buffers.is_state(self.plan, output));
        let must_read_flag = writes_state && self.any_can_fail;
        ensure!(
            !must_read_flag || select::reads_error_flag(&node.op),
            "step {index} would write state after a failure"
        );
        // The passes clear `node.can_fail` where they have shown that the inputs are valid.
        let may_set_flag = node.can_fail && recipe.can_fail;
        self.any_can_fail |= may_set_flag;

        let uses_flag = may_set_flag || must_read_flag;
        for placeholder in recipe.commands.iter_mut().flat_map(Command::placeholders_mut) {
            if let Placeholder::ErrorFlag { step } = placeholder {
                *step = uses_flag.then_some(index);
            }
        }
        Ok(uses_flag.then(|| Access::to_error_flag(may_set_flag)))
    }

    fn close_segment(&mut self, step: AllReduceStep) {
        if let Some((_, previous)) = self.closed_segments.last_mut() {
            previous.is_last_of_phase = previous.op.phase != step.op.phase;
        }
        self.closed_segments.push((std::mem::take(&mut self.open_segment), step));
    }

    /// Joins the stages of all segments into one list of commands, and compiles their kernels.
    fn finish(self) -> Result<LoweredPlan> {
        let (mut groups, mut commands_of_stage) = (Vec::new(), Vec::new());
        let (mut scratch_bytes, mut uses_counters) = (0, false);
        let mut segments = Vec::new();
        let closed = self.closed_segments.into_iter().map(|(stages, step)| (stages, Some(step)));
        for (stages, all_reduce) in closed.chain([(self.open_segment, None)]) {
            let (first_command, first_stage) = (groups.len(), commands_of_stage.len());
            for stage in stages {
                scratch_bytes = scratch_bytes.max(stage.scratch_bytes);
                uses_counters |= stage.counters > 0;
                let start = groups.len();
                groups.extend(stage.into_groups());
                commands_of_stage.push(start..groups.len());
            }
            let (commands, stages) = (first_command..groups.len(), first_stage..commands_of_stage.len());
            segments.push(Segment { commands, stages, all_reduce });
        }
        Ok(LoweredPlan {
            options: self.options,
            commands: CommandList::compile(self.gpu, groups)?,
            segments,
            commands_of_stage,
            scratch_bytes,
            uses_counters,
            node_labels: self.any_can_fail.then(|| self.labels.into()),
        })
    }
}
