//! The part of an expression that is the same at every element, such as an optimiser's bias correction. It is computed
//! once for each call, in whatever kind it was written in.

use sintered_ir::expr::{Expr, Instr, Var};
use sintered_ir::{Fault, Number, Spec};
use smallvec::SmallVec;

/// It has room for the longest expression that fusion makes, so that a warm call does not allocate.
pub(super) type Numbers = SmallVec<[Number; 96]>;

pub(super) struct Uniform {
    instrs: Vec<Instr>,
    /// For each value of the expression, its position among the uniform ones.
    positions: Vec<Option<usize>>,
}

impl Uniform {
    pub fn new(expr: &Expr, inputs: &[Spec]) -> Self {
        let mut uniform = Self { instrs: Vec::new(), positions: Vec::new() };
        for &instr in expr.instrs() {
            let same = match instr {
                Instr::Input(index) => inputs[index].is_uniform(),
                _ => instr.operands().all(|var| uniform.contains(var)),
            };
            uniform.positions.push(same.then_some(uniform.instrs.len()));
            uniform.instrs.extend(same.then_some(instr));
        }
        uniform
    }

    pub fn len(&self) -> usize {
        self.instrs.len()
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
    pub fn evaluate(&self, numbers: &mut Numbers, input: impl Fn(usize) -> Number) -> Result<(), Fault> {
        for instr in &self.instrs {
            let number = instr.eval(&input, |var| numbers[self.position(var)])?;
            numbers.push(number);
        }
        Ok(())
    }
}
