//! The printable table of a module's parameters and buffers.

use std::fmt;

use crate::{Buffer, DType, Param};

/// A table of a module's parameters and buffers, from [`Module::summary`](super::Module::summary).
///
/// ```
/// use sintered::prelude::*;
///
/// let table = "\
/// weight  [2, 3]  f32  6
/// bias    [2]     f32  2
/// 8 parameters, 8 of them trainable";
/// assert_eq!(Linear::new(3, 2).summary().to_string(), table);
/// ```
#[derive(Clone, Debug)]
pub struct Summary {
    rows: Vec<SummaryRow>,
}

#[derive(Clone, Debug)]
struct SummaryRow {
    /// The name, the shape, the dtype and the count.
    cells: [String; 4],
    numel: usize,
    role: TensorRole,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum TensorRole {
    Trainable,
    Frozen,
    Buffer,
}

impl SummaryRow {
    fn new(name: &str, shape: &[usize], dtype: DType, role: TensorRole) -> Self {
        let numel: usize = shape.iter().product();
        Self { cells: [name.to_owned(), format!("{shape:?}"), dtype.to_string(), numel.to_string()], numel, role }
    }
}

impl Summary {
    pub(super) fn new(params: &[(String, Param)], buffers: &[(String, Buffer)]) -> Self {
        let mut rows = Vec::new();
        for (name, param) in params {
            let role = if param.is_frozen() { TensorRole::Frozen } else { TensorRole::Trainable };
            rows.push(SummaryRow::new(name, &param.shape(), param.dtype(), role));
        }
        for (name, buffer) in buffers {
            rows.push(SummaryRow::new(name, &buffer.shape(), buffer.dtype(), TensorRole::Buffer));
        }
        Self { rows }
    }

    fn count(&self, role: TensorRole) -> usize {
        self.rows.iter().filter(|row| row.role == role).map(|row| row.numel).sum()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.rows.iter().map(|row| row.cells[column].chars().count()).max().unwrap_or(0);
        let [names, shapes, dtypes, counts] = [0, 1, 2, 3].map(width);
        for SummaryRow { cells: [name, shape, dtype, count], role, .. } in &self.rows {
            let note = match role {
                TensorRole::Trainable => "",
                TensorRole::Frozen => "  frozen",
                TensorRole::Buffer => "  buffer",
            };
            writeln!(f, "{name:names$}  {shape:shapes$}  {dtype:dtypes$}  {count:>counts$}{note}")?;
        }
        let trainable = self.count(TensorRole::Trainable);
        write!(f, "{} parameters, {trainable} of them trainable", trainable + self.count(TensorRole::Frozen))
    }
}
