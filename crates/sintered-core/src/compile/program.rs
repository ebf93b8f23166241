//! Optimises a graph for a device, and splits it into a part that is hoisted out of the calls and a part that every
//! call runs.

use sintered_ir::graph::{Graph, Node};
use sintered_ir::op::Op;
use sintered_ir::passes;

use super::hoisted::{HoistedPart, InvariantInput};
use super::kernel_lines::KernelLines;
use super::plan_runner::PlanRunner;
use super::result_views::ResultViews;
use crate::error::InOp;
use crate::profile::Line;
use crate::{Device, Error, Result, Tensor};

pub(super) struct DeviceProgram {
    pub device: Device,
    /// What depends only on invariant inputs. It runs again only when one of those changes.
    pub hoisted: HoistedPart,
    /// What every call runs. Its inputs are those of the graph, followed by the results of the hoisted part.
    pub main: PlanRunner,
    /// The results that are made after `main` has run.
    pub views: ResultViews,
}

/// What a program may assume of one of its inputs.
#[derive(Clone)]
pub(super) enum InputKind {
    /// The caller gave it, so a result may be a view of it.
    Argument,
    Invariant(InvariantInput),
    Other,
}

impl DeviceProgram {
    /// `lines` are those of the trace's values.
    pub fn new(mut graph: Graph, inputs: &[InputKind], lines: &[Line], device: Device) -> Result<Self> {
        // A GPU may report a failure only when a result of the plan is read, so there the plan writes them all.
        let views = match device.is_cpu() {
            true => ResultViews::take_from(&mut graph, &|input| matches!(inputs[input], InputKind::Argument)),
            false => ResultViews::default(),
        };
        let lines = KernelLines::new(&graph, lines);
        let invariant = |kind: &InputKind| if let InputKind::Invariant(x) = kind { Some(x.clone()) } else { None };
        let invariants: Vec<_> = inputs.iter().map(invariant).collect();
        let is_invariant: Vec<bool> = invariants.iter().map(Option::is_some).collect();
        let passes::Optimised { hoisted, main } =
            passes::optimise(graph, device.backend(), &is_invariant).in_op("compile")?;
        Ok(Self {
            device,
            main: PlanRunner::new(main, lines, device)?,
            hoisted: HoistedPart::new(&hoisted, &invariants, device)?,
            views,
        })
    }

    /// Allocates the outputs from position `first` on, and appends them to `outputs`.
    pub fn allocate_outputs(&self, first: usize, outputs: &mut Vec<Tensor>) -> Result<()> {
        for spec in self.main.output_specs().skip(first) {
            outputs.push(Tensor::allocate(spec.clone(), self.device).in_op("compile")?);
        }
        Ok(())
    }

    /// Tells the other ranks of a distributed run that this call has failed, so that they do not wait for it in an
    /// all-reduce.
    pub fn abandon_collectives(&self, error: &Error) {
        let collective = |node: &Node| if let Op::Collective(op) = &node.op { Some(op.exchange.clone()) } else { None };
        if let Some(exchange) = self.main.plan.graph.nodes.iter().find_map(collective) {
            exchange.abandon(&error.to_string());
        }
    }
}

/// Moves a program's results, which are all on its device, to the devices on which an eager call would have left them.
pub(super) fn move_to_devices(results: &mut [Tensor], devices: &[Device]) -> Result<()> {
    for (result, &device) in results.iter_mut().zip(devices) {
        if result.device() != device {
            *result = result.transfer(device).in_op("compile")?;
        }
    }
    Ok(())
}
