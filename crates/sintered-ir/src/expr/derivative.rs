//! Reverse-mode differentiation of a scalar expression, giving another.

use std::sync::{Arc, PoisonError};

use super::term::Sheet;
use super::{Expr, Instr, IntoTerm, Term};
use crate::Kind;

/// Where one input of an [`Adjoint`]'s expression comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    /// This input of the original expression.
    Input(usize),
    /// This output of it.
    Output(usize),
    /// The gradient of this output.
    Cotangent(usize),
}

/// How the gradient of one input is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gradient {
    /// It is zero, or was not asked for.
    Zero,
    /// It equals the gradient of this output, so nothing is computed.
    Cotangent(usize),
    /// It is this output of the adjoint's expression.
    Computed(usize),
}

/// The derivative of an expression with respect to some of its inputs.
#[derive(Debug)]
pub struct Adjoint {
    key: [u64; 3],
    /// Computes the gradients that need computing.
    pub expr: Expr,
    /// What to pass as each input of `expr`. Nothing else has to be kept for the backward pass.
    pub needs: Vec<Needs>,
    /// One entry for each input of the original expression.
    pub gradients: Vec<Gradient>,
}

impl Expr {
    /// The most inputs, and the most outputs, that an expression can have and still be differentiated.
    pub const MAX_DIFFERENTIABLE: usize = 64;

    /// The derivative of the outputs whose bit is set in `used`, with respect to the inputs whose bit is set in `wanted`.
    /// It may read the outputs whose bit is set in `stored`, and recomputes whatever else it needs. Results are cached.
    pub fn adjoint(&self, used: u64, wanted: u64, stored: u64) -> Arc<Adjoint> {
        let mut known = self.0.adjoints.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(adjoint) = known.iter().find(|adjoint| adjoint.key == [used, wanted, stored]) {
            return adjoint.clone();
        }
        let adjoint = Arc::new(differentiate(self, used, wanted, stored));
        known.push(adjoint.clone());
        adjoint
    }
}

fn differentiate(expr: &Expr, used: u64, wanted: u64, stored: u64) -> Adjoint {
    let sheet = Sheet::default();
    let mut sources = Vec::new();
    let mut declare = |need, dtype| {
        sources.push(need);
        sheet.builder.borrow_mut().input(dtype)
    };
    let outputs = || expr.outputs().iter().copied().enumerate();
    let cotangents: Vec<_> = outputs().map(|(k, (_, dtype))| declare(Needs::Cotangent(k), dtype)).collect();

    let mut values: Vec<Term> = Vec::new();
    for (var, instr) in expr.vars() {
        let output = outputs().find(|&(k, (output, _))| output == var && stored >> k & 1 == 1);
        let value = match (instr, output) {
            (Instr::Input(index), _) => declare(Needs::Input(index), expr.inputs()[index]),
            (_, Some((k, (_, dtype)))) => declare(Needs::Output(k), dtype),
            _ => sheet.builder.borrow_mut().push(instr.with_operands(|var| values[var.index()].var())),
        };
        values.push(sheet.term(value));
    }

    let mut sums: Vec<Option<Term>> = vec![None; values.len()];
    for (k, (var, _)) in outputs().filter(|&(k, (_, dtype))| dtype.is_float() && used >> k & 1 == 1) {
        accumulate(&mut sums[var.index()], sheet.term(cotangents[k]));
    }
    let mut gradients = vec![Gradient::Zero; expr.inputs().len()];
    let mut computed = Vec::new();
    for (var, instr) in expr.vars().rev() {
        let Some(g) = sums[var.index()] else { continue };
        if let Instr::Input(index) = instr
            && wanted >> index & 1 == 1
        {
            let dtype = expr.inputs()[index];
            let unchanged = outputs().position(|(k, (_, stored_as))| cotangents[k] == g.var() && stored_as == dtype);
            gradients[index] = unchanged.map_or(Gradient::Computed(computed.len()), Gradient::Cotangent);
            computed.extend(unchanged.is_none().then_some((g.var(), dtype)));
        }
        let operands: Vec<Term> = instr.operands().map(|operand| values[operand.index()]).collect();
        for (operand, part) in instr.operands().zip(partials(instr, &operands, values[var.index()], g)) {
            if let Some(part) = part {
                accumulate(&mut sums[operand.index()], part);
            }
        }
    }

    let (adjoint, kept) = sheet.builder.take().finish_pruned(&computed);
    Adjoint {
        key: [used, wanted, stored],
        expr: adjoint,
        needs: kept.iter().map(|&at| sources[at]).collect(),
        gradients,
    }
}

fn accumulate<'a>(sum: &mut Option<Term<'a>>, part: Term<'a>) {
    *sum = Some(sum.map_or(part, |sum| sum + part));
}

/// What the gradient `g` of the result `y` adds to the gradient of each operand.
fn partials<'a>(instr: Instr, operands: &[Term<'a>], y: Term<'a>, g: Term<'a>) -> Vec<Option<Term<'a>>> {
    match (instr, operands) {
        (Instr::Unary(f, _), &[x]) => vec![f.derivative().map(|rule| rule(x, y, g))],
        (Instr::Binary(f, ..), &[a, b]) => f.derivative().map_or(vec![], |rule| rule(a, b, y, g).map(Some).into()),
        (Instr::Select(..), &[c, ..]) => {
            let zero = 0.0.beside(g);
            vec![None, Some(c.select(g, zero)), Some(c.select(zero, g))]
        }
        (Instr::Cast(..), &[x]) => vec![x.dtype().is_float().then(|| g.cast(Kind::of(x.dtype()).dtype()))],
        _ => vec![],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::expr::{Binary, Builder, TermType, Unary, write};
    use crate::{DType, Number};

    fn assert_matches_finite_differences(expr: &Expr, at: &[f64]) {
        let eval =
            |expr: &Expr, at: &[f64]| expr.eval(&at.iter().map(|&x| Number::F64(x)).collect::<Vec<_>>()).unwrap();
        let adjoint = expr.adjoint(1, u64::MAX, 1);
        let fetch = |need: &Needs| match *need {
            Needs::Input(index) => at[index],
            Needs::Output(_) => eval(expr, at)[0].to_f64(),
            Needs::Cotangent(_) => 1.5,
        };
        let computed = eval(&adjoint.expr, &adjoint.needs.iter().map(fetch).collect::<Vec<_>>());
        for (index, gradient) in adjoint.gradients.iter().enumerate() {
            let moved = |by: f64| {
                let mut at = at.to_vec();
                at[index] += by;
                eval(expr, &at)[0].to_f64()
            };
            let want = 1.5 * (moved(1e-6) - moved(-1e-6)) / 2e-6;
            let got = match *gradient {
                Gradient::Zero => 0.0,
                Gradient::Cotangent(_) => 1.5,
                Gradient::Computed(k) => computed[k].to_f64(),
            };
            assert!((got - want).abs() < 1e-6, "{expr:?} at {at:?}, input {index}: {got}, not {want}");
        }
    }

    #[test]
    fn every_function_has_the_derivative_that_finite_differences_find() {
        let apply = |instr: &dyn Fn([crate::expr::Var; 2]) -> Instr| {
            let mut builder = Builder::default();
            let inputs = [builder.input(DType::F64), builder.input(DType::F64)];
            let y = builder.push(instr(inputs));
            builder.finish(&[(y, DType::F64)])
        };
        for at in [[0.7, 1.9], [2.3, -0.6]] {
            for &f in Unary::ALL.iter().filter(|&&f| f != Unary::Detach) {
                assert_matches_finite_differences(&apply(&|[a, _]| Instr::Unary(f, a)), &at);
            }
            for &f in Binary::ALL {
                assert_matches_finite_differences(&apply(&|[a, b]| Instr::Binary(f, a, b)), &at);
            }
        }
    }

    #[test]
    fn an_adjoint_asks_only_for_what_it_reads() {
        let x = TermType { dtype: DType::F32, scalar: false };
        let relu = write(&[x], |x| vec![x[0].relu()]).unwrap().adjoint(1, 1, 1);
        assert_eq!(relu.needs, [Needs::Cotangent(0), Needs::Output(0)]);
        let sum = write(&[x, x], |x| vec![x[0] + x[1]]).unwrap().adjoint(1, 3, 1);
        assert_eq!((sum.needs.len(), &sum.gradients[..]), (0, &[Gradient::Cotangent(0); 2][..]));
    }
}
