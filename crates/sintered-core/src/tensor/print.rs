//! Tensors as text, laid out as NumPy lays them out.

use std::fmt;

use sintered_ir::Number;

use crate::Tensor;

/// Tensors with more elements than this show only the ends of each long axis.
const MAX_PRINTED_IN_FULL: usize = 1000;
/// How many entries each end shows.
const EDGE_ITEMS: usize = 3;
const LINE_WIDTH: usize = 75;
const DIGITS: usize = 4;

/// One line, without the elements: `Tensor(f32[2, 3], cpu)`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tracked = if self.requires_grad() { ", requires_grad" } else { "" };
        write!(f, "Tensor({}{:?}, {}{tracked})", self.dtype(), self.shape(), self.device())
    }
}

/// The elements in nested brackets, with up to four decimals or as many as the format asks for.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(mut shown) = crate::trace::materialized(&self.detach()).ok().filter(|x| x.symbol().is_none()) else {
            return write!(f, "<a placeholder for {}{:?}>", self.dtype(), self.shape());
        };
        if self.numel() == 0 {
            return f.write_str("[]");
        }
        let elided: Vec<bool> =
            self.shape().iter().map(|&size| self.numel() > MAX_PRINTED_IN_FULL && size > 2 * EDGE_ITEMS).collect();
        for axis in (0..self.rank()).filter(|&axis| elided[axis]) {
            let ends = [0, self.shape()[axis] - EDGE_ITEMS].map(|start| shown.narrow(axis, start, EDGE_ITEMS));
            shown = crate::trace::suspended(|| Self::cat(&ends, axis));
        }
        let dtype = self.dtype();
        let numbers: Vec<_> = shown.to_bytes().chunks(dtype.size()).map(|bytes| Number::read(dtype, bytes)).collect();
        write_nested(f, &align(&numbers, f.precision()), shown.shape(), &elided, 0)
    }
}

/// Formats the numbers at one width, with their decimal points in one column.
fn align(numbers: &[Number], precision: Option<usize>) -> Vec<String> {
    let is_extreme = |number: &Number| {
        let size = number.to_f64().abs();
        size.is_finite() && size > 0.0 && !(1e-4..1e8).contains(&size)
    };
    let is_scientific = numbers.iter().any(is_extreme);
    let mut texts: Vec<String> = numbers.iter().map(|number| format_number(number, precision, is_scientific)).collect();

    // How many characters follow the decimal point. A text without one gets no padding on the right.
    let fraction_len = |text: &str| text.bytes().rev().position(|byte| byte == b'.');
    let mut longest_fraction = 0;
    for text in &texts {
        longest_fraction = longest_fraction.max(fraction_len(text).unwrap_or(0));
    }
    let mut width = 0;
    for text in &mut texts {
        let padding = longest_fraction - fraction_len(text).unwrap_or(longest_fraction);
        text.push_str(&" ".repeat(padding));
        width = width.max(text.len());
    }
    for text in &mut texts {
        *text = format!("{text:>width$}");
    }
    texts
}

fn format_number(number: &Number, precision: Option<usize>, is_scientific: bool) -> String {
    match (number.to_f64(), precision) {
        _ if !number.kind().is_float() => number.to_string(),
        (x, _) if x.is_nan() => "nan".into(),
        (x, _) if x.is_infinite() => x.to_string(),
        (x, Some(digits)) => format!("{x:.digits$}"),
        (x, None) if is_scientific => {
            let text = format!("{x:.DIGITS$e}");
            let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
        (x, None) => format!("{x:.DIGITS$}").trim_end_matches('0').to_owned(),
    }
}

fn write_nested(
    f: &mut fmt::Formatter<'_>,
    cells: &[String],
    shape: &[usize],
    elided: &[bool],
    axis: usize,
) -> fmt::Result {
    let Some(&size) = shape.get(axis) else { return f.write_str(&cells[0]) };
    let inner_axes = shape.len() - axis - 1;
    let per_line = if inner_axes == 0 { ((LINE_WIDTH - axis - 1) / (cells[0].len() + 1)).max(1) } else { 1 };
    let new_line = "\n".repeat(inner_axes.max(1)) + &" ".repeat(axis + 1);
    f.write_str("[")?;
    for (index, part) in cells.chunks(cells.len() / size).enumerate() {
        let gap = if index % per_line == 0 { &new_line } else { " " };
        if elided[axis] && index == EDGE_ITEMS {
            write!(f, "{gap}...")?;
        }
        f.write_str(if index == 0 { "" } else { gap })?;
        write_nested(f, part, shape, elided, axis + 1)?;
    }
    f.write_str("]")
}
