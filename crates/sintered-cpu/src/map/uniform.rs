//! The part of an expression that is the same at every element, such as an optimiser's bias correction. It is computed
//! once for each call, in whatever kind it was written in.

use sintered_ir::expr::{Binary, Expr, Instr, Var};
use sintered_ir::{DType, Fault, Kind, Number, Spec};
use smallvec::SmallVec;

use super::held::{from_held, to_held};

/// The uniform values, as [`super::held`] holds them. It has room for the longest expression that fusion
/// makes, so that a warm call does not allocate.
pub(super) type Numbers = SmallVec<[f64; 96]>;

/// Operands are positions among the uniform values. What optimisers use has a short path, since on a small tensor this
/// is much of the work.
#[derive(Clone, Copy)]
enum UniformOp {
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
    steps: Vec<(UniformOp, Kind)>,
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
                    (Instr::Const(number), _) => UniformOp::Const(to_held(number)),
                    (Instr::Input(index), _) => UniformOp::Input(index),
                    (Instr::Binary(Binary::Add, a, b), Kind::F64) => UniformOp::Add(at(a), at(b)),
                    (Instr::Binary(Binary::Sub, a, b), Kind::F64) => UniformOp::Sub(at(a), at(b)),
                    (Instr::Binary(Binary::Mul, a, b), Kind::F64) => UniformOp::Mul(at(a), at(b)),
                    (Instr::Binary(Binary::Div, a, b), Kind::F64) => UniformOp::Div(at(a), at(b)),
                    (Instr::Cast(a, DType::F32), _) if expr.kind(a) == Kind::F64 => UniformOp::Narrow(at(a)),
                    _ => UniformOp::Other(instr),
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
        from_held(numbers[self.position(var)], self.steps[self.position(var)].1)
    }

    #[inline]
    pub fn evaluate(&self, numbers: &mut [f64], input: impl Fn(usize) -> Number) -> Result<(), Fault> {
        for (position, (step, _)) in self.steps.iter().enumerate() {
            numbers[position] = match *step {
                UniformOp::Const(value) => value,
                UniformOp::Input(index) => to_held(input(index)),
                UniformOp::Add(a, b) => numbers[a] + numbers[b],
                UniformOp::Sub(a, b) => numbers[a] - numbers[b],
                UniformOp::Mul(a, b) => numbers[a] * numbers[b],
                UniformOp::Div(a, b) => numbers[a] / numbers[b],
                UniformOp::Narrow(a) => (numbers[a] as f32).into(),
                UniformOp::Other(instr) => to_held(instr.eval(&input, |var| self.number(numbers, var))?),
            };
        }
        Ok(())
    }
}
