//! Runs a program on stand-ins for vectors, and so learns which instructions it takes for one vector of elements.
//!
//! The opcodes and the elementary functions are the interpreter's own, so both give the same bits.

use std::cell::RefCell;
use std::collections::HashMap;

use smallvec::SmallVec;

use super::x86::{self, Instruction, Shift};
use super::{Role, Source};
use crate::map::opcode::{self, Opcode};
use crate::simd::{Splat, Vector};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Action {
    Constant(u32),
    Uniform(usize),
    /// These four name a stream.
    Load(usize),
    LoadOne(usize),
    Store(usize),
    AddToRow(usize),
    Unary(Instruction),
    Binary(Instruction),
    /// Shifts by a mantissa's bits.
    Shift(Shift),
    MulAdd {
        negated: bool,
    },
    Compare(Instruction),
    /// Of a mask, and the values where it is set and where it is not.
    Select,
    /// A comparison of the first two arguments, and a [`Action::Select`] by it between the others.
    SelectWhere(Instruction),
}

impl Action {
    /// Whether it is the same throughout a call, and so needs no register between its uses.
    pub fn is_scalar(self) -> bool {
        matches!(self, Self::Constant(_) | Self::Uniform(_))
    }

    pub fn is_effect(self) -> bool {
        matches!(self, Self::Store(_) | Self::AddToRow(_))
    }
}

/// The arguments are earlier nodes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub action: Action,
    pub arguments: SmallVec<[usize; 4]>,
}

#[derive(Default)]
struct Recording {
    nodes: Vec<Node>,
    known: HashMap<Node, usize>,
}

#[derive(Clone, Copy)]
struct Tracer<'a>(&'a RefCell<Recording>);

#[derive(Clone, Copy)]
struct Traced<'a>(Tracer<'a>, usize);

impl<'a> Tracer<'a> {
    #[inline(never)]
    fn push(self, action: Action, arguments: &[usize]) -> Traced<'a> {
        let Recording { nodes, known } = &mut *self.0.borrow_mut();
        let id = known.entry(Node { action, arguments: arguments.into() }).or_insert_with_key(|node| {
            nodes.push(node.clone());
            nodes.len() - 1
        });
        Traced(self, *id)
    }
}

/// What the source does to each vector, in order. `None` if it has an opcode that goes lane by lane.
pub(super) fn trace(source: &Source) -> Option<Vec<Node>> {
    let recording = RefCell::default();
    let s = Tracer(&recording);
    let stream = |operand: usize| source.streams.iter().zip(0..).find(|((own, _), _)| *own == operand);
    let mut cells: HashMap<usize, Traced<'_>> = HashMap::new();
    // An input is loaded where the code first reads it, which is before any store that may overwrite it.
    let read = |cells: &HashMap<usize, _>, cell: usize| match (cells.get(&cell), stream(cell)) {
        (Some(&value), _) => value,
        (None, Some(((_, Role::Row), stream))) => s.push(Action::LoadOne(stream), &[]),
        (None, Some((_, stream))) => s.push(Action::Load(stream), &[]),
        (None, None) => s.push(Action::Uniform(cell - source.operands), &[]),
    };
    let mut x = s.zero();
    for code in &source.code {
        if let Some(cell) = code.load() {
            x = read(&cells, cell);
        }
        macro_rules! cell {
            (uniform) => {
                cell!(0)
            };
            ($which:literal) => {
                read(&cells, code.cell($which))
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
            cells.insert(cell, x);
            if let Some(((_, Role::Dense), stream)) = stream(cell) {
                s.push(Action::Store(stream), &[x.1]);
            }
        }
    }
    for (stream, &cell) in (source.streams.len() - source.folded.len()..).zip(&source.folded) {
        let term = read(&cells, cell);
        match source.streams[stream].1 {
            Role::RowSum => s.push(Action::AddToRow(stream), &[term.1]),
            _ => s.push(Action::Store(stream), &[(s.push(Action::Load(stream), &[]) + term).1]),
        };
    }
    Some(recording.into_inner().nodes)
}

impl<'a> Splat for Tracer<'a> {
    type V = Traced<'a>;

    fn splat(self, x: f32) -> Traced<'a> {
        self.push(Action::Constant(x.to_bits()), &[])
    }
}

macro_rules! recorded {
    ($($name:ident($($argument:ident),*) => $action:expr,)*) => {
        $(fn $name(self $(, $argument: Self)*) -> Self {
            self.0.push($action, &[self.1 $(, $argument.1)*])
        })*
    };
}

macro_rules! operators {
    ($($operator:ident $method:ident => $instruction:ident,)*) => {
        $(impl std::ops::$operator for Traced<'_> {
            type Output = Self;

            recorded! { $method(b) => Action::Binary(x86::$instruction), }
        })*
    };
}

operators! { Add add => ADD, Sub sub => SUB, Mul mul => MUL, Div div => DIV, }

impl Vector for Traced<'_> {
    recorded! {
        mul_add(b, c) => Action::MulAdd { negated: false },
        neg_mul_add(b, c) => Action::MulAdd { negated: true },
        max(b) => Action::Binary(x86::MAX),
        min(b) => Action::Binary(x86::MIN),
        sqrt() => Action::Unary(x86::SQRT),
        round() => Action::Unary(x86::ROUND),
        floor() => Action::Unary(x86::FLOOR),
        ceil() => Action::Unary(x86::CEIL),
        trunc() => Action::Unary(x86::TRUNC),
        eq(b) => Action::Compare(x86::EQUAL),
        ne(b) => Action::Compare(x86::NOT_EQUAL),
        lt(b) => Action::Compare(x86::LESS),
        le(b) => Action::Compare(x86::LESS_OR_EQUAL),
        and(b) => Action::Binary(x86::AND),
        or(b) => Action::Binary(x86::OR),
        xor(b) => Action::Binary(x86::XOR),
        int_add(b) => Action::Binary(x86::INT_ADD),
        int_sub(b) => Action::Binary(x86::INT_SUB),
        int_eq(b) => Action::Compare(x86::INT_EQUAL),
        int_to_exponent() => Action::Shift(Shift::Left),
        exponent_to_int() => Action::Shift(Shift::RightKeepingSign),
        int_to_float() => Action::Unary(x86::INT_TO_FLOAT),
    }

    /// Comparing again takes no more than turning a vector into a mask register.
    fn select(self, yes: Self, no: Self) -> Self {
        let recording = self.0.0.borrow();
        let Node { action, arguments } = recording.nodes[self.1].clone();
        let varies = arguments.iter().any(|&id| !recording.nodes[id].action.is_scalar());
        drop(recording);
        match action {
            Action::Compare(how) if varies => {
                self.0.push(Action::SelectWhere(how), &[arguments[0], arguments[1], yes.1, no.1])
            }
            _ => self.0.push(Action::Select, &[self.1, yes.1, no.1]),
        }
    }
}
