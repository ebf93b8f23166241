//! Joins neighbouring simple functions of `f64` into one step of machine code, whose values stay in registers:
//!
//! ```text
//! load x; a = x + 3; load w; b = a · w; c = exp(b)      =>      load x; load w; b = routine(x, w); c = exp(b)
//! ```
//!
//! The results keep their bits. A routine also reads rows that are repeated or lie apart in place, which saves their copy.

use std::ops::Range;

use sintered_ir::Spec;

use super::program::{Program, RunId, Step};
use crate::map::jit::doubles::{DoublesRoutine, Function, Sequence, Value};
use crate::map::loops::LoopNest;
use crate::map::uniform::Uniform;
use crate::simd::Isa;

pub(super) struct FusedSteps {
    pub routine: DoublesRoutine,
    /// The map's inputs that it reads in place, and then the runs that it reads and writes.
    pub operands: Vec<usize>,
    pub reads: Vec<RunId>,
    pub writes: Vec<RunId>,
}

/// A shorter row is not worth a turn of the routine's outer loop.
const LEAST_ROW: usize = 16;

/// What decides how a map's steps are fused.
#[derive(Clone, Copy)]
pub(in crate::map) struct Fusion<'a> {
    pub isa: Isa,
    pub uniform: &'a Uniform,
    pub loops: &'a LoopNest,
    /// The inputs, and then the outputs.
    pub specs: [&'a [Spec]; 2],
}

impl Fusion<'_> {
    /// Whether a routine reads this input where it lies. A dense one needs no copy anyway.
    fn reads_in_place(&self, input: usize) -> bool {
        let ([inputs, outputs], [down, across]) = (self.specs, self.loops.tile_strides(input));
        let columns = self.loops.columns().size;
        let is_dense = across == 1 && (down == columns || self.loops.rows().size == 1);
        let may_be_overwritten = outputs.contains(&inputs[input]);
        across <= 1 && columns >= LEAST_ROW && !is_dense && !may_be_overwritten
    }
}

/// A step that has machine code: its function, its arguments and its result.
fn simple(step: &Step) -> Option<(Function, [RunId; 4], RunId)> {
    match *step {
        Step::Apply { of_doubles: Some(function), arguments, to, .. } if function.is_simple() => {
            Some((function, arguments, to))
        }
        _ => None,
    }
}

impl Program {
    pub fn fuse_steps(&mut self, fusion: Fusion<'_>) {
        if let Some(wide) = &mut self.wide {
            wide.fuse_steps(fusion);
        }
        let mut groups = self.gather_simple_steps();
        // From the back, so that the earlier groups stay where they are.
        while let Some(group) = groups.pop() {
            if let Some(fused) = self.compile_group(fusion, group.clone()) {
                self.steps.splice(group, [Step::Fused(self.fused.len())]);
                self.fused.push(fused);
            }
        }
        let read: Vec<RunId> = self.steps.iter().flat_map(|step| step.reads(&self.fused)).copied().collect();
        self.splats.retain(|(_, run)| read.contains(run));
        self.steps.retain(|step| !matches!(step, Step::Load { to, .. } if !read.contains(to)));
        self.is_one_routine = self.fused.len() == 1
            && self.steps.iter().all(|step| match step {
                Step::Load { .. } | Step::Fused(_) => true,
                Step::Store { from, .. } | Step::Reduce { from, .. } => self.fused[0].writes.contains(from),
                Step::Apply { .. } | Step::CheckDivisors(_) => false,
            });
        self.assign_buffers();
    }

    /// Reorders the steps so that simple ones are neighbours, and says where each group of those then lies. A step that
    /// needs nothing from a group goes before it, and a store or a reduction of its values goes after it.
    fn gather_simple_steps(&mut self) -> Vec<Range<usize>> {
        let (mut order, mut groups) = (Vec::new(), Vec::new());
        let (mut group, mut postponed) = (Vec::new(), Vec::new());
        let mut end_group = |order: &mut Vec<Step>, group: &mut Vec<Step>, postponed: &mut Vec<Step>| {
            groups.push(order.len()..order.len() + group.len());
            order.append(group);
            order.append(postponed);
        };
        for step in std::mem::take(&mut self.steps) {
            let is_made_in_group = |run: &RunId| group.iter().any(|member: &Step| member.writes(&[]).contains(run));
            let needs_group = step.reads(&[]).iter().any(is_made_in_group);
            match step {
                _ if simple(&step).is_some() => group.push(step),
                _ if !needs_group => order.push(step),
                Step::Store { .. } | Step::Reduce { .. } => postponed.push(step),
                _ => {
                    end_group(&mut order, &mut group, &mut postponed);
                    order.push(step);
                }
            }
        }
        end_group(&mut order, &mut group, &mut postponed);
        self.steps = order;
        groups
    }

    /// `None` if these simple steps are better left as they are.
    fn compile_group(&self, fusion: Fusion<'_>, group: Range<usize>) -> Option<FusedSteps> {
        let members = || self.steps[group.clone()].iter().filter_map(simple);
        let made: Vec<RunId> = members().map(|(.., to)| to).collect();
        let splat_of = |run: RunId| self.splats.iter().find(|&&(_, splat)| splat == run).map(|&(var, _)| var);
        let operand_of = |run: RunId| {
            self.steps.iter().find_map(|step| match *step {
                Step::Load { input, to } if to == run && fusion.reads_in_place(input) => Some(input),
                _ => None,
            })
        };
        let mut inputs: Vec<RunId> = members().flat_map(|(_, arguments, _)| arguments).collect();
        inputs.retain(|run| splat_of(*run).is_none() && !made.contains(run));
        inputs.sort_unstable_by_key(|&run| (operand_of(run).is_none(), run));
        inputs.dedup();
        let operands: Vec<usize> = inputs.iter().filter_map(|&run| operand_of(run)).collect();

        let value = |run: RunId| {
            let position = |runs: &[RunId]| runs.iter().position(|&other| other == run);
            let is_repeated = operand_of(run).is_some_and(|input| fusion.loops.tile_strides(input)[1] == 0);
            match (position(&made), position(&inputs)) {
                (Some(step), _) => Value::Step(step),
                (_, Some(array)) if is_repeated => Value::RowInput(array),
                (_, Some(array)) => Value::Input(array),
                _ => Value::Uniform(fusion.uniform.position(splat_of(run).expect("no other run is left"))),
            }
        };
        let steps: Vec<_> = members().map(|(function, arguments, _)| (function, arguments.map(value))).collect();
        let reads_a_splat = members().any(|(_, arguments, _)| arguments.iter().any(|&run| splat_of(run).is_some()));
        let saves_a_buffer = made.len() > 1 || reads_a_splat || !operands.is_empty();
        if !saves_a_buffer {
            return None;
        }
        let is_read_later = |run| self.steps[group.end..].iter().any(|step| step.reads(&self.fused).contains(run));
        let stored: Vec<usize> = (0..made.len()).filter(|&step| is_read_later(&made[step])).collect();
        let writes = stored.iter().map(|&step| made[step]).collect();
        let routine = DoublesRoutine::new(fusion.isa, Sequence { inputs: inputs.len(), steps, stored })?;
        Some(FusedSteps { routine, reads: inputs.split_off(operands.len()), operands, writes })
    }
}
