//! A graph that has been scheduled and loaded on a device, and how it is run.

use std::time::{Duration, Instant};

use sintered_ir::backend::{Executable, Memory, Observer};
use sintered_ir::graph::{Graph, Node, Operand};
use sintered_ir::op::Op;
use sintered_ir::plan::Plan;
use sintered_ir::{Fault, Spec, passes};

use super::kernel_lines::KernelLines;
use crate::error::InOp;
use crate::{Device, Result, Tensor, profile};

pub(super) struct PlanRunner {
    pub plan: Plan,
    executable: Box<dyn Executable>,
    /// For each input that the plan only reads, its position among the inputs that [`PlanRunner::run`] is given.
    read_positions: Vec<usize>,
    lines: KernelLines,
}

impl PlanRunner {
    pub fn new(mut graph: Graph, lines: KernelLines, device: Device) -> Result<Self> {
        let kept = passes::drop_unused_inputs(&mut graph);
        let plan = Plan::new(graph, device.backend().costs().arena, device.backend().wave_limits());
        let executable = device.backend().load(&plan).in_op("compile")?;
        Ok(Self { read_positions: plan.read_only_inputs().map(|input| kept[input]).collect(), plan, executable, lines })
    }

    /// The memory that it holds between calls, roughly. That is not its arena, which each call borrows.
    pub fn bytes(&self) -> usize {
        /// The loops and tables of a kernel that no other plan shares.
        const KERNEL_BYTES: usize = 1 << 10;

        let graph = &self.plan.graph;
        // The back end keeps a second copy of each operand.
        let of_node = |node: &Node| size_of::<Node>() + 2 * node.operands().count() * size_of::<Operand>();
        let nodes: usize = graph.nodes.iter().map(|node| of_node(node) + KERNEL_BYTES).sum();
        // The plan and its lines have tables by value, which together are about as large as the values' specs.
        nodes + 2 * graph.values.len() * size_of::<Spec>()
    }

    pub fn output_specs(&self) -> impl Iterator<Item = &Spec> {
        self.plan.graph.outputs.iter().map(|output| &output.operand.spec)
    }

    /// Runs the plan or, on a GPU, queues it. An input that is updated in place is `None`, since it is passed as an
    /// output. Nobody else may hold an output.
    pub fn run<'a>(&self, inputs: &'a [Option<Tensor>], outputs: impl Iterator<Item = &'a mut Tensor>) -> Result<()> {
        // A missing buffer ends its list early, which the back end reports.
        self.run_on(inputs, &mut outputs.map_while(Tensor::memory_mut))
    }

    fn run_on<'a>(
        &self,
        inputs: &'a [Option<Tensor>],
        outputs: &mut dyn Iterator<Item = &'a mut dyn Memory>,
    ) -> Result<()> {
        let graph = &self.plan.graph;
        let mut record_time = |step: usize, began: Instant, time: Duration| {
            let (node, lines) = (&graph.nodes[step], self.lines.shares(graph, step));
            let (inputs, outputs) = (&node.input_specs(), &node.output_specs());
            profile::note(profile::Launch { op: &node.op, inputs, outputs, lines, began, time });
        };
        let observer = profile::is_on().then_some(&mut record_time as Observer);
        let mut inputs = self.read_positions.iter().map_while(|&input| inputs[input].as_ref()?.memory().ok());
        self.name_failed_op(self.executable.run(&mut inputs, outputs, observer))
    }

    /// Waits for the run that this thread has just queued, and reports whether it failed.
    pub fn wait(&self) -> Result<()> {
        self.name_failed_op(self.executable.wait())
    }

    /// Turns a back end's fault, which may say at which step it happened, into an error that names the op.
    fn name_failed_op(&self, outcome: Result<(), (Option<usize>, Fault)>) -> Result<()> {
        let Err((step, fault)) = outcome else { return Ok(()) };
        let label = match step.map(|step| &self.plan.graph.nodes[step].op) {
            Some(Op::Gather(_)) => "embedding, index_select or gather".into(),
            Some(op) => op.label(),
            None => "compile".into(),
        };
        Err(fault).in_op(&label)
    }
}
