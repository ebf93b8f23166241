//! Optimises a graph for a device, and splits it into a part that is hoisted out of the calls and a part that every
//! call runs.

use sintered_ir::graph::{Graph, Node};
use sintered_ir::op::Op;
use sintered_ir::passes;

use super::hoisted::{HoistedPart, InvariantInput};
use super::plan_runner::PlanRunner;
use crate::error::InOp;
use crate::{Device, Error, Result, Tensor};

pub(super) struct DeviceProgram {
    pub device: Device,
    /// What depends only on invariant inputs. It runs again only when one of those changes.
    pub hoisted: HoistedPart,
    /// What every call runs. Its inputs are those of the graph, followed by the results of the hoisted part.
    pub main: PlanRunner,
}

impl DeviceProgram {
    /// `invariants` says for each input whether it is invariant. It may be empty if none is.
    pub fn new(graph: Graph, invariants: &[Option<InvariantInput>], device: Device) -> Result<Self> {
        let is_invariant: Vec<bool> = invariants.iter().map(Option::is_some).collect();
        let passes::Optimised { hoisted, main } =
            passes::optimise(graph, device.backend(), &is_invariant).in_op("compile")?;
        Ok(Self {
            device,
            main: PlanRunner::new(main, device)?,
            hoisted: HoistedPart::new(&hoisted, invariants, device)?,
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
