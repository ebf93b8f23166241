//! From a plan's nodes to one script on its buffers, which are numbered: the arena, the inputs, and then the outputs.
//!
//! Jobs of one kernel that do not depend on each other are launched together. That is how an optimiser updates all of
//! its parameters in a launch or two.

use std::ops::Range;

use sintered_ir::backend::Backend;
use sintered_ir::graph::{Destination, Node, Operand};
use sintered_ir::op::{Op, Phase};
use sintered_ir::plan::{Location, Plan};
use sintered_ir::{Invalid, ensure};

use super::stops::Stop;
use crate::Cuda;
use crate::alarm::Steps;
use crate::driver::Result;
use crate::gpu::TICKETS;
use crate::recipe::no_kernel;
use crate::recipe::{Array, Base, Command, Hole, Launch, Ptr, Recipe};
use crate::script::{Group, Script};

/// How many launches a job may move ahead of, to join others.
const REACH: usize = 64;
/// Stands for the flag among the buffers that a step touches.
const FLAG: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq)]
pub struct Manner {
    pub deterministic: bool,
    /// Whether steps may share launches. A profile needs them apart.
    pub batched: bool,
}

pub struct Lowered {
    pub manner: Manner,
    pub script: Script,
    /// If the steps are apart, the commands of each.
    pub commands: Vec<Range<usize>>,
    /// In order. Each has an empty stage of its own.
    pub stops: Vec<Stop>,
    pub scratch_bytes: usize,
    pub uses_tickets: bool,
    /// `None` if no step can fail.
    pub steps: Option<Steps>,
}

impl Lowered {
    /// The stages before the first stop, between each two, and after the last.
    pub fn legs(&self) -> impl Iterator<Item = Range<usize>> {
        let ends = self.stops.iter().map(|stop| stop.stage).chain([self.commands.len()]);
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
    }

    /// The commands of these stages.
    pub fn commands_of(&self, stages: Range<usize>) -> Range<usize> {
        let start = |stage: usize| self.commands.get(stage).map_or(self.script.len(), |commands| commands.start);
        start(stages.start)..start(stages.end)
    }
}

/// The bytes that each buffer must have.
pub fn buffer_sizes(plan: &Plan) -> Vec<usize> {
    let graph = &plan.graph;
    let inputs = plan.read_only_inputs().map(|input| graph[graph.inputs[input]].bytes());
    let outputs = graph.outputs.iter().map(|output| output.operand.spec.bytes());
    [plan.arena_bytes].into_iter().chain(inputs).chain(outputs).collect()
}

/// Bytes of a buffer, and whether they are written.
struct Touch(usize, Range<usize>, bool);

/// Commands that are issued together, and all that they touch.
struct Stage {
    commands: Vec<Command>,
    /// Whether they are jobs of one kernel.
    is_batch: bool,
    touches: Vec<Touch>,
    scratch_bytes: usize,
    tickets: usize,
}

impl Stage {
    fn conflicts(&self, other: &Self) -> bool {
        let clash =
            |a: &Touch, b: &Touch| a.0 == b.0 && (a.2 || b.2) && a.1.start.max(b.1.start) < a.1.end.min(b.1.end);
        self.touches.iter().any(|a| other.touches.iter().any(|b| clash(a, b)))
    }

    fn kernel(&self) -> Option<(&str, [usize; 3])> {
        match self.commands.first() {
            Some(Command::Launch(job)) if self.is_batch => Some((&job.source, job.block)),
            _ => None,
        }
    }

    /// Takes on the jobs of `other`, with scratch memory and tickets of their own.
    fn join(&mut self, mut other: Self) {
        let moved = |ptr: Ptr| match ptr.base {
            Base::Scratch => ptr.plus(self.scratch_bytes),
            Base::Tickets => ptr.plus(self.tickets * 4),
            Base::Null | Base::Buffer(_) => ptr,
        };
        for hole in holes(&mut other.commands) {
            if let Hole::Address(ptr) | Hole::Scalar(ptr) = hole {
                *ptr = moved(*ptr);
            }
        }
        self.commands.append(&mut other.commands);
        self.touches.append(&mut other.touches);
        self.scratch_bytes += other.scratch_bytes;
        self.tickets += other.tickets;
    }

    fn into_groups(self) -> Vec<Group> {
        if !self.is_batch || self.commands.len() == 1 {
            return self.commands.into_iter().map(Group::One).collect();
        }
        let job = |command| if let Command::Launch(job) = command { Some(job) } else { None };
        vec![Group::Jobs(self.commands.into_iter().filter_map(job).collect())]
    }
}

fn holes(commands: &mut [Command]) -> impl Iterator<Item = &mut Hole> {
    let launches =
        commands.iter_mut().filter_map(|command| if let Command::Launch(it) = command { Some(it) } else { None });
    launches.flat_map(|launch| &mut launch.args.holes).map(|(_, hole)| hole)
}

struct Places<'a> {
    plan: &'a Plan,
    sizes: Vec<usize>,
}

impl Places<'_> {
    /// Where an operand is, checked against the size of its buffer.
    fn find(&self, operand: &Operand, written: bool) -> Result<(Array, Touch), Invalid> {
        let first_output = self.sizes.len() - self.plan.graph.outputs.len();
        let (buffer, start) = match self.plan.locations.get(operand.value.index()) {
            _ if operand.spec.numel() == 0 => {
                return Ok((Array { ptr: Ptr::NULL, spec: operand.spec.clone() }, Touch(0, 0..0, false)));
            }
            Some(&Some(Location::Arena(start))) => (0, start),
            Some(&Some(Location::Input(input))) if !written => (input.saturating_add(1), 0),
            Some(&Some(Location::Output(output))) => (output.saturating_add(first_output), 0),
            _ => return Err(Invalid(format!("{operand:?} has no place"))),
        };
        let start = operand.offset.saturating_mul(operand.spec.dtype.size()).saturating_add(start);
        let end = start.saturating_add(operand.spec.bytes());
        let aligned = start.is_multiple_of(if written { 16 } else { operand.spec.dtype.size() });
        ensure!(aligned && self.sizes.get(buffer).is_some_and(|&size| end <= size), "{operand:?} is out of place");
        let array = Array { ptr: Ptr::start(Base::Buffer(buffer)).plus(start), spec: operand.spec.clone() };
        Ok((array, Touch(buffer, start..end, written)))
    }

    fn writes_state(&self, node: &Node) -> bool {
        node.outputs.iter().any(|output| match self.plan.locations.get(output.value.index()) {
            Some(&Some(Location::Output(output))) => {
                self.plan.graph.outputs.get(output).is_some_and(|output| output.destination != Destination::Fresh)
            }
            _ => false,
        })
    }
}

/// Puts `stage` with the latest like it that it can get to, from stage `first` on, or else at the end.
fn place(stages: &mut Vec<Stage>, first: usize, stage: Stage) {
    let reachable = stages[first..].iter_mut().rev().take(REACH).take_while(|earlier| !earlier.conflicts(&stage));
    let mut alike = reachable.filter(|earlier| earlier.kernel() == stage.kernel());
    match alike.find(|earlier| earlier.tickets + stage.tickets <= TICKETS) {
        Some(earlier) => earlier.join(stage),
        None => stages.push(stage),
    }
}

pub fn lower(cuda: Cuda, plan: &Plan, manner: Manner) -> Result<Lowered> {
    let places = Places { plan, sizes: buffer_sizes(plan) };
    let (mut stages, mut steps, mut can_fail) = (Vec::new(), Vec::new(), false);
    let mut stops = Vec::<Stop>::new();
    for (step, node) in plan.graph.nodes.iter().enumerate() {
        node.op.check(&node.input_specs(), &node.output_specs())?;
        let read = node.inputs.iter().map(|x| places.find(x, false));
        let operands = read.chain(node.outputs.iter().map(|y| places.find(y, true)));
        let (arrays, mut touches): (Vec<Array>, Vec<Touch>) = operands.collect::<Result<_, _>>()?;
        let (inputs, outputs) = arrays.split_at(node.inputs.len());
        let mut recipe = Recipe::new(cuda.0.context.hardware, manner.deterministic, node.can_fail);
        if let Op::Collective(op) = &node.op {
            let parts = if op.phase == Phase::Start { &inputs[..op.parts.len()] } else { outputs };
            stops.push(Stop { stage: stages.len(), op: op.clone(), parts: parts.iter().map(|x| x.ptr).collect() });
        } else if outputs.iter().any(|output| output.numel() > 0) {
            recipe.op(&node.op, inputs, outputs).ok_or_else(|| no_kernel(&node.op))?;
        }

        let (raises, is_guarded) = (node.can_fail && recipe.can_fail, can_fail && places.writes_state(node));
        ensure!(!is_guarded || cuda.stops_after_failure(&node.op), "step {step} would write state after a failure");
        can_fail |= raises;
        touches.extend((raises || is_guarded).then_some(Touch(FLAG, 0..1, raises)));
        for hole in holes(&mut recipe.commands).filter(|hole| matches!(hole, Hole::Alarm(_))) {
            *hole = Hole::Alarm((raises || is_guarded).then_some(step));
        }
        steps.push((node.op.label(), recipe.rule));
        let Recipe { commands, scratch_bytes, tickets, .. } = recipe;
        let is_batch = manner.batched && matches!(commands[..], [Command::Launch(Launch { is_job: true, .. })]);
        let stage = Stage { commands, is_batch, touches, scratch_bytes, tickets };
        // No job moves past a stop.
        let open = stops.last().map_or(0, |stop| stop.stage);
        if is_batch { place(&mut stages, open, stage) } else { stages.push(stage) }
    }

    let scratch_bytes = stages.iter().map(|stage| stage.scratch_bytes).max().unwrap_or(0);
    let uses_tickets = stages.iter().any(|stage| stage.tickets > 0);
    let (mut groups, mut commands) = (Vec::new(), Vec::new());
    for stage in stages {
        let start = groups.len();
        groups.extend(stage.into_groups());
        commands.push(start..groups.len());
    }
    let (script, steps) = (Script::new(cuda.0, groups)?, can_fail.then(|| steps.into()));
    Ok(Lowered { manner, script, commands, stops, scratch_bytes, uses_tickets, steps })
}
