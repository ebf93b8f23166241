//! A graph made ready to run on a device: the part that depends only on stable inputs, which is run when they change,
//! and the part that every call runs.

use std::time::Instant;

use sintered_ir::backend::{Executable, Observer};
use sintered_ir::graph::{Graph, Node};
use sintered_ir::op::Op;
use sintered_ir::passes;
use sintered_ir::plan::Plan;
use sintered_ir::{Fault, Spec};

use super::prelude::{Prelude, Stable};
use crate::error::InOp;
use crate::{Device, Error, Result, Tensor, profile};

pub(super) struct Program {
    pub device: Device,
    pub main: Stage,
    pub prelude: Prelude,
}

pub(super) struct Stage {
    pub plan: Plan,
    executable: Box<dyn Executable>,
    /// For each input that it only reads, the index among the program's inputs and then the prelude's results.
    reads: Vec<usize>,
}

impl Stage {
    pub fn new(mut graph: Graph, device: Device) -> Result<Self> {
        let kept = passes::drop_unused_inputs(&mut graph);
        let plan = Plan::new(graph, device.backend().costs().arena);
        let executable = device.backend().load(&plan).in_op("compile")?;
        Ok(Self { reads: plan.read_only_inputs().map(|input| kept[input]).collect(), plan, executable })
    }

    pub fn output_specs(&self) -> impl Iterator<Item = &Spec> {
        self.plan.graph.outputs.iter().map(|output| &output.operand.spec)
    }

    pub fn run<'a>(&self, inputs: &'a [Option<Tensor>], outputs: impl Iterator<Item = &'a mut Tensor>) -> Result<()> {
        let nodes = &self.plan.graph.nodes;
        let mut note = |step: usize, began: Instant| {
            let (node, time) = (&nodes[step], began.elapsed());
            profile::note(&node.op, &node.input_specs(), &node.output_specs(), began, time);
        };
        // A missing buffer ends its list early, which the back end reports.
        let mut inputs = self.reads.iter().map_while(|&input| inputs[input].as_ref()?.memory().ok());
        let mut outputs = outputs.map_while(Tensor::memory_mut);
        self.blame(self.executable.run(&mut inputs, &mut outputs, profile::is_on().then_some(&mut note as Observer)))
    }

    fn blame(&self, outcome: Result<(), (Option<usize>, Fault)>) -> Result<()> {
        let label = |step: Option<usize>| match step.map(|step| &self.plan.graph.nodes[step].op) {
            Some(sintered_ir::op::Op::Gather(_)) => "embedding, index_select or gather".into(),
            op => op.map_or("compile".into(), |op| op.label()),
        };
        outcome.or_else(|(step, fault)| Err(fault).in_op(&label(step)))
    }
}

/// Moves a program's results to the devices that they would be on eagerly.
pub(super) fn send_home(results: &mut [Tensor], homes: &[Device]) -> Result<()> {
    for (result, &home) in results.iter_mut().zip(homes).filter(|(result, home)| result.device() != **home) {
        *result = result.transfer(home).in_op("compile")?;
    }
    Ok(())
}

impl Program {
    /// `stable` has an entry for each input, or none at all.
    pub fn new(graph: Graph, stable: &[Option<Stable>], device: Device) -> Result<Self> {
        let is_stable: Vec<bool> = stable.iter().map(Option::is_some).collect();
        let passes::Optimised { hoisted: prelude, main } =
            passes::optimise(graph, device.backend(), &is_stable).in_op("compile")?;
        Ok(Self { device, main: Stage::new(main, device)?, prelude: Prelude::new(&prelude, stable, device)? })
    }

    /// Tells any ranks that share this program's sums that the call has failed, so that theirs fails too.
    pub fn abandon(&self, error: &Error) {
        let collective = |node: &Node| if let Op::Collective(op) = &node.op { Some(op.exchange.clone()) } else { None };
        if let Some(exchange) = self.main.plan.graph.nodes.iter().find_map(collective) {
            exchange.abandon(&error.to_string());
        }
    }

    /// Allocates the outputs from `first` on.
    pub fn allocate(&self, first: usize, outputs: &mut Vec<Tensor>) -> Result<()> {
        for spec in self.main.output_specs().skip(first) {
            outputs.push(Tensor::allocate(spec.clone(), self.device).in_op("compile")?);
        }
        Ok(())
    }

    /// Runs on inputs that the prelude has added its results to, in which those that an output replaces are `None`. Nobody else may hold an output.
    pub fn run<'a>(&self, inputs: &'a [Option<Tensor>], outputs: impl Iterator<Item = &'a mut Tensor>) -> Result<()> {
        self.main.run(inputs, outputs)
    }

    /// Waits to learn whether the run that this thread has just made failed.
    pub fn wait(&self) -> Result<()> {
        self.main.blame(self.main.executable.wait())
    }
}
