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

/// Spells the numbers at one width, with their decimal points in one column.
fn align(numbers: &[Number], precision: Option<usize>) -> Vec<String> {
    let sizes = || numbers.iter().map(|x| x.to_f64().abs()).filter(|size| size.is_finite() && *size > 0.0);
    let scientific = precision.is_none() && sizes().any(|size| size >= 1e8) | (sizes().fold(1.0, f64::min) < 1e-4);
    let spell = |number: &Number| match (number.to_f64(), precision) {
        _ if !number.kind().is_float() => number.to_string(),
        (x, _) if !x.is_finite() => x.to_string().to_lowercase(),
        (x, Some(digits)) => format!("{x:.digits$}"),
        (x, None) if scientific => {
            let text = format!("{x:.DIGITS$e}");
            let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
        (x, None) => format!("{x:.DIGITS$}").trim_end_matches('0').to_owned(),
    };
    let texts: Vec<String> = numbers.iter().map(spell).collect();
    let decimals = |text: &str| text.find('.').map(|point| text.len() - point);
    let most = texts.iter().filter_map(|text| decimals(text)).max().unwrap_or(0);
    let texts: Vec<_> =
        texts.iter().map(|text| text.clone() + &" ".repeat(most - decimals(text).unwrap_or(most))).collect();
    let width = texts.iter().map(String::len).max().unwrap_or(0);
    texts.iter().map(|text| format!("{text:>width$}")).collect()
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
