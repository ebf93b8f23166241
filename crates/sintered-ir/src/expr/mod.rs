//! Scalar expressions: what a map computes for each element.
//!
//! An [`Expr`] is straight-line code in static single assignment form: a list of instructions, each of which reads only
//! earlier ones. It has any number of inputs and outputs. Map fusion merges expressions, and each back end compiles
//! them.
//!
//! | Module | Owns |
//! |---|---|
//! | `functions` | The scalar functions, with their reference values and derivatives. |
//! | `builder` | Building an expression instruction by instruction, with simplifications that change no result. |
//! | `term` | Writing one as ordinary arithmetic on [`Term`]s, such as `x * x.sigmoid()`. |
//! | `derivative` | Differentiating one, which gives another. |

mod builder;
mod derivative;
mod functions;
mod term;

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

pub use builder::Builder;
pub use derivative::{Adjoint, AdjointInput, Gradient};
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
        let (operands, count) = match self {
            Self::Input(_) | Self::Const(_) => ([Var(0); 3], 0),
            Self::Unary(_, a) | Self::Cast(a, _) => ([a; 3], 1),
            Self::Binary(_, a, b) => ([a, b, b], 2),
            Self::Select(c, a, b) => ([c, a, b], 3),
        };
        (0..count).map(move |index| operands[index])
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

/// What makes two expressions equal.
#[derive(PartialEq, Eq, Hash)]
struct Code {
    inputs: Vec<DType>,
    instrs: Vec<Instr>,
    /// The kind of each instruction's result.
    kinds: Vec<Kind>,
    outputs: Vec<(Var, DType)>,
}

/// The code, with facts about it that are worked out once.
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
        let mut can_fail = false;
        for (index, instr) in code.instrs.iter().enumerate() {
            can_fail |= matches!(instr, Instr::Binary(f, ..) if f.divides()) && code.kinds[index] == Kind::I64;
        }
        Self(Arc::new(Shared { code, hash, can_fail, adjoints: Mutex::default() }))
    }

    /// The expression that stores its one input as `to`.
    pub fn convert(from: DType, to: DType) -> Self {
        let mut builder = Builder::default();
        let x = builder.input(from);
        builder.finish(&[(x, to)])
    }

    /// The expression that applies `function` to two inputs of one dtype, and stores the result as that dtype.
    pub(crate) fn binary(function: Binary, dtype: DType) -> Self {
        let mut builder = Builder::default();
        let (a, b) = (builder.input(dtype), builder.input(dtype));
        let result = builder.push(Instr::Binary(function, a, b));
        builder.finish(&[(result, dtype)])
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

    /// Roughly how many simple instructions one element takes, if a division, a square root or a transcendental
    /// function counts as `slow_cost` of them.
    pub(crate) fn cost(&self, slow_cost: usize) -> usize {
        let cost = |instr: &Instr| match *instr {
            Instr::Input(_) | Instr::Const(_) => 0,
            // The simple functions of one value are those that integers have too.
            Instr::Unary(f, _) if f.integer().is_none() => slow_cost,
            Instr::Binary(f, ..) if f.divides() || f == Binary::Pow => slow_cost,
            _ => 1,
        };
        self.instrs().iter().map(cost).sum()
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
        Arc::ptr_eq(&self.0, &other.0) || (self.0.hash == other.0.hash && is_same_code(&self.0.code, &other.0.code))
    }
}

/// Equal expressions are nearly always the same allocation, so this is rarely called and need not be inlined.
#[inline(never)]
fn is_same_code(a: &Code, b: &Code) -> bool {
    a == b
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
        // Inputs and constants are written where they are used. The other instructions are numbered in turn.
        let (mut numbers, mut next_number) = (vec![0usize; self.instrs().len()], 0);
        for (var, instr) in self.vars() {
            let function = match instr {
                Instr::Input(_) | Instr::Const(_) => continue,
                Instr::Unary(function, _) => &function.name() as &dyn fmt::Display,
                Instr::Binary(function, ..) => &function.name(),
                Instr::Select(..) => &"select",
                Instr::Cast(_, ref dtype) => dtype,
            };
            write!(f, "t{next_number} = {function}(")?;
            self.write_vars(f, &numbers, &mut instr.operands())?;
            f.write_str("); ")?;
            numbers[var.index()] = next_number;
            next_number += 1;
        }
        f.write_str("-> ")?;
        self.write_vars(f, &numbers, &mut self.outputs().iter().map(|&(var, _)| var))
    }
}

impl Expr {
    fn write_vars(
        &self,
        f: &mut fmt::Formatter<'_>,
        numbers: &[usize],
        vars: &mut dyn Iterator<Item = Var>,
    ) -> fmt::Result {
        let mut separator = "";
        for var in vars {
            match self.instr(var) {
                Instr::Input(index) => write!(f, "{separator}in{index}")?,
                Instr::Const(number) => write!(f, "{separator}{number}")?,
                _ => write!(f, "{separator}t{}", numbers[var.index()])?,
            }
            separator = ", ";
        }
        Ok(())
    }
}
