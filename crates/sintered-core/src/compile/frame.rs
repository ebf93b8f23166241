//! Runs one call of a plan: it locks the state, gathers the inputs, runs the program, and commits the new state.
//!
//! A call that fails must change nothing. So a cell's memory is overwritten only if nobody else holds it, and the plan
//! does that only after every op that can fail. Any other new value goes to new memory, which replaces the old value
//! only on success.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use sintered_ir::{DType, Spec};

use super::cached_plan::CachedPlan;
use super::guards::GuardFailure;
use super::program::move_to_devices;
use super::traced::{PlanInput, StateEffect};
use crate::container::Flat;
use crate::context::ThreadContext;
use crate::custom_op::{CustomOpCall, RunningPlan};
use crate::error::InOp;
use crate::state::CellGuard;
use crate::trace::Precondition;
use crate::{Device, Generator, Result, Tensor};

/// The working lists of one call. Each thread keeps its frames in a pool, so that a warm call allocates only its
/// results.
#[derive(Default)]
pub(super) struct CallFrame {
    /// The function's argument. Its tensors are followed by the update condition, if there is one, and then by the
    /// captured values that vary from call to call.
    pub arguments: Flat,
    pub results: Flat,
    /// The users' ops that this call's own trace applied, if it was traced.
    pub custom_ops: Vec<CustomOpCall>,
    /// Room for the plans that the cache tries.
    pub candidates: Vec<Arc<CachedPlan>>,
    /// Whether to wait for a GPU, so that a kernel's failure is reported by this call.
    pub waits_for_errors: bool,
    /// One for each of the plan's `states`.
    cells: Vec<LockedCell>,
    inputs: Vec<Option<Tensor>>,
    /// For each of the plan's `random_uses`: the generator, and the first block that this call took from it.
    reserved_blocks: Vec<(Generator, u64)>,
    /// For each of the plan's `random_uses`: the seed and the counter. Unlike the rest, these tensors are reused by
    /// later calls.
    random_keys: Vec<Tensor>,
}

struct LockedCell {
    guard: CellGuard,
    /// New memory for the cell's new value, if the old memory cannot be overwritten.
    replacement: Option<Tensor>,
}

thread_local! {
    static POOL: RefCell<Vec<CallFrame>> = const { RefCell::new(Vec::new()) };
}

/// A frame that is emptied and returned to the pool when it is dropped. That releases its locks, also after a panic.
pub(super) struct PooledFrame(Option<CallFrame>);

impl Deref for PooledFrame {
    type Target = CallFrame;

    fn deref(&self) -> &CallFrame {
        self.0.as_ref().expect("the frame is held until the drop")
    }
}

impl DerefMut for PooledFrame {
    fn deref_mut(&mut self) -> &mut CallFrame {
        self.0.as_mut().expect("the frame is held until the drop")
    }
}

impl Drop for PooledFrame {
    fn drop(&mut self) {
        self.inputs.clear();
        self.cells.clear();
        self.reserved_blocks.clear();
        self.custom_ops.clear();
        self.arguments.clear();
        self.results.clear();
        POOL.with_borrow_mut(|pool| pool.extend(self.0.take()));
    }
}

impl CallFrame {
    pub fn from_pool() -> PooledFrame {
        PooledFrame(Some(POOL.with_borrow_mut(Vec::pop).unwrap_or_default()))
    }

    /// Locks the plan's cells, and checks that each holds what the trace found there. If one does not, none stays
    /// locked.
    pub fn lock_state(&mut self, plan: &CachedPlan) -> Result<(), GuardFailure> {
        for state in &plan.states {
            let guard = state.cell.lock(state.effect != StateEffect::OnlyReads);
            if !state.precondition.is_met_by(guard.value()) {
                self.unlock_state();
                return Err(GuardFailure::State {
                    was: state.precondition.clone(),
                    is: Precondition::of(guard.value()),
                });
            }
            self.cells.push(LockedCell { guard, replacement: None });
        }
        Ok(())
    }

    pub fn unlock_state(&mut self) {
        self.cells.clear();
    }

    /// Runs a plan whose state is locked, leaves its results in the frame, and unlocks the state.
    pub fn run(&mut self, plan: &CachedPlan) -> Result<()> {
        let outcome = if plan.custom_ops.is_empty() {
            self.execute(plan)
        } else {
            let pairs = plan.custom_ops.iter().zip(self.custom_ops.drain(..));
            let replaced = pairs.map(|(old, new)| [old.clone(), new]).collect();
            let mut running = Some(RunningPlan { locked: plan.state_ids.clone(), replaced });
            ThreadContext::with(|context| context.running_plan.scope(&mut running, || self.execute(plan)))
        };
        if let Err(error) = &outcome {
            plan.program.abandon_collectives(error);
            for ((generator, first), &(_, blocks)) in self.reserved_blocks.iter().zip(&plan.random_uses).rev() {
                generator.give_back(*first, blocks);
            }
        }
        self.inputs.clear();
        self.unlock_state();
        outcome
    }

    fn execute(&mut self, plan: &CachedPlan) -> Result<()> {
        self.reserve_random_numbers(plan)?;
        self.gather_inputs(plan)?;
        // These handles keep the plan from overwriting any old value that the backward pass needs, so they are taken
        // first.
        let saved_inputs = plan.backward.as_ref().map(|backward| backward.save_inputs(|input| self.fetch(input)));
        self.allocate_outputs(plan)?;

        let written_cells = self.cells.iter_mut().zip(&plan.states).filter(|(_, state)| state.effect.is_output());
        let state_outputs =
            written_cells.filter_map(|(cell, _)| cell.replacement.as_mut().or_else(|| cell.guard.value_mut()));
        plan.program.main.run(&self.inputs, state_outputs.chain(&mut self.results.tensors))?;
        if !plan.program.device.is_cpu() && self.must_wait_for_device(plan) {
            plan.program.main.wait()?;
        }
        plan.program.views.restore(&self.inputs, &mut self.results.tensors)?;
        move_to_devices(&mut self.results.tensors, &plan.result_devices)?;
        self.commit_state(plan);

        let saved_values = self.results.tensors.drain(plan.result_devices.len()..);
        let call =
            plan.backward.as_ref().zip(saved_inputs).map(|(backward, inputs)| backward.for_call(inputs, saved_values));
        plan.result_edges.attach(&self.arguments.tensors, &mut self.results.tensors, call);
        self.results.words.extend(&plan.result_structure);
        Ok(())
    }

    /// Advances each generator by the blocks that the call uses, and writes the key from which the plan computes them.
    fn reserve_random_numbers(&mut self, plan: &CachedPlan) -> Result<()> {
        for (index, (generator, blocks)) in plan.random_uses.iter().enumerate() {
            // An earlier call's backward pass may still hold the old key.
            let is_reusable = self.random_keys.get_mut(index).is_some_and(|key| key.memory_mut().is_some());
            if !is_reusable {
                let spec = Spec::contiguous(DType::I64, &[2]).in_op("compile")?;
                self.random_keys.truncate(index);
                self.random_keys.push(Tensor::allocate(spec, Device::cpu()).in_op("compile")?);
            }
            let generator = generator.clone().unwrap_or_else(Generator::current);
            let key @ [_seed, first_block] = generator.reserve(*blocks);
            self.reserved_blocks.push((generator, first_block));
            let memory = self.random_keys[index].memory_mut().and_then(|key| key.host_mut());
            memory.expect("the key is ours alone")[..size_of_val(&key)].copy_from_slice(bytemuck::cast_slice(&key));
        }
        Ok(())
    }

    fn gather_inputs(&mut self, plan: &CachedPlan) -> Result<()> {
        // An argument has no memory if it is a placeholder that escaped from some trace.
        self.arguments.tensors.iter().try_for_each(|x| x.memory().map(drop)).in_op("compile")?;
        for input in &plan.inputs {
            self.inputs.push(input.as_ref().and_then(|input| self.fetch(input)));
        }
        let version = |input: usize| match plan.inputs[input] {
            Some(PlanInput::State(state)) => plan.states[state].cell.version(),
            _ => 0,
        };
        plan.program.hoisted.append_results(&mut self.inputs, &version)
    }

    fn fetch(&self, input: &PlanInput) -> Option<Tensor> {
        match input {
            PlanInput::Argument(index) => Some(self.arguments.tensors[*index].detach()),
            PlanInput::State(state) => self.cells[*state].guard.value().cloned(),
            PlanInput::Constant(x) => Some(x.clone()),
            PlanInput::RandomKey(index) => Some(self.random_keys[*index].clone()),
        }
    }

    /// Finds memory that nobody else holds for each cell's new value, and allocates the results and the saved values.
    fn allocate_outputs(&mut self, plan: &CachedPlan) -> Result<()> {
        let mut state_outputs = 0;
        for (cell, state) in self.cells.iter_mut().zip(&plan.states) {
            match &state.effect {
                StateEffect::OnlyReads | StateEffect::Clears => continue,
                StateEffect::UpdatesInPlace => {
                    // This is copy-on-write: whoever else holds the old value keeps it.
                    let value = cell.guard.value_mut().expect("the guard found a value");
                    if value.memory_mut().is_none() {
                        *value = value.try_duplicate()?;
                    }
                }
                StateEffect::Stores(meta) => {
                    let can_overwrite =
                        cell.guard.value_mut().is_some_and(|old| meta.matches(old) && old.memory_mut().is_some());
                    if !can_overwrite {
                        cell.replacement = Some(Tensor::allocate(meta.spec.clone(), meta.device).in_op("compile")?);
                    }
                }
            }
            state_outputs += 1;
        }
        plan.program.allocate_outputs(state_outputs, &mut self.results.tensors)
    }

    /// Whether the host has to know that the GPU's kernels succeeded before it goes on.
    ///
    /// After a failure, a GPU skips its own later writes. But it cannot stop the host from replacing a cell's value, or
    /// from running a backward pass on invalid values.
    fn must_wait_for_device(&self, plan: &CachedPlan) -> bool {
        let host_changes_state = || {
            self.cells.iter().zip(&plan.states).any(|(cell, state)| {
                let clears_a_value = state.effect == StateEffect::Clears && cell.guard.value().is_some();
                cell.replacement.is_some() || clears_a_value
            })
        };
        self.waits_for_errors || plan.backward.is_some() || host_changes_state()
    }

    /// Stores the new values that were not written in place, and empties the cells that the function clears.
    fn commit_state(&mut self, plan: &CachedPlan) {
        for (cell, state) in self.cells.iter_mut().zip(&plan.states) {
            if cell.replacement.is_some() || state.effect == StateEffect::Clears {
                cell.guard.set(cell.replacement.take());
            }
        }
    }
}
