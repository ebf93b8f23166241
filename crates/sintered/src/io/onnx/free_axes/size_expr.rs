//! Finding the formula behind an integer that differs between traces.
//!
//! Each kind of formula is guessed from a few of the integer's values, and counts only if it gives all of them. The
//! kinds are tried in this order, the plainest first:
//!
//! | Kind | Example |
//! |---|---|
//! | A polynomial in the free sizes, of degree one in each | `4 · batch · length + 7` |
//! | A size that the model has computed | the height of a pooled image |
//! | A clamped line in one size | `min(length, 512)` |
//! | A staircase in one size | `(length + 7) / 8 · 8` |
//! | A remainder of one size | `(8 - length) mod 8` |
//! | A multiple of the product of two sizes | `3 · length²` |

use sintered_core::internal::sorting;
use sintered_ir::expr::Binary;

/// One integer's value in each trace.
pub(super) type PerTrace = Vec<i64>;

/// A formula on sizes that the model can read when it runs.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum SizeExpr {
    Constant(i64),
    /// The known size with this index.
    Size(usize),
    Binary(Binary, Box<SizeExpr>, Box<SizeExpr>),
}

impl SizeExpr {
    /// The value in one trace. `None` if it overflows.
    pub fn eval(&self, known_sizes: &[PerTrace], trace: usize) -> Option<i64> {
        self.eval_with(&|index| known_sizes[index][trace])
    }

    fn eval_with(&self, size: &dyn Fn(usize) -> i64) -> Option<i64> {
        match self {
            Self::Constant(value) => Some(*value),
            Self::Size(index) => Some(size(*index)),
            Self::Binary(function, a, b) => {
                let (a, b) = (a.eval_with(size)?, b.eval_with(size)?);
                match function {
                    Binary::Add => a.checked_add(b),
                    Binary::Mul => a.checked_mul(b),
                    _ => Some(function.integer()(a, b)),
                }
            }
        }
    }

    /// The sizes at which a clamped line meets its bounds. Other formulas have none.
    pub fn breakpoints(&self) -> Vec<usize> {
        let Self::Binary(Binary::Min | Binary::Max, clamped, bound) = self else { return Vec::new() };
        // A line with both bounds is `min(max(line, least), greatest)`.
        let mut breakpoints = clamped.breakpoints();
        let line = if let Self::Binary(Binary::Max, line, _) = &**clamped { line } else { clamped };
        let at = |formula: &Self, size: i64| formula.eval_with(&|_| size).unwrap_or(0);
        let (offset, slope) = (at(line, 0), at(line, 1) - at(line, 0));
        if let Some(size @ 0..) = (at(bound, 0) - offset).checked_div(slope) {
            breakpoints.push(size as usize);
        }
        breakpoints
    }

    /// `function(self, other)`, without adding 0, or multiplying or dividing by 1.
    fn combine(self, function: Binary, other: Self) -> Self {
        match (function, &self, &other) {
            (Binary::Add, Self::Constant(0), _) | (Binary::Mul, Self::Constant(1), _) => other,
            (Binary::Add, _, Self::Constant(0)) | (Binary::Mul | Binary::Div, _, Self::Constant(1)) => self,
            _ => Self::Binary(function, Box::new(self), Box::new(other)),
        }
    }

    fn plus(self, constant: i64) -> Self {
        self.combine(Binary::Add, Self::Constant(constant))
    }

    fn times(self, constant: i64) -> Self {
        self.combine(Binary::Mul, Self::Constant(constant))
    }

    fn divided_by(self, constant: i64) -> Self {
        self.combine(Binary::Div, Self::Constant(constant))
    }
}

/// The plainest formula that is guessed from `values`, and whose value in each trace `matches_trace` accepts.
///
/// The first `free_count` of `known_sizes` are those of the free axes, and the first `2^free_count` traces are every
/// combination of two sizes of each. The other sizes are those of values that the model computes.
pub(super) fn find(
    values: &[i64],
    known_sizes: &[PerTrace],
    free_count: usize,
    matches_trace: &dyn Fn(usize, i64) -> bool,
) -> Option<SizeExpr> {
    let holds = |formula: &SizeExpr| {
        (0..values.len()).all(|trace| formula.eval(known_sizes, trace).is_some_and(|value| matches_trace(trace, value)))
    };
    if let Some(formula) = polynomial(values, &known_sizes[..free_count])
        && holds(&formula)
    {
        return Some(formula);
    }
    for index in 0..known_sizes.len() {
        if holds(&SizeExpr::Size(index)) {
            return Some(SizeExpr::Size(index));
        }
    }
    for (index, sizes) in known_sizes.iter().enumerate() {
        for formula in &ValuesBySize::new(index, sizes, values).guesses() {
            if holds(formula) {
                return Some(formula.clone());
            }
        }
    }
    for a in 0..known_sizes.len() {
        for b in 0..=a {
            if let Some(formula) = multiple_of_product(values, known_sizes, a, b)
                && holds(&formula)
            {
                return Some(formula);
            }
        }
    }
    None
}

/// `(Σ coefficient · product of some free sizes) / divisor`, by multilinear interpolation. With one axis this is
/// `a · batch + b`. Bit `i` of a term's index says whether the size of axis `i` is in its product.
fn polynomial(values: &[i64], free_sizes: &[PerTrace]) -> Option<SizeExpr> {
    let term_count = 1usize << free_sizes.len();
    let has_axis = |term: usize, axis: usize| term >> axis & 1 == 1;
    let mut coefficients = Vec::new();
    for &value in &values[..term_count] {
        coefficients.push(i128::from(value));
    }

    // Along one axis after another, each pair of values becomes the offset and the slope of the line through them. Both
    // stay multiplied by the distance between the two sizes, so that they are integers.
    let mut divisor = 1i128;
    for (axis, sizes) in free_sizes.iter().enumerate() {
        let (first_size, second_size) = (i128::from(sizes[0]), i128::from(sizes[1 << axis]));
        for offset_term in 0..term_count {
            if !has_axis(offset_term, axis) {
                let slope_term = offset_term | 1 << axis;
                let (at_first, at_second) = (coefficients[offset_term], coefficients[slope_term]);
                coefficients[offset_term] =
                    at_first.checked_mul(second_size)?.checked_sub(at_second.checked_mul(first_size)?)?;
                coefficients[slope_term] = at_second - at_first;
            }
        }
        divisor = divisor.checked_mul(second_size - first_size)?;
    }

    // The fraction is reduced, and its divisor made positive.
    let mut common_factor = divisor.abs();
    for coefficient in &coefficients {
        common_factor = gcd(common_factor, coefficient.abs());
    }
    common_factor *= divisor.signum();

    let mut sum = SizeExpr::Constant(0);
    for (term, &coefficient) in coefficients.iter().enumerate() {
        if coefficient == 0 {
            continue;
        }
        let mut product = SizeExpr::Constant(1);
        for axis in 0..free_sizes.len() {
            if has_axis(term, axis) {
                product = product.combine(Binary::Mul, SizeExpr::Size(axis));
            }
        }
        sum = sum.combine(Binary::Add, product.times((coefficient / common_factor).try_into().ok()?));
    }
    Some(sum.divided_by((divisor / common_factor).try_into().ok()?))
}

/// `factor · size_a · size_b`, with the factor of the first trace.
fn multiple_of_product(values: &[i64], known_sizes: &[PerTrace], a: usize, b: usize) -> Option<SizeExpr> {
    let factor = values[0].checked_div(known_sizes[a][0].checked_mul(known_sizes[b][0])?)?;
    Some(SizeExpr::Size(a).combine(Binary::Mul, SizeExpr::Size(b)).times(factor))
}

/// The integer's `value` in a trace in which some known size is `size`.
#[derive(Clone, Copy)]
struct Observation {
    size: i64,
    value: i64,
}

/// The integer as a function of one known size.
struct ValuesBySize {
    size_index: usize,
    /// One for each size, in rising order.
    observations: Vec<Observation>,
    least_value: i64,
    greatest_value: i64,
}

impl ValuesBySize {
    fn new(size_index: usize, sizes: &[i64], values: &[i64]) -> Self {
        let mut traces: Vec<_> = (0..sizes.len()).collect();
        sorting::sort_by(&mut traces, |&a, &b| sizes[a].cmp(&sizes[b]));
        let mut observations: Vec<Observation> = Vec::new();
        for &trace in &traces {
            match observations.last_mut() {
                // Any one trace of a size will do, since a guess is checked against all.
                Some(last) if last.size == sizes[trace] => last.value = values[trace],
                _ => observations.push(Observation { size: sizes[trace], value: values[trace] }),
            }
        }
        let (mut least_value, mut greatest_value) = (i64::MAX, i64::MIN);
        for observation in &observations {
            least_value = least_value.min(observation.value);
            greatest_value = greatest_value.max(observation.value);
        }
        Self { size_index, observations, least_value, greatest_value }
    }

    fn guesses(&self) -> Vec<SizeExpr> {
        // The neighbouring observations between which the value changes.
        let mut changes = Vec::new();
        for pair in self.observations.windows(2) {
            if pair[0].value != pair[1].value {
                changes.push([pair[0], pair[1]]);
            }
        }
        let mut guesses = Vec::new();
        let mut previous_line = None;
        for &[before, after] in &changes {
            if let Some(line) = IntegerLine::through(before, after)
                && previous_line != Some(line)
            {
                guesses.push(self.clamped(line));
                previous_line = Some(line);
            }
        }
        if let Some(staircase) = self.staircase(&changes) {
            guesses.push(staircase);
        }
        if let Some(modulus @ 2..) = self.greatest_value.checked_add(1) {
            guesses.push(self.remainder(1, modulus));
            guesses.push(self.remainder(-1, modulus));
        }
        guesses
    }

    /// `slope · size + offset`, held within the least and the greatest value where it would pass them.
    fn clamped(&self, IntegerLine { slope, offset }: IntegerLine) -> SizeExpr {
        let (mut passes_least, mut passes_greatest) = (false, false);
        for observation in &self.observations {
            let unclamped = observation.size.saturating_mul(slope).saturating_add(offset);
            passes_least |= unclamped < self.least_value;
            passes_greatest |= unclamped > self.greatest_value;
        }
        let mut formula = SizeExpr::Size(self.size_index).times(slope).plus(offset);
        if passes_least {
            formula = formula.combine(Binary::Max, SizeExpr::Constant(self.least_value));
        }
        if passes_greatest {
            formula = formula.combine(Binary::Min, SizeExpr::Constant(self.greatest_value));
        }
        formula
    }

    /// `height · ((size + shift) / width) + base`, rounded down, from the first two steps of the staircase.
    fn staircase(&self, changes: &[[Observation; 2]]) -> Option<SizeExpr> {
        let &[[below, first_step], [_, second_step], ..] = changes else { return None };
        let width = second_step.size - first_step.size;
        let height = first_step.value.checked_sub(below.value)?;
        let shift = (-first_step.size).rem_euclid(width);
        let base = first_step.value.checked_sub(height.checked_mul((first_step.size + shift) / width)?)?;
        Some(SizeExpr::Size(self.size_index).plus(shift).divided_by(width).times(height).plus(base))
    }

    /// `(sign · size + offset) mod modulus`, such as the padding that fills up a last block.
    fn remainder(&self, sign: i64, modulus: i64) -> SizeExpr {
        let Observation { size, value } = self.observations[0];
        let offset = value.wrapping_sub(sign * size).rem_euclid(modulus);
        SizeExpr::Size(self.size_index).times(sign).plus(offset).combine(Binary::Rem, SizeExpr::Constant(modulus))
    }
}

#[derive(Clone, Copy, PartialEq)]
struct IntegerLine {
    slope: i64,
    offset: i64,
}

impl IntegerLine {
    /// `None` if the slope is not an integer.
    fn through(a: Observation, b: Observation) -> Option<Self> {
        let (rise, run) = (b.value.checked_sub(a.value)?, b.size - a.size);
        if rise % run != 0 {
            return None;
        }
        let slope = rise / run;
        Some(Self { slope, offset: a.value.checked_sub(slope.checked_mul(a.size)?)? })
    }
}

/// The greatest common divisor, by Euclid's algorithm.
pub(super) fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes_at(points: &[(i64, i64)]) -> [PerTrace; 2] {
        [points.iter().map(|point| point.0).collect(), points.iter().map(|point| point.1).collect()]
    }

    fn fit(f: fn(i64, i64) -> i64) -> Option<SizeExpr> {
        let corners = [(2, 14), (3, 14), (2, 15), (3, 15)];
        let points: Vec<_> =
            corners.into_iter().chain((1..40).chain([99, 5000]).flat_map(|n| [(n, 14), (2, n)])).collect();
        let (sizes, values): (_, Vec<_>) = (sizes_at(&points), points.iter().map(|&(b, s)| f(b, s)).collect());
        find(&values, &sizes, 2, &|trace, value| value == values[trace])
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
    fn a_clamped_line_knows_its_breakpoints() {
        assert_eq!(fit(|_, s| (2 * s - 10).clamp(4, 300)).unwrap().breakpoints(), [7, 155]);
    }
}
