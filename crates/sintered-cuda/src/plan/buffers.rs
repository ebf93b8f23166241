//! The buffers of a plan. Commands refer to memory as a buffer's number and an offset, so that they can be written
//! before any address is known.

use sintered_ir::graph::{Destination, Operand};
use sintered_ir::plan::{Location, Plan};
use sintered_ir::{Invalid, ensure};

use crate::recipe::{Array, Base, Ptr, SCRATCH_ALIGNMENT, VECTOR_BYTES};

/// The number of the arena, which holds all intermediate values.
pub const ARENA: usize = 0;

#[derive(Clone, Copy, PartialEq)]
pub enum BufferRole {
    /// The arena, which the caller does not supply.
    Arena,
    /// An input that is only read.
    Input,
    /// An output that is a parameter or other state. It holds the old value when the call starts.
    State,
    /// An output that is a new tensor, such as the loss.
    Result,
}

#[derive(Clone, Copy)]
pub struct BufferInfo {
    pub role: BufferRole,
    pub bytes: usize,
}

/// Numbers a plan's buffers: the arena, then the inputs that are only read, and then the outputs.
pub struct BufferTable {
    pub all: Vec<BufferInfo>,
    first_output: usize,
}

impl BufferTable {
    pub fn new(plan: &Plan) -> Self {
        let graph = &plan.graph;
        let mut all = vec![BufferInfo { role: BufferRole::Arena, bytes: plan.arena_bytes }];
        for input in plan.read_only_inputs() {
            all.push(BufferInfo { role: BufferRole::Input, bytes: graph[graph.inputs[input]].bytes() });
        }
        let first_output = all.len();
        for output in &graph.outputs {
            let role = if output.destination == Destination::Fresh { BufferRole::Result } else { BufferRole::State };
            all.push(BufferInfo { role, bytes: output.operand.spec.bytes() });
        }
        Self { all, first_output }
    }

    /// The room that a buffer takes in the workspace, so that the next one is aligned.
    pub fn padded_bytes(&self, buffer: usize) -> usize {
        self.all[buffer].bytes.next_multiple_of(SCRATCH_ALIGNMENT)
    }

    /// Whether an operand is a parameter or other state.
    pub fn is_state(&self, plan: &Plan, operand: &Operand) -> bool {
        let role = |(buffer, _)| self.all.get(buffer).map(|info: &BufferInfo| info.role);
        self.value_start(plan, operand).and_then(role) == Some(BufferRole::State)
    }

    /// Where an operand is. This checks that it lies within its buffer, which is what makes launching kernels sound.
    pub fn locate(&self, plan: &Plan, operand: &Operand, is_written: bool) -> Result<Array, Invalid> {
        let spec = operand.spec.clone();
        if spec.numel() == 0 {
            return Ok(Array { ptr: Ptr::NULL, spec });
        }
        let Some((buffer, value_start)) = self.value_start(plan, operand) else {
            return Err(Invalid(format!("{operand:?} has no place")));
        };
        let start = operand.offset.saturating_mul(spec.dtype.size()).saturating_add(value_start);
        let end = start.saturating_add(spec.bytes());
        let info = self.all.get(buffer);
        let is_within = info.is_some_and(|info| end <= info.bytes);
        let writes_an_input = is_written && info.is_some_and(|info| info.role == BufferRole::Input);
        let is_aligned = start.is_multiple_of(if is_written { VECTOR_BYTES } else { spec.dtype.size() });
        ensure!(is_within && is_aligned && !writes_an_input, "{operand:?} is out of place");
        Ok(Array { ptr: Ptr::start(Base::Buffer(buffer)).plus(start), spec })
    }

    /// The buffer that holds an operand's value, and the byte at which the value starts.
    fn value_start(&self, plan: &Plan, operand: &Operand) -> Option<(usize, usize)> {
        Some(match (*plan.locations.get(operand.value.index())?)? {
            Location::Arena(start) => (ARENA, start),
            Location::Input(input) => (input.saturating_add(ARENA + 1), 0),
            Location::Output(output) => (output.saturating_add(self.first_output), 0),
        })
    }
}
