//! Builds expressions instruction by instruction.
//!
//! Each instruction is simplified as it arrives, by constant folding and by common subexpression elimination, and dead
//! code is dropped at the end. No rule here changes a result, not even for NaN or a signed zero.

use foldhash::HashMap;

use super::{Binary, Code, Expr, Instr, Var};
use crate::{DType, Kind, Number};

/// An expression under construction. Operands of the wrong kind are a bug in the caller, and panic.
#[derive(Default)]
pub struct Builder {
    inputs: Vec<DType>,
    instrs: Vec<Instr>,
    kinds: Vec<Kind>,
    /// The result of each instruction so far, so that none is added twice.
    known: HashMap<Instr, Var>,
}

#[derive(PartialEq)]
enum UnusedInputs {
    Keep,
    Drop,
}

impl Builder {
    /// Adds an input.
    pub fn input(&mut self, dtype: DType) -> Var {
        self.inputs.push(dtype);
        self.push(Instr::Input(self.inputs.len() - 1))
    }

    /// The kind of `var`.
    pub fn kind(&self, var: Var) -> Kind {
        self.kinds[var.index()]
    }

    /// The value of `var`, if it is a constant.
    pub fn constant(&self, var: Var) -> Option<Number> {
        match self.instrs[var.index()] {
            Instr::Const(number) => Some(number),
            _ => None,
        }
    }

    /// Adds an instruction, or finds a value that equals it.
    pub fn push(&mut self, instr: Instr) -> Var {
        let kind = self.result_kind(instr).unwrap_or_else(|| panic!("the operands of {instr:?} have the wrong kind"));
        if let Some(var) = self.simplify(instr) {
            return var;
        }
        *self.known.entry(instr).or_insert_with(|| {
            self.instrs.push(instr);
            self.kinds.push(kind);
            Var(self.instrs.len() as u32 - 1)
        })
    }

    /// Adds the instructions of `expr`, with these values as its inputs, and returns what each instruction became.
    pub fn splice(&mut self, expr: &Expr, inputs: &[Var]) -> Vec<Var> {
        let mut vars: Vec<Var> = Vec::with_capacity(expr.instrs().len());
        for &instr in expr.instrs() {
            vars.push(match instr {
                Instr::Input(index) => inputs[index],
                _ => self.push(instr.with_operands(|var| vars[var.index()])),
            });
        }
        vars
    }

    /// The expression that stores each value as its dtype.
    pub fn finish(self, outputs: &[(Var, DType)]) -> Expr {
        let (expr, _) = self.finish_with(outputs, UnusedInputs::Keep);
        expr
    }

    /// As [`Builder::finish`], without the inputs that no output depends on. Also gives the indices of those left.
    pub fn finish_pruned(self, outputs: &[(Var, DType)]) -> (Expr, Vec<usize>) {
        self.finish_with(outputs, UnusedInputs::Drop)
    }

    fn finish_with(mut self, outputs: &[(Var, DType)], unused_inputs: UnusedInputs) -> (Expr, Vec<usize>) {
        let mut outputs = outputs.to_vec();
        for (var, dtype) in &mut outputs {
            *var = self.push(Instr::Cast(*var, Kind::of(*dtype).dtype()));
        }
        let is_live = self.liveness(&outputs);

        let mut code = Code { inputs: Vec::new(), instrs: Vec::new(), kinds: Vec::new(), outputs };
        let (mut kept_inputs, mut renamed) = (Vec::new(), vec![Var(0); self.instrs.len()]);
        for (index, instr) in self.instrs.iter().enumerate() {
            let mut instr = instr.with_operands(|var| renamed[var.index()]);
            if let Instr::Input(input) = instr
                && (is_live[index] || unused_inputs == UnusedInputs::Keep)
            {
                instr = Instr::Input(kept_inputs.len());
                kept_inputs.push(input);
                code.inputs.push(self.inputs[input]);
            }
            if is_live[index] {
                renamed[index] = Var(code.instrs.len() as u32);
                code.instrs.push(instr);
                code.kinds.push(self.kinds[index]);
            }
        }
        for (var, _) in &mut code.outputs {
            *var = renamed[var.index()];
        }
        (Expr::new(code), kept_inputs)
    }

    /// For each instruction, whether an output depends on it.
    fn liveness(&self, outputs: &[(Var, DType)]) -> Vec<bool> {
        let mut is_live = vec![false; self.instrs.len()];
        for (var, _) in outputs {
            is_live[var.index()] = true;
        }
        for index in (0..self.instrs.len()).rev() {
            if is_live[index] {
                for operand in self.instrs[index].operands() {
                    is_live[operand.index()] = true;
                }
            }
        }
        is_live
    }

    /// `None` if the operands have kinds that the instruction does not take.
    fn result_kind(&self, instr: Instr) -> Option<Kind> {
        let kind = |var| self.kind(var);
        match instr {
            Instr::Input(index) => self.inputs.get(index).copied().map(Kind::of),
            Instr::Const(number) => Some(number.kind()),
            Instr::Unary(f, a) => f.accepts(kind(a)).then(|| kind(a)),
            Instr::Binary(f, a, b) => (kind(a) == kind(b) && f.accepts(kind(a))).then(|| f.result(kind(a))),
            Instr::Select(c, a, b) => (kind(c) == Kind::Bool && kind(a) == kind(b)).then(|| kind(a)),
            Instr::Cast(_, dtype) => Some(Kind::of(dtype)),
        }
    }

    /// A simpler value that equals the instruction. `x + 0` is not one of the rules, since it changes `-0`.
    fn simplify(&mut self, instr: Instr) -> Option<Var> {
        let is_one = |var| self.constant(var).is_some_and(|number| number.to_f64() == 1.0);
        match instr {
            Instr::Input(_) | Instr::Const(_) => None,
            Instr::Cast(a, dtype) if self.kind(a).dtype() == dtype => Some(a),
            Instr::Binary(Binary::Mul | Binary::Div, a, b) if is_one(b) => Some(a),
            Instr::Binary(Binary::Mul, a, b) if is_one(a) => Some(b),
            Instr::Select(c, a, b) => self.constant(c).map(|c| if c.to_bool() { a } else { b }),
            _ if instr.operands().all(|var| self.constant(var).is_some()) => {
                // A division by zero is not folded, so that it fails when the expression runs.
                let unread = Number::Bool(false);
                let number = instr.eval(|_| unread, |var| self.constant(var).unwrap_or(unread)).ok()?;
                Some(self.push(Instr::Const(number)))
            }
            _ => None,
        }
    }
}
