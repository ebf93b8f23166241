//! The part of an expression that is the same at every element, such as an optimiser's bias correction. It is computed
//! once for each call, in whatever kind it was written in.

use sintered_ir::expr::{Binary, Expr, Instr, Var};
use sintered_ir::{DType, Fault, Kind, Number, Spec};
use smallvec::SmallVec;

use super::plain::{hold, release};

/// The uniform values, held as the plain evaluator holds them. It has room for the longest expression that fusion
/// makes, so that a warm call does not allocate.
pub(super) type Numbers = SmallVec<[f64; 96]>;

/// Operands are positions among the uniform values. What optimisers use has a short path, since on a small tensor this
/// is much of the work.
#[derive(Clone, Copy)]
enum Step {
    Const(f64),
    Input(usize),
    Add(usize, usize),
    Sub(usize, usize),
    Mul(usize, usize),
    Div(usize, usize),
    Narrow(usize),
    Other(Instr),
}

pub(super) struct Uniform {
    steps: Vec<(Step, Kind)>,
    /// For each value of the expression, its position among the uniform ones.
    positions: Vec<Option<usize>>,
}

impl Uniform {
    pub fn new(expr: &Expr, inputs: &[Spec]) -> Self {
        let mut uniform = Self { steps: Vec::new(), positions: Vec::new() };
        for (var, instr) in expr.vars() {
            let same = match instr {
                Instr::Input(index) => inputs[index].is_uniform(),
                _ => instr.operands().all(|var| uniform.contains(var)),
            };
            uniform.positions.push(same.then_some(uniform.steps.len()));
            if same {
                let at = |var| uniform.position(var);
                let step = match (instr, expr.kind(var)) {
                    (Instr::Const(number), _) => Step::Const(hold(number)),
                    (Instr::Input(index), _) => Step::Input(index),
                    (Instr::Binary(Binary::Add, a, b), Kind::F64) => Step::Add(at(a), at(b)),
                    (Instr::Binary(Binary::Sub, a, b), Kind::F64) => Step::Sub(at(a), at(b)),
                    (Instr::Binary(Binary::Mul, a, b), Kind::F64) => Step::Mul(at(a), at(b)),
                    (Instr::Binary(Binary::Div, a, b), Kind::F64) => Step::Div(at(a), at(b)),
                    (Instr::Cast(a, DType::F32), _) if expr.kind(a) == Kind::F64 => Step::Narrow(at(a)),
                    _ => Step::Other(instr),
                };
                uniform.steps.push((step, expr.kind(var)));
            }
        }
        uniform
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn contains(&self, var: Var) -> bool {
        self.positions[var.index()].is_some()
    }

    /// Where [`Uniform::evaluate`] puts a uniform value.
    #[inline]
    pub fn position(&self, var: Var) -> usize {
        self.positions[var.index()].expect("the value is uniform")
    }

    #[inline]
    pub fn number(&self, numbers: &[f64], var: Var) -> Number {
        release(numbers[self.position(var)], self.steps[self.position(var)].1)
    }

    #[inline]
    pub fn evaluate(&self, numbers: &mut [f64], input: impl Fn(usize) -> Number) -> Result<(), Fault> {
        for (position, (step, _)) in self.steps.iter().enumerate() {
            numbers[position] = match *step {
                Step::Const(value) => value,
                Step::Input(index) => hold(input(index)),
                Step::Add(a, b) => numbers[a] + numbers[b],
                Step::Sub(a, b) => numbers[a] - numbers[b],
                Step::Mul(a, b) => numbers[a] * numbers[b],
                Step::Div(a, b) => numbers[a] / numbers[b],
                Step::Narrow(a) => (numbers[a] as f32).into(),
                Step::Other(instr) => hold(instr.eval(&input, |var| self.number(numbers, var))?),
            };
        }
        Ok(())
    }
}
