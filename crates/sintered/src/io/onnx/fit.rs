//! Finds the formula behind an integer that differs between traces. Each form is guessed from a few of its values, and
//! counts only if it gives all of them.

use std::collections::BTreeMap;

use sintered_ir::expr::Binary;

/// One integer's value in each trace.
pub(super) type Series = Vec<i64>;

/// Arithmetic on sizes that the model can read when it runs.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Formula {
    Constant(i64),
    /// The known size with this index.
    Size(usize),
    Binary(Binary, Box<Formula>, Box<Formula>),
}

impl Formula {
    /// The value in one trace. `None` if it overflows.
    pub fn eval(&self, sizes: &[Series], trace: usize) -> Option<i64> {
        match self {
            Self::Constant(value) => Some(*value),
            Self::Size(index) => Some(sizes[*index][trace]),
            Self::Binary(function, a, b) => {
                let (a, b) = (a.eval(sizes, trace)?, b.eval(sizes, trace)?);
                match function {
                    Binary::Add => a.checked_add(b),
                    Binary::Mul => a.checked_mul(b),
                    _ => Some(function.integer()(a, b)),
                }
            }
        }
    }

    /// The values of a known size at which the formula changes from one line to another.
    pub fn corners(&self, sizes: &[Series]) -> Vec<i64> {
        let Self::Binary(Binary::Min | Binary::Max, line, bound) = self else { return Vec::new() };
        let at = |formula: &Self, size: i64| formula.eval(&vec![vec![size]; sizes.len()], 0).unwrap_or(0);
        let (straight, mut corners) = match &**line {
            Self::Binary(Binary::Max, straight, _) => (straight, line.corners(sizes)),
            _ => (line, Vec::new()),
        };
        corners.extend((at(bound, 0) - at(straight, 0)).checked_div(at(straight, 1) - at(straight, 0)));
        corners
    }

    fn then(self, function: Binary, other: Self) -> Self {
        match (function, self, other) {
            (Binary::Add, Self::Constant(0), same) | (Binary::Mul, Self::Constant(1), same) => same,
            (Binary::Add, same, Self::Constant(0)) | (Binary::Mul | Binary::Div, same, Self::Constant(1)) => same,
            (_, a, b) => Self::Binary(function, a.into(), b.into()),
        }
    }

    fn by(self, function: Binary, constant: i64) -> Self {
        self.then(function, Self::Constant(constant))
    }
}

/// Formulas that may give `values`, the plainest first.
///
/// The first `free` of `sizes` are those of the free axes, and the first `2^free` traces are every combination of two
/// sizes of each. The other sizes are those of values that the model computes, such as that of a pooled image.
pub(super) fn guesses<'a>(values: &'a [i64], sizes: &'a [Series], free: usize) -> impl Iterator<Item = Formula> + 'a {
    let of_one_size = move |size: usize| {
        let samples: BTreeMap<i64, i64> = sizes[size].iter().copied().zip(values.iter().copied()).collect();
        let samples: Vec<_> = samples.into_iter().collect();
        [clamped_lines(size, &samples), stairs(size, &samples).into_iter().collect(), remainders(size, &samples)]
            .concat()
    };
    let pairs = (0..sizes.len()).flat_map(|a| (0..=a).map(move |b| (a, b)));
    let product = move |(a, b): (usize, usize)| {
        let factor = values[0].checked_div(sizes[a][0].checked_mul(sizes[b][0])?)?;
        Some(Formula::Size(a).then(Binary::Mul, Formula::Size(b)).by(Binary::Mul, factor))
    };
    (polynomial(values, &sizes[..free]).into_iter())
        .chain((0..sizes.len()).map(Formula::Size))
        .chain((0..sizes.len()).flat_map(of_one_size))
        .chain(pairs.filter_map(product))
}

/// `(Σ coefficient · product of some free sizes) / divisor`, by multilinear interpolation. With one axis this is
/// `a · batch + b`. Bit `i` of a term's index says whether the size of axis `i` is in its product.
fn polynomial(values: &[i64], free: &[Series]) -> Option<Formula> {
    let mut terms: Vec<i128> = values[..1 << free.len()].iter().map(|&value| value.into()).collect();
    let mut divisor = 1i128;
    // The line through two points, along one axis after another.
    for (axis, sizes) in free.iter().enumerate() {
        let (low, high) = (i128::from(sizes[0]), i128::from(sizes[1 << axis]));
        for without in (0..terms.len()).filter(|term| term >> axis & 1 == 0) {
            let (at_low, at_high) = (terms[without], terms[without | 1 << axis]);
            terms[without] = at_low.checked_mul(high)?.checked_sub(at_high.checked_mul(low)?)?;
            terms[without | 1 << axis] = at_high - at_low;
        }
        divisor = divisor.checked_mul(high - low)?;
    }
    let common = terms.iter().fold(divisor.abs(), |common, term| gcd(common, term.abs())) * divisor.signum();
    let mut sum = Formula::Constant(0);
    for (term, &coefficient) in terms.iter().enumerate().filter(|(_, coefficient)| **coefficient != 0) {
        let axes = (0..free.len()).filter(|axis| term >> axis & 1 == 1);
        let product = axes.fold(Formula::Constant(1), |product, axis| product.then(Binary::Mul, Formula::Size(axis)));
        sum = sum.then(Binary::Add, product.by(Binary::Mul, (coefficient / common).try_into().ok()?));
    }
    Some(sum.by(Binary::Div, (divisor / common).try_into().ok()?))
}

/// Two neighbouring samples of size and value, for each place at which the value changes.
fn changes(samples: &[(i64, i64)]) -> impl Iterator<Item = [(i64, i64); 2]> {
    samples.windows(2).map(|pair| [pair[0], pair[1]]).filter(|[before, after]| before.1 != after.1)
}

/// `a · size + b`, held within the least and the greatest value where it would pass them: `size.min(512)`.
fn clamped_lines(size: usize, samples: &[(i64, i64)]) -> Vec<Formula> {
    let line = |[(from, before), (to, after)]: [(i64, i64); 2]| {
        let slope = after.checked_sub(before).filter(|rise| rise % (to - from) == 0)? / (to - from);
        Some((slope, before.checked_sub(slope.checked_mul(from)?)?))
    };
    let mut lines: Vec<_> = changes(samples).filter_map(line).collect();
    lines.dedup();
    let values = || samples.iter().map(|sample| sample.1);
    let (least, greatest) = (values().min().unwrap_or(0), values().max().unwrap_or(0));
    let clamped = |(slope, offset): (i64, i64)| {
        let unclamped = || samples.iter().map(|sample| sample.0.saturating_mul(slope).saturating_add(offset));
        let mut formula = Formula::Size(size).by(Binary::Mul, slope).by(Binary::Add, offset);
        if unclamped().any(|value| value < least) {
            formula = formula.by(Binary::Max, least);
        }
        if unclamped().any(|value| value > greatest) {
            formula = formula.by(Binary::Min, greatest);
        }
        formula
    };
    lines.into_iter().map(clamped).collect()
}

/// `a · ((size + b) / c) + d`, rounded down, from the first two steps: `size / 2` or `size.next_multiple_of(8)`.
fn stairs(size: usize, samples: &[(i64, i64)]) -> Option<Formula> {
    let mut steps = changes(samples);
    let ([(_, below), (first, value)], [_, (second, _)]) = (steps.next()?, steps.next()?);
    let (run, rise) = (second - first, value.checked_sub(below)?);
    let offset = (-first).rem_euclid(run);
    let base = value.checked_sub(rise.checked_mul((first + offset) / run)?)?;
    Some(Formula::Size(size).by(Binary::Add, offset).by(Binary::Div, run).by(Binary::Mul, rise).by(Binary::Add, base))
}

/// `(b ± size) mod c`, such as the padding that fills up a last block.
fn remainders(size: usize, samples: &[(i64, i64)]) -> Vec<Formula> {
    let greatest = samples.iter().map(|sample| sample.1).max().unwrap_or(0);
    let Some(modulus) = greatest.checked_add(1).filter(|&modulus| modulus > 1) else { return Vec::new() };
    let remainder = |sign: i64| {
        let offset = samples[0].1.wrapping_sub(sign * samples[0].0).rem_euclid(modulus);
        Formula::Size(size).by(Binary::Mul, sign).by(Binary::Add, offset).by(Binary::Rem, modulus)
    };
    vec![remainder(1), remainder(-1)]
}

pub(super) fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes_at(points: &[(i64, i64)]) -> [Series; 2] {
        [points.iter().map(|point| point.0).collect(), points.iter().map(|point| point.1).collect()]
    }

    fn fit(f: fn(i64, i64) -> i64) -> Option<Formula> {
        let corners = [(2, 14), (3, 14), (2, 15), (3, 15)];
        let points: Vec<_> =
            corners.into_iter().chain((1..40).chain([99, 5000]).flat_map(|n| [(n, 14), (2, n)])).collect();
        let (sizes, values): (_, Vec<_>) = (sizes_at(&points), points.iter().map(|&(b, s)| f(b, s)).collect());
        let holds = |formula: &Formula| (0..points.len()).all(|at| formula.eval(&sizes, at) == Some(values[at]));
        guesses(&values, &sizes, 2).find(holds)
    }

    #[test]
    fn a_formula_that_is_found_holds_at_sizes_that_were_not_traced() {
        let functions: [fn(i64, i64) -> i64; 8] = [
            |b, s| 4 * b * s - 3 * b + s + 7,
            |_, s| 3 * s * s,
            |_, s| s / 2,
            |_, s| (s + 7) / 8 * 8,
            |_, s| (8 - s % 8) % 8,
            |_, s| s.min(777),
            |b, _| (2 * b - 9).clamp(5, 300),
            |_, s| (20 - s).max(0),
        ];
        let others = [(1, 1), (77, 776), (154, 778), (155, 123_457)];
        for (index, f) in functions.into_iter().enumerate() {
            let formula = fit(f).unwrap_or_else(|| panic!("function {index}"));
            for (at, &(b, s)) in others.iter().enumerate() {
                assert_eq!(formula.eval(&sizes_at(&others), at), Some(f(b, s)), "{formula:?}");
            }
        }
    }

    #[test]
    fn jumps_and_curves_have_no_formula() {
        assert_eq!(fit(|_, s| s.isqrt()), None);
        assert_eq!(fit(|_, s| i64::from(s > 1000)), None);
        assert_eq!(fit(|b, s| b.min(s)), None);
    }

    #[test]
    fn a_clamped_line_knows_its_corners() {
        assert_eq!(fit(|_, s| (2 * s - 10).clamp(4, 300)).unwrap().corners(&sizes_at(&[])), [7, 155]);
    }
}
