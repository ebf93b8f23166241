//! Machine code for a sequence of simple functions of `f64`, over rows. It gives the bits that
//! [`lanewise`](crate::map::lanewise) gives for one function at a time, so it fuses no multiply-add.
//!
//! Loads, stores and masks treat each `f64` as two lanes of 32 bits. So these routines have the loops of the others.

use std::cell::RefCell;
use std::sync::Arc;

use sintered_ir::DType;
use sintered_ir::expr::{Binary, Unary};
use smallvec::SmallVec;

use super::record::{MAX_NODES, NodeOp, Recorder, VectorNode};
use super::routine::{Routine, RoutineSource, RowPointer};
use super::x86::{self, VectorOp};
use crate::map::view::TileView;
use crate::simd::Isa;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::map) enum Function {
    Unary(Unary),
    Binary(Binary),
    /// The third argument where the first two compare so, and the fourth elsewhere.
    SelectWhere(Binary),
    /// The second argument if the first, a uniform `bool`, is true, and otherwise the third.
    SelectIf,
}

impl Function {
    /// Whether it has machine code, for `f64` arguments.
    pub fn is_simple(self) -> bool {
        use {Binary::*, Unary::*};
        matches!(
            self,
            Self::Unary(Neg | Abs | Relu | Sqrt | Floor | Ceil | Round | Trunc)
                | Self::Binary(Add | Sub | Mul | Div | Max | Min)
                | Self::SelectWhere(Lt | Le | Eq | Ne)
                | Self::SelectIf
        )
    }
}

/// Where an argument comes from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::map) enum Value {
    /// Its position among the call's uniform values.
    Uniform(usize),
    /// The number of an array that is read.
    Input(usize),
    /// The same, if each of its rows is one value.
    RowInput(usize),
    /// The number of an earlier step.
    Step(usize),
}

/// Simple functions, each with its arguments. One that has fewer than four ignores the last ones.
#[derive(PartialEq, Eq, Hash)]
pub(in crate::map) struct Sequence {
    pub inputs: usize,
    pub steps: Vec<(Function, [Value; 4])>,
    /// The step whose values go to each array that is written.
    pub stored: Vec<usize>,
}

impl Sequence {
    pub(super) fn arrays(&self) -> usize {
        self.inputs + self.stored.len()
    }
}

pub(in crate::map) struct DoublesRoutine {
    routine: Arc<Routine>,
}

impl DoublesRoutine {
    /// `None` if there is no machine code for this processor or system.
    pub fn new(isa: Isa, sequence: Sequence) -> Option<Self> {
        let lanes = super::lanes_of_machine_code(isa)?;
        Some(Self { routine: Routine::of(RoutineSource::Doubles { lanes, sequence })? })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.routine.scratch * size_of::<f32>()
    }

    /// # Safety
    /// `arrays` must be the sequence's inputs and then those that it writes, each valid for `size`. One that is written
    /// must overlap no other, unless it is exactly an input. `uniforms` must have all that it reads, and `scratch` its
    /// [`Self::scratch_bytes`].
    #[inline]
    pub unsafe fn run(
        &self,
        arrays: impl Iterator<Item = TileView>,
        uniforms: &[f64],
        size: [usize; 2],
        scratch: *mut u8,
    ) {
        let mut streams = SmallVec::<[RowPointer; 40]>::new();
        streams.extend(arrays.map(|view| RowPointer { start: view.start, step: view.strides[0] * size_of::<f64>() }));
        // SAFETY: the caller's promise.
        unsafe {
            self.routine.run(&mut streams, bytemuck::cast_slice(uniforms), [size[0], 2 * size[1]], scratch.cast())
        }
    }
}

/// What the sequence does to each vector, in order. `None` if that is too long.
pub(super) fn record(sequence: &Sequence) -> Option<Vec<VectorNode>> {
    let nodes = RefCell::default();
    let (recorder, mut results) = (Recorder(&nodes), Vec::new());
    for &(function, arguments) in &sequence.steps {
        let arguments = arguments.map(|value| match value {
            Value::Uniform(position) => recorder.node(NodeOp::UniformDouble(position), &[]),
            Value::Input(array) => recorder.node(NodeOp::Load(array, DType::F32), &[]),
            Value::RowInput(array) => recorder.node(NodeOp::LoadOne(array, DType::F64), &[]),
            Value::Step(earlier) => results[earlier],
        });
        results.push(record_function(recorder, function, arguments));
        if nodes.borrow().len() > MAX_NODES {
            return None;
        }
    }
    // Every load comes before every store, so an array may be written over one that is read.
    for (array, &step) in (sequence.inputs..).zip(&sequence.stored) {
        recorder.node(NodeOp::Store(array, DType::F32), &[results[step]]);
    }
    Some(nodes.take())
}

fn record_function(recorder: Recorder<'_>, function: Function, [a, b, yes, no]: [usize; 4]) -> usize {
    const SIGN: u64 = 1 << 63;
    let constant = |bits: u64| recorder.node(NodeOp::ConstantDouble(bits), &[]);
    let unary = |instruction: VectorOp| recorder.node(NodeOp::Unary(instruction.of_doubles()), &[a]);
    let binary = |instruction: VectorOp| recorder.node(NodeOp::Binary(instruction.of_doubles()), &[a, b]);
    let select =
        |how: VectorOp, arguments: [usize; 4]| recorder.node(NodeOp::SelectWhere(how.of_doubles()), &arguments);
    let unless_a_is_nan = |chosen: usize| select(x86::NOT_EQUAL, [a, a, a, chosen]);
    match function {
        Function::Unary(Unary::Neg) => recorder.node(NodeOp::Binary(x86::XOR), &[a, constant(SIGN)]),
        Function::Unary(Unary::Abs) => recorder.node(NodeOp::Binary(x86::AND), &[a, constant(!SIGN)]),
        Function::Unary(Unary::Relu) => select(x86::LESS, [a, constant(0), constant(0), a]),
        Function::Unary(Unary::Sqrt) => unary(x86::SQRT),
        Function::Unary(Unary::Floor) => unary(x86::FLOOR),
        Function::Unary(Unary::Ceil) => unary(x86::CEIL),
        Function::Unary(Unary::Round) => unary(x86::ROUND),
        Function::Unary(Unary::Trunc) => unary(x86::TRUNC),
        Function::Binary(Binary::Add) => binary(x86::ADD),
        Function::Binary(Binary::Sub) => binary(x86::SUB),
        Function::Binary(Binary::Mul) => binary(x86::MUL),
        Function::Binary(Binary::Div) => binary(x86::DIV),
        Function::Binary(Binary::Max) => unless_a_is_nan(select(x86::LESS_OR_EQUAL, [b, a, a, b])),
        Function::Binary(Binary::Min) => unless_a_is_nan(select(x86::LESS_OR_EQUAL, [a, b, a, b])),
        Function::SelectWhere(Binary::Lt) => select(x86::LESS, [a, b, yes, no]),
        Function::SelectWhere(Binary::Le) => select(x86::LESS_OR_EQUAL, [a, b, yes, no]),
        Function::SelectWhere(Binary::Eq) => select(x86::EQUAL, [a, b, yes, no]),
        Function::SelectWhere(Binary::Ne) => select(x86::NOT_EQUAL, [a, b, yes, no]),
        Function::SelectIf => {
            // A `bool` is held as an integer, of which the low half is enough. It is compared in lanes of 32 bits.
            let NodeOp::UniformDouble(position) = recorder.0.borrow()[a].op else { unreachable!("it is uniform") };
            let (condition, zero) = (recorder.node(NodeOp::Uniform(2 * position), &[]), constant(0));
            let [if_true, if_false] = [b, yes];
            recorder.node(NodeOp::SelectWhere(x86::INT_EQUAL), &[condition, zero, if_false, if_true])
        }
        _ => unreachable!("a sequence has only simple functions"),
    }
}
