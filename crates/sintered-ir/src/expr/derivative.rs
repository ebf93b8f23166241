//! Reverse-mode differentiation of a scalar expression, by source transformation: the derivative is another expression
//! (Griewank and Walther, 2008, "Evaluating Derivatives").
//!
//! ```text
//! y = exp(a * b)       =>       t = dy * y;  da = t * b;  db = t * a
//! ```
//!
//! The gradient of an output, `dy`, is called its cotangent.

use std::sync::{Arc, PoisonError};

use super::term::Recorder;
use super::{Expr, Instr, IntoTerm, Term, Var};
use crate::{DType, Kind};

/// Where one input of an [`Adjoint`]'s expression comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdjointInput {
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
    request: Request,
    /// Computes the gradients that need computing.
    pub expr: Expr,
    /// What to pass as each input of `expr`. Nothing else has to be kept for the backward pass.
    pub inputs: Vec<AdjointInput>,
    /// One entry for each input of the original expression.
    pub gradients: Vec<Gradient>,
}

/// The arguments of [`Expr::adjoint`], each a set of indices with one bit for each.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Request {
    used_outputs: u64,
    wanted_inputs: u64,
    stored_outputs: u64,
}

fn contains(set: u64, index: usize) -> bool {
    set >> index & 1 == 1
}

impl Expr {
    /// The most inputs, and the most outputs, that an expression can have and still be differentiated.
    pub const MAX_DIFFERENTIABLE: usize = 64;

    /// The derivative of the outputs whose bit is set in `used`, with respect to the inputs whose bit is set in
    /// `wanted`. It may read the outputs whose bit is set in `stored`, and recomputes whatever else it needs. Results
    /// are cached.
    pub fn adjoint(&self, used: u64, wanted: u64, stored: u64) -> Arc<Adjoint> {
        let request = Request { used_outputs: used, wanted_inputs: wanted, stored_outputs: stored };
        let mut known = self.0.adjoints.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(adjoint) = known.iter().find(|adjoint| adjoint.request == request) {
            return adjoint.clone();
        }
        let adjoint = Arc::new(differentiate(self, request));
        known.push(adjoint.clone());
        adjoint
    }
}

fn differentiate(expr: &Expr, request: Request) -> Adjoint {
    let recorder = Recorder::default();
    let mut list = InputList { recorder: &recorder, inputs: Vec::new() };
    let mut cotangents = Vec::new();
    for (index, &(_, dtype)) in expr.outputs().iter().enumerate() {
        cotangents.push(list.add(AdjointInput::Cotangent(index), dtype));
    }
    let values = forward_values(expr, request.stored_outputs, &mut list);

    // The reverse sweep. The gradient of a value is complete once all later instructions have added their parts.
    let mut sums: Vec<Option<Term>> = vec![None; values.len()];
    for (index, &(var, dtype)) in expr.outputs().iter().enumerate() {
        if dtype.is_float() && contains(request.used_outputs, index) {
            accumulate(&mut sums[var.index()], cotangents[index]);
        }
    }
    let mut gradients = vec![Gradient::Zero; expr.inputs().len()];
    let mut computed: Vec<(Var, DType)> = Vec::new();
    for (var, instr) in expr.vars().rev() {
        let Some(g) = sums[var.index()] else { continue };
        if let Instr::Input(input) = instr
            && contains(request.wanted_inputs, input)
        {
            let dtype = expr.inputs()[input];
            let is_passed_through =
                |&output: &usize| cotangents[output].var() == g.var() && expr.outputs()[output].1 == dtype;
            gradients[input] = match (0..cotangents.len()).find(is_passed_through) {
                Some(output) => Gradient::Cotangent(output),
                None => {
                    computed.push((g.var(), dtype));
                    Gradient::Computed(computed.len() - 1)
                }
            };
        }
        let parts = partials(instr, &values, values[var.index()], g);
        for (index, operand) in instr.operands().enumerate() {
            if let Some(part) = parts[index] {
                accumulate(&mut sums[operand.index()], part);
            }
        }
    }

    let (adjoint, kept_inputs) = recorder.builder.take().finish_pruned(&computed);
    let inputs = kept_inputs.iter().map(|&input| list.inputs[input]).collect();
    Adjoint { request, expr: adjoint, inputs, gradients }
}

/// Every input that the adjoint might read. Those that it does not are dropped at the end.
struct InputList<'a> {
    recorder: &'a Recorder,
    inputs: Vec<AdjointInput>,
}

impl<'a> InputList<'a> {
    fn add(&mut self, input: AdjointInput, dtype: DType) -> Term<'a> {
        self.inputs.push(input);
        let var = self.recorder.builder.borrow_mut().input(dtype);
        self.recorder.term(var)
    }
}

/// The value of each instruction of `expr` inside the adjoint: read if it is an input or a stored output, and otherwise
/// computed again.
fn forward_values<'a>(expr: &Expr, stored_outputs: u64, list: &mut InputList<'a>) -> Vec<Term<'a>> {
    let (recorder, outputs) = (list.recorder, expr.outputs());
    let mut values: Vec<Term> = Vec::new();
    for (var, instr) in expr.vars() {
        let stored = (0..outputs.len()).find(|&output| outputs[output].0 == var && contains(stored_outputs, output));
        values.push(match (instr, stored) {
            (Instr::Input(input), _) => list.add(AdjointInput::Input(input), expr.inputs()[input]),
            (_, Some(output)) => list.add(AdjointInput::Output(output), outputs[output].1),
            (_, None) => {
                let var = recorder.builder.borrow_mut().push(instr.with_operands(|var| values[var.index()].var()));
                recorder.term(var)
            }
        });
    }
    values
}

fn accumulate<'a>(sum: &mut Option<Term<'a>>, part: Term<'a>) {
    *sum = Some(sum.map_or(part, |sum| sum + part));
}

/// What the gradient `g` of the result `y` adds to the gradient of each operand.
fn partials<'a>(instr: Instr, values: &[Term<'a>], y: Term<'a>, g: Term<'a>) -> [Option<Term<'a>>; 3] {
    let value = |var: Var| values[var.index()];
    match instr {
        Instr::Unary(f, x) => [f.derivative().map(|rule| rule(value(x), y, g)), None, None],
        Instr::Binary(f, a, b) => {
            let Some(rule) = f.derivative() else { return [None; 3] };
            let [for_a, for_b] = rule(value(a), value(b), y, g);
            [Some(for_a), Some(for_b), None]
        }
        Instr::Select(condition, ..) => {
            let (condition, zero) = (value(condition), 0.0.into_term(g));
            [None, Some(condition.select(g, zero)), Some(condition.select(zero, g))]
        }
        Instr::Cast(x, _) if value(x).dtype().is_float() => {
            [Some(g.cast(Kind::of(value(x).dtype()).dtype())), None, None]
        }
        Instr::Cast(..) | Instr::Input(_) | Instr::Const(_) => [None; 3],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Number;
    use crate::expr::{Binary, Builder, TermType, Unary, write};

    fn assert_matches_finite_differences(expr: &Expr, at: &[f64]) {
        let eval =
            |expr: &Expr, at: &[f64]| expr.eval(&at.iter().map(|&x| Number::F64(x)).collect::<Vec<_>>()).unwrap();
        let adjoint = expr.adjoint(1, u64::MAX, 1);
        let fetch = |input: &AdjointInput| match *input {
            AdjointInput::Input(index) => at[index],
            AdjointInput::Output(_) => eval(expr, at)[0].to_f64(),
            AdjointInput::Cotangent(_) => 1.5,
        };
        let computed = eval(&adjoint.expr, &adjoint.inputs.iter().map(fetch).collect::<Vec<_>>());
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
        assert_eq!(relu.inputs, [AdjointInput::Cotangent(0), AdjointInput::Output(0)]);
        let sum = write(&[x, x], |x| vec![x[0] + x[1]]).unwrap().adjoint(1, 3, 1);
        assert_eq!((sum.inputs.len(), &sum.gradients[..]), (0, &[Gradient::Cotangent(0); 2][..]));
    }
}
