//! Takes out of an expression what only shapes its derivative, since a kernel is never differentiated. A clamp, for one,
//! selects its argument wherever that is to get a gradient:
//!
//! ```text
//! select(low < x, x, detach(maximum(x, low)))      =>      maximum(x, low)
//! ```
//!
//! The results keep their bits.

use sintered_ir::Kind;
use sintered_ir::expr::{Binary, Builder, Expr, Instr, Unary, Var};
use sintered_ir::op::Map;

/// `None` if there is nothing to take out.
pub(super) fn without_idle_selects(map: &Map) -> Option<Map> {
    let expr = &map.expr;
    expr.instrs().iter().find_map(|&instr| equal_operand(expr, instr))?;
    let mut builder = Builder::default();
    let inputs: Vec<Var> = expr.inputs().iter().map(|&dtype| builder.input(dtype)).collect();
    let mut vars: Vec<Var> = Vec::new();
    for &instr in expr.instrs() {
        vars.push(match (instr, equal_operand(expr, instr)) {
            (Instr::Input(input), _) => inputs[input],
            (_, Some(operand)) => vars[operand.index()],
            _ => builder.push(instr.with_operands(|var| vars[var.index()])),
        });
    }
    let outputs: Vec<_> = expr.outputs().iter().map(|&(var, dtype)| (vars[var.index()], dtype)).collect();
    Some(Map { expr: builder.finish(&outputs), ..map.clone() })
}

/// The value that a select always equals, if both of its sides are equal wherever it chooses the first.
fn equal_operand(expr: &Expr, instr: Instr) -> Option<Var> {
    let Instr::Select(condition, x, no) = instr else { return None };
    let Instr::Unary(Unary::Detach, clamped) = expr.instr(no) else { return None };
    equals_where(expr, condition, clamped, x).then_some(clamped)
}

/// Whether `value` is `x` wherever `condition` holds.
fn equals_where(expr: &Expr, condition: Var, value: Var, x: Var) -> bool {
    let (clamped, bound) = match expr.instr(value) {
        _ if value == x => return true,
        Instr::Binary(Binary::Max, clamped, low) => (clamped, Instr::Binary(Binary::Lt, low, x)),
        Instr::Binary(Binary::Min, clamped, high) => (clamped, Instr::Binary(Binary::Lt, x, high)),
        _ => return false,
    };
    // A clamp's condition is one comparison, or the conjunction of two.
    let parts = match expr.instr(condition) {
        Instr::Binary(Binary::Min, a, b) if expr.kind(a) == Kind::Bool => [a, b],
        _ => [condition; 2],
    };
    parts.iter().any(|&part| expr.instr(part) == bound) && equals_where(expr, condition, clamped, x)
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;
    use sintered_ir::{DType, Number};

    use super::*;

    #[test]
    fn a_clamp_loses_its_select_only_if_that_tests_each_bound() {
        for tests_high in [true, false] {
            let mut builder = Builder::default();
            let [x, low, high] = [(); 3].map(|()| builder.input(DType::F64));
            let mut binary = |f, a, b| builder.push(Instr::Binary(f, a, b));
            let (raised, above) = (binary(Binary::Max, x, low), binary(Binary::Lt, low, x));
            let (clamped, below) = (binary(Binary::Min, raised, high), binary(Binary::Lt, x, high));
            let inside = if tests_high { binary(Binary::Min, above, below) } else { above };
            let detached = builder.push(Instr::Unary(Unary::Detach, clamped));
            let y = builder.push(Instr::Select(inside, x, detached));
            let map = Map::new(builder.finish(&[(y, DType::F64)]));

            let simplified = without_idle_selects(&map);
            assert_eq!(simplified.is_some(), tests_high);
            let Some(simplified) = simplified else { continue };
            assert_eq!(simplified.expr.instrs().len(), 5);
            let numbers = [f64::NEG_INFINITY, -1.0, -0.0, 0.0, 2.0, f64::NAN].map(Number::F64);
            for (x, low, high) in iproduct!(numbers, numbers, numbers) {
                let [want, got] = [&map, &simplified].map(|map| map.expr.eval(&[x, low, high]).unwrap()[0].to_f64());
                assert!(want.to_bits() == got.to_bits() || (want.is_nan() && got.is_nan()), "{x} {low} {high}");
            }
        }
    }
}
