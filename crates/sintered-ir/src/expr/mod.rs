//! Scalar expressions: what a map computes for each element.
//!
//! An [`Expr`] is a list of instructions in dependency order with any number of inputs and outputs. It is written with
//! [`Term`]s, differentiated symbolically, merged with others by the fusion pass, and evaluated by each back end.

mod builder;
mod derivative;
mod functions;
mod term;

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

pub use builder::Builder;
pub use derivative::{Adjoint, Gradient, Needs};
pub use functions::{Binary, Unary};
pub use term::{IntoTerm, Term, TermType, write};

use crate::{DType, Fault, Kind, Number};

/// The result of one instruction of an expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var(u32);

impl Var {
    /// The position of the instruction.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One step of an expression. The operands of a function share one [`Kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instr {
    /// The element of the input with this index, widened to its kind.
    Input(usize),
    /// A number that never changes.
    Const(Number),
    /// A function of one value.
    Unary(Unary, Var),
    /// A function of two values.
    Binary(Binary, Var, Var),
    /// The second value where the first is true, else the third.
    Select(Var, Var, Var),
    /// The value as [`Number::cast`] converts it.
    Cast(Var, DType),
}

impl Instr {
    /// The values that this instruction reads.
    pub fn operands(self) -> impl Iterator<Item = Var> {
        let slots = match self {
            Self::Input(_) | Self::Const(_) => [None; 3],
            Self::Unary(_, a) | Self::Cast(a, _) => [Some(a), None, None],
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(c, a, b) => [Some(c), Some(a), Some(b)],
        };
        slots.into_iter().flatten()
    }

    /// The same instruction on other operands.
    pub fn with_operands(self, new: impl Fn(Var) -> Var) -> Self {
        match self {
            Self::Input(_) | Self::Const(_) => self,
            Self::Unary(f, a) => Self::Unary(f, new(a)),
            Self::Binary(f, a, b) => Self::Binary(f, new(a), new(b)),
            Self::Select(c, a, b) => Self::Select(new(c), new(a), new(b)),
            Self::Cast(a, dtype) => Self::Cast(new(a), dtype),
        }
    }

    /// The reference meaning of the instruction.
    #[inline]
    pub fn eval(self, input: impl Fn(usize) -> Number, value: impl Fn(Var) -> Number) -> Result<Number, Fault> {
        Ok(match self {
            Self::Input(index) => input(index),
            Self::Const(number) => number,
            Self::Unary(f, a) => f.eval(value(a)),
            Self::Binary(f, a, b) => f.eval(value(a), value(b))?,
            Self::Select(c, a, b) => value(if value(c).to_bool() { a } else { b }),
            Self::Cast(a, dtype) => value(a).cast(dtype),
        })
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Code {
    inputs: Vec<DType>,
    instrs: Vec<Instr>,
    kinds: Vec<Kind>,
    outputs: Vec<(Var, DType)>,
}

struct Shared {
    code: Code,
    hash: u64,
    can_fail: bool,
    adjoints: Mutex<Vec<Arc<Adjoint>>>,
}

/// A checked scalar expression without dead instructions. Cheap to clone, hash and compare.
#[derive(Clone)]
pub struct Expr(Arc<Shared>);

impl Expr {
    fn new(code: Code) -> Self {
        let hash = foldhash::fast::FixedState::default().hash_one(&code);
        let divides =
            |(instr, kind): (&Instr, &Kind)| matches!(instr, Instr::Binary(f, ..) if f.divides() && *kind == Kind::I64);
        let can_fail = code.instrs.iter().zip(&code.kinds).any(divides);
        Self(Arc::new(Shared { code, hash, can_fail, adjoints: Mutex::default() }))
    }

    /// The expression that stores its one input as `to`.
    pub fn convert(from: DType, to: DType) -> Self {
        let mut builder = Builder::default();
        let x = builder.input(from);
        builder.finish(&[(x, to)])
    }

    /// The dtype of each input.
    #[inline]
    pub fn inputs(&self) -> &[DType] {
        &self.0.code.inputs
    }

    /// The instructions; each reads only earlier ones.
    #[inline]
    pub fn instrs(&self) -> &[Instr] {
        &self.0.code.instrs
    }

    /// Each instruction with the name of its result.
    pub fn vars(&self) -> impl DoubleEndedIterator<Item = (Var, Instr)> {
        self.instrs().iter().enumerate().map(|(index, &instr)| (Var(index as u32), instr))
    }

    /// The instruction that computes `var`.
    pub fn instr(&self, var: Var) -> Instr {
        self.instrs()[var.index()]
    }

    /// The kind of `var`.
    pub fn kind(&self, var: Var) -> Kind {
        self.0.code.kinds[var.index()]
    }

    /// Each output's value and the dtype that it is stored as. The value has that dtype's kind.
    #[inline]
    pub fn outputs(&self) -> &[(Var, DType)] {
        &self.0.code.outputs
    }

    /// Roughly how many simple instructions one element takes.
    pub fn work(&self) -> usize {
        let work = |instr: &Instr| match *instr {
            Instr::Input(_) | Instr::Const(_) => 0,
            Instr::Unary(f, _) if f.integer().is_none() => 16,
            Instr::Binary(f, ..) if f.divides() || f == Binary::Pow => 16,
            _ => 1,
        };
        self.instrs().iter().map(work).sum()
    }

    /// Whether evaluating can fail, which only integer division can.
    #[inline]
    pub fn can_fail(&self) -> bool {
        self.0.can_fail
    }

    /// The reference meaning of the expression, for one element.
    pub fn eval(&self, inputs: &[Number]) -> Result<Vec<Number>, Fault> {
        let mut values: Vec<Number> = Vec::with_capacity(self.instrs().len());
        for instr in self.instrs() {
            values.push(instr.eval(|index| inputs[index], |var| values[var.index()])?);
        }
        Ok(self.outputs().iter().map(|&(var, dtype)| values[var.index()].cast(dtype)).collect())
    }
}

impl PartialEq for Expr {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.0.hash == other.0.hash && self.0.code == other.0.code)
    }
}

impl Eq for Expr {}

impl Hash for Expr {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

/// Prints as `t0 = mul(in0, 2.0); t1 = exp(t0); -> t1`.
impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<String> = Vec::new();
        let mut temporaries = (0..).map(|index| format!("t{index}"));
        for &instr in self.instrs() {
            let function = match instr {
                Instr::Input(index) => {
                    names.push(format!("in{index}"));
                    continue;
                }
                Instr::Const(number) => {
                    names.push(number.to_string());
                    continue;
                }
                Instr::Unary(function, _) => function.name().to_owned(),
                Instr::Binary(function, ..) => function.name().to_owned(),
                Instr::Select(..) => "select".to_owned(),
                Instr::Cast(_, dtype) => dtype.to_string(),
            };
            let operands: Vec<&str> = instr.operands().map(|var| names[var.index()].as_str()).collect();
            let name = temporaries.next().unwrap_or_default();
            write!(f, "{name} = {function}({}); ", operands.join(", "))?;
            names.push(name);
        }
        let outputs: Vec<&str> = self.outputs().iter().map(|(var, _)| names[var.index()].as_str()).collect();
        write!(f, "-> {}", outputs.join(", "))
    }
}
