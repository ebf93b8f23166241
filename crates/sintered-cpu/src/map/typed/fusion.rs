//! Joins neighbouring simple functions of `f64` into one step of machine code, whose values stay in registers:
//!
//! ```text
//! load x; a = x + 3; load w; b = a · w; c = exp(b)      =>      load x; load w; b = routine(x, w); c = exp(b)
//! ```
//!
//! The results keep their bits.

use std::ops::Range;

use super::program::{Program, RunId, Step};
use crate::map::jit::doubles::{DoublesRoutine, Function, Sequence, Value};
use crate::map::uniform::Uniform;
use crate::simd::Isa;

pub(super) struct FusedSteps {
    pub routine: DoublesRoutine,
    pub reads: Vec<RunId>,
    pub writes: Vec<RunId>,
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
    pub(super) fn fuse_steps(&mut self, isa: Isa, uniform: &Uniform) {
        let mut groups = self.gather_simple_steps();
        // From the back, so that the earlier groups stay where they are.
        while let Some(group) = groups.pop() {
            if let Some(fused) = self.compile_group(isa, uniform, group.clone()) {
                self.steps.splice(group, [Step::Fused(self.fused.len())]);
                self.fused.push(fused);
            }
        }
        let mut splats = std::mem::take(&mut self.splats);
        splats.retain(|(_, run)| self.steps.iter().any(|step| step.reads(&self.fused).contains(run)));
        self.splats = splats;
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
    fn compile_group(&self, isa: Isa, uniform: &Uniform, group: Range<usize>) -> Option<FusedSteps> {
        let (mut sequence, mut reads, mut made) = (Sequence::default(), Vec::new(), Vec::new());
        for (function, arguments, to) in self.steps[group.clone()].iter().filter_map(simple) {
            let values = arguments.map(|run| {
                if let Some(&(var, _)) = self.splats.iter().find(|&&(_, splat)| splat == run) {
                    return Value::Uniform(uniform.position(var));
                }
                if let Some(step) = made.iter().position(|&result| result == run) {
                    return Value::Step(step);
                }
                if !reads.contains(&run) {
                    reads.push(run);
                }
                Value::Input(reads.iter().take_while(|&&earlier| earlier != run).count())
            });
            sequence.steps.push((function, values));
            made.push(to);
        }
        let is_uniform = |value: &Value| matches!(value, Value::Uniform(_));
        let saves_a_buffer = made.len() > 1 || sequence.steps.iter().any(|(_, values)| values.iter().any(is_uniform));
        if !saves_a_buffer {
            return None;
        }
        let is_read_later = |run| self.steps[group.end..].iter().any(|step| step.reads(&self.fused).contains(run));
        sequence.inputs = reads.len();
        sequence.stored = (0..made.len()).filter(|&step| is_read_later(&made[step])).collect();
        let writes = sequence.stored.iter().map(|&step| made[step]).collect();
        Some(FusedSteps { routine: DoublesRoutine::new(isa, sequence)?, reads, writes })
    }
}
