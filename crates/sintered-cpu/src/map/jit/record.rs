//! Runs bytecode on stand-ins for vectors, and so records which instructions it takes for one vector of elements.
//!
//! The opcodes and the elementary functions are the interpreter's own, so both give the same bits.

use std::cell::RefCell;

use sintered_ir::DType;

use super::key::{OperandRole, RoutineKey};
use super::x86::{self, Shift, VectorOp};
use crate::map::opcode::{self, Opcode};
use crate::simd::{Splat, Vector, math};

/// Longer code would not stay in the processor's instruction cache.
pub(super) const MAX_NODES: usize = 1024;
const MANTISSA_BITS: u8 = 23;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NodeOp {
    Constant(u32),
    Uniform(usize),
    ConstantDouble(u64),
    UniformDouble(usize),
    /// These four name a stream. The first and third convert between lanes and a dtype, whose bits are at the low end of
    /// a lane unless it is `f16`.
    Load(usize, DType),
    LoadOne(usize, DType),
    Store(usize, DType),
    AddToRow(usize),
    Unary(VectorOp),
    Binary(VectorOp),
    /// Shifts by so many bits.
    Shift(Shift, u8),
    MulAdd {
        negated: bool,
    },
    Compare(VectorOp),
    /// Of a mask, and the values where it is set and where it is not.
    Select,
    /// A comparison of the first two arguments, and a [`NodeOp::Select`] by it between the others.
    SelectWhere(VectorOp),
}

impl NodeOp {
    /// Whether it is the same throughout a call, and so needs no register between its uses.
    pub fn is_scalar(self) -> bool {
        matches!(self, Self::Constant(_) | Self::Uniform(_) | Self::ConstantDouble(_) | Self::UniformDouble(_))
    }

    pub fn is_effect(self) -> bool {
        matches!(self, Self::Store(..) | Self::AddToRow(_))
    }
}

/// One vector instruction, before it has registers.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct VectorNode {
    pub op: NodeOp,
    arguments: [usize; 4],
    argument_count: usize,
}

impl VectorNode {
    /// The earlier nodes that it reads.
    pub fn arguments(&self) -> &[usize] {
        &self.arguments[..self.argument_count]
    }
}

/// Stands in for an instruction set.
#[derive(Clone, Copy)]
pub(super) struct Recorder<'a>(pub &'a RefCell<Vec<VectorNode>>);

/// Stands in for a vector: the node that computes it.
#[derive(Clone, Copy)]
pub(super) struct RecordedVector<'a> {
    recorder: Recorder<'a>,
    id: usize,
}

impl<'a> Recorder<'a> {
    /// An equal node is used again, which removes common subexpressions. There are few enough to search.
    #[inline(never)]
    pub fn node(self, op: NodeOp, arguments: &[usize]) -> usize {
        let mut node = VectorNode { op, arguments: [0; 4], argument_count: arguments.len() };
        node.arguments[..arguments.len()].copy_from_slice(arguments);
        let mut nodes = self.0.borrow_mut();
        let id = nodes.iter().position(|known| *known == node).unwrap_or(nodes.len());
        if id == nodes.len() {
            nodes.push(node);
        }
        id
    }

    fn push(self, op: NodeOp, arguments: &[usize]) -> RecordedVector<'a> {
        RecordedVector { recorder: self, id: self.node(op, arguments) }
    }
}

/// What each of the bytecode's cells holds so far.
struct CellValues<'a> {
    recorder: Recorder<'a>,
    key: &'a RoutineKey,
    /// The values that have been stored, oldest first.
    stored: Vec<(usize, RecordedVector<'a>)>,
}

impl<'a> CellValues<'a> {
    /// The number of an operand's stream, and its role.
    fn stream(&self, cell: usize) -> Option<(usize, OperandRole)> {
        let stream = self.key.streams.iter().position(|&(operand, _)| operand == cell)?;
        Some((stream, self.key.streams[stream].1))
    }

    /// An input is loaded where the code first reads it, which is before any store that may overwrite it.
    #[inline(never)]
    fn read(&self, cell: usize) -> RecordedVector<'a> {
        if let Some(&(_, value)) = self.stored.iter().rfind(|&&(stored, _)| stored == cell) {
            return value;
        }
        let s = self.recorder;
        match self.stream(cell) {
            Some((stream, OperandRole::Dense(dtype))) => {
                let loaded = s.push(NodeOp::Load(stream, dtype), &[]);
                match dtype {
                    DType::BF16 => s.push(NodeOp::Shift(Shift::Left, 16), &[loaded.id]),
                    DType::Bool => loaded.int_to_float().ne(s.zero()),
                    _ => loaded,
                }
            }
            Some((stream, OperandRole::Row(dtype))) => {
                let repeated = s.push(NodeOp::LoadOne(stream, dtype), &[]);
                match dtype {
                    DType::BF16 => s.push(NodeOp::Shift(Shift::Left, 16), &[repeated.id]),
                    DType::F16 => s.push(NodeOp::Unary(x86::MOVE_HALVES[0]), &[repeated.id]),
                    _ => repeated,
                }
            }
            Some(_) => unreachable!("a sum's values are stored before they are read"),
            None => s.push(NodeOp::Uniform(cell - self.key.operands), &[]),
        }
    }

    fn write(&mut self, cell: usize, value: RecordedVector<'a>) {
        self.stored.push((cell, value));
        let s = self.recorder;
        if let Some((stream, OperandRole::Dense(dtype))) = self.stream(cell) {
            let bits = match dtype {
                DType::BF16 => s.push(NodeOp::Shift(Shift::RightKeepingSign, 16), &[math::round_to_bf16(s, value).id]),
                DType::Bool => value.and(s.bits(1)),
                _ => value,
            };
            s.push(NodeOp::Store(stream, dtype), &[bits.id]);
        }
    }
}

/// What the bytecode does to each vector, in order. `None` if it has an opcode that only the interpreter runs, or is too long.
pub(super) fn record(key: &RoutineKey) -> Option<Vec<VectorNode>> {
    let nodes = RefCell::default();
    let s = Recorder(&nodes);
    let mut cells = CellValues { recorder: s, key, stored: Vec::new() };
    let mut x = s.zero();
    for code in &key.code {
        if nodes.borrow().len() > MAX_NODES {
            return None;
        }
        if let Some(cell) = code.load() {
            x = cells.read(cell);
        }
        macro_rules! cell {
            (uniform) => {
                cell!(0)
            };
            ($which:literal) => {
                cells.read(code.cell($which))
            };
        }
        macro_rules! each {
            (|$x:ident $(, $cell:ident @ $which:tt)*| $body:expr) => {{
                let ($x, $($cell,)*) = (x, $(cell!($which),)*);
                x = $body;
            }};
        }
        opcode::simple!(s, code.opcode, each, other => opcode::elementary!(s, other, each, _ => return None));
        if let Some(cell) = code.store() {
            cells.write(cell, x);
        }
    }
    let first_sum = key.streams.len() - key.reduced_cells.len();
    for (stream, &cell) in (first_sum..).zip(&key.reduced_cells) {
        let term = cells.read(cell);
        if key.streams[stream].1 == OperandRole::RowSum {
            s.push(NodeOp::AddToRow(stream), &[term.id]);
        } else {
            let sum = s.push(NodeOp::Load(stream, DType::F32), &[]) + term;
            s.push(NodeOp::Store(stream, DType::F32), &[sum.id]);
        }
    }
    Some(nodes.take()).filter(|nodes| nodes.len() <= MAX_NODES)
}

impl<'a> Splat for Recorder<'a> {
    type V = RecordedVector<'a>;

    fn splat(self, x: f32) -> RecordedVector<'a> {
        self.push(NodeOp::Constant(x.to_bits()), &[])
    }
}

macro_rules! recorded {
    ($($name:ident($($argument:ident),*) => $op:expr,)*) => {
        $(#[inline(never)]
        fn $name(self $(, $argument: Self)*) -> Self {
            self.recorder.push($op, &[self.id $(, $argument.id)*])
        })*
    };
}

macro_rules! operators {
    ($($operator:ident $method:ident => $instruction:ident,)*) => {
        $(impl std::ops::$operator for RecordedVector<'_> {
            type Output = Self;

            recorded! { $method(b) => NodeOp::Binary(x86::$instruction), }
        })*
    };
}

operators! { Add add => ADD, Sub sub => SUB, Mul mul => MUL, Div div => DIV, }

impl Vector for RecordedVector<'_> {
    recorded! {
        mul_add(b, c) => NodeOp::MulAdd { negated: false },
        neg_mul_add(b, c) => NodeOp::MulAdd { negated: true },
        max(b) => NodeOp::Binary(x86::MAX),
        min(b) => NodeOp::Binary(x86::MIN),
        sqrt() => NodeOp::Unary(x86::SQRT),
        round() => NodeOp::Unary(x86::ROUND),
        floor() => NodeOp::Unary(x86::FLOOR),
        ceil() => NodeOp::Unary(x86::CEIL),
        trunc() => NodeOp::Unary(x86::TRUNC),
        eq(b) => NodeOp::Compare(x86::EQUAL),
        ne(b) => NodeOp::Compare(x86::NOT_EQUAL),
        lt(b) => NodeOp::Compare(x86::LESS),
        le(b) => NodeOp::Compare(x86::LESS_OR_EQUAL),
        and(b) => NodeOp::Binary(x86::AND),
        or(b) => NodeOp::Binary(x86::OR),
        xor(b) => NodeOp::Binary(x86::XOR),
        int_add(b) => NodeOp::Binary(x86::INT_ADD),
        int_sub(b) => NodeOp::Binary(x86::INT_SUB),
        int_eq(b) => NodeOp::Compare(x86::INT_EQUAL),
        int_to_exponent() => NodeOp::Shift(Shift::Left, MANTISSA_BITS),
        exponent_to_int() => NodeOp::Shift(Shift::RightKeepingSign, MANTISSA_BITS),
        int_to_float() => NodeOp::Unary(x86::INT_TO_FLOAT),
    }

    /// Comparing again takes no more than turning a vector into a mask register.
    fn select(self, yes: Self, no: Self) -> Self {
        let nodes = self.recorder.0.borrow();
        let mask = nodes[self.id];
        let varies = mask.arguments().iter().any(|&id| !nodes[id].op.is_scalar());
        drop(nodes);
        match (mask.op, mask.arguments()) {
            (NodeOp::Compare(how), &[a, b]) if varies => {
                self.recorder.push(NodeOp::SelectWhere(how), &[a, b, yes.id, no.id])
            }
            _ => self.recorder.push(NodeOp::Select, &[self.id, yes.id, no.id]),
        }
    }
}
