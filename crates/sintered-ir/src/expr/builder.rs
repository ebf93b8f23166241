//! Assembles expressions. Equal instructions are shared and constants are folded as they arrive; no rule here changes a
//! result, not even for NaN or a signed zero.

use foldhash::HashMap;

use super::{Binary, Code, Expr, Instr, Var};
use crate::{DType, Kind, Number};

/// An expression under construction. Operands of the wrong kind are a bug in the caller, and panic.
#[derive(Default)]
pub struct Builder {
    inputs: Vec<DType>,
    instrs: Vec<Instr>,
    kinds: Vec<Kind>,
    known: HashMap<Instr, Var>,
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

    /// Adds the instructions of `expr` on the given inputs, and returns what each became.
    pub fn splice(&mut self, expr: &Expr, mut input: impl FnMut(&mut Self, usize) -> Var) -> Vec<Var> {
        let mut vars: Vec<Var> = Vec::with_capacity(expr.instrs().len());
        for &instr in expr.instrs() {
            vars.push(match instr {
                Instr::Input(index) => input(self, index),
                _ => self.push(instr.with_operands(|var| vars[var.index()])),
            });
        }
        vars
    }

    /// The expression that stores each value as its dtype.
    pub fn finish(self, outputs: &[(Var, DType)]) -> Expr {
        self.finish_keeping(outputs, true).0
    }

    /// As [`Builder::finish`], without the inputs that no output depends on. Also gives the indices of those left.
    pub fn finish_pruned(self, outputs: &[(Var, DType)]) -> (Expr, Vec<usize>) {
        self.finish_keeping(outputs, false)
    }

    fn finish_keeping(mut self, outputs: &[(Var, DType)], all_inputs: bool) -> (Expr, Vec<usize>) {
        let mut widen = |var, dtype| self.push(Instr::Cast(var, Kind::of(dtype).dtype()));
        let outputs: Vec<_> = outputs.iter().map(|&(var, dtype)| (widen(var, dtype), dtype)).collect();
        let mut live = vec![false; self.instrs.len()];
        outputs.iter().for_each(|(var, _)| live[var.index()] = true);
        for (index, instr) in self.instrs.iter().enumerate().rev() {
            if live[index] {
                instr.operands().for_each(|var| live[var.index()] = true);
            }
        }

        let mut kept = Vec::new();
        let mut renamed = vec![Var(0); self.instrs.len()];
        let (mut instrs, mut kinds) = (Vec::new(), Vec::new());
        for (index, &instr) in self.instrs.iter().enumerate() {
            let instr = match instr {
                Instr::Input(input) if all_inputs || live[index] => {
                    kept.push(input);
                    Instr::Input(kept.len() - 1)
                }
                _ => instr.with_operands(|var| renamed[var.index()]),
            };
            if live[index] {
                renamed[index] = Var(instrs.len() as u32);
                instrs.push(instr);
                kinds.push(self.kinds[index]);
            }
        }
        let inputs = kept.iter().map(|&input| self.inputs[input]).collect();
        let outputs = outputs.iter().map(|&(var, dtype)| (renamed[var.index()], dtype)).collect();
        (Expr::new(Code { inputs, instrs, kinds, outputs }), kept)
    }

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

    fn simplify(&mut self, instr: Instr) -> Option<Var> {
        let is_one = |var| self.constant(var).is_some_and(|number| number.to_f64() == 1.0);
        match instr {
            Instr::Input(_) | Instr::Const(_) => None,
            Instr::Cast(a, dtype) if self.kind(a).dtype() == dtype => Some(a),
            Instr::Binary(Binary::Mul | Binary::Div, a, b) if is_one(b) => Some(a),
            Instr::Binary(Binary::Mul, a, b) if is_one(a) => Some(b),
            Instr::Select(c, a, b) => self.constant(c).map(|c| if c.to_bool() { a } else { b }),
            _ if instr.operands().all(|var| self.constant(var).is_some()) => {
                let zero = Number::Bool(false);
                let number = instr.eval(|_| zero, |var| self.constant(var).unwrap_or(zero)).ok()?;
                Some(self.push(Instr::Const(number)))
            }
            _ => None,
        }
    }
}
