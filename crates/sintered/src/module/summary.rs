//! The printable table of a module's tensors.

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
    rows: Vec<Row>,
}

#[derive(Clone, Debug)]
struct Row {
    /// The name, the shape, the dtype and the count.
    cells: [String; 4],
    numel: usize,
    role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Trainable,
    Frozen,
    Buffer,
}

impl Row {
    fn new(name: &str, shape: &[usize], dtype: DType, role: Role) -> Self {
        let numel: usize = shape.iter().product();
        Self { cells: [name.to_owned(), format!("{shape:?}"), dtype.to_string(), numel.to_string()], numel, role }
    }
}

impl Summary {
    pub(super) fn new(params: &[(String, Param)], buffers: &[(String, Buffer)]) -> Self {
        let role = |param: &Param| if param.is_frozen() { Role::Frozen } else { Role::Trainable };
        let params = params.iter().map(|(name, param)| Row::new(name, &param.shape(), param.dtype(), role(param)));
        let buffers =
            buffers.iter().map(|(name, buffer)| Row::new(name, &buffer.shape(), buffer.dtype(), Role::Buffer));
        Self { rows: params.chain(buffers).collect() }
    }

    fn count(&self, role: Role) -> usize {
        self.rows.iter().filter(|row| row.role == role).map(|row| row.numel).sum()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.rows.iter().map(|row| row.cells[column].chars().count()).max().unwrap_or(0);
        let [names, shapes, dtypes, counts] = [0, 1, 2, 3].map(width);
        for Row { cells: [name, shape, dtype, count], role, .. } in &self.rows {
            let note = match role {
                Role::Trainable => "",
                Role::Frozen => "  frozen",
                Role::Buffer => "  buffer",
            };
            writeln!(f, "{name:names$}  {shape:shapes$}  {dtype:dtypes$}  {count:>counts$}{note}")?;
        }
        let trainable = self.count(Role::Trainable);
        write!(f, "{} parameters, {trainable} of them trainable", trainable + self.count(Role::Frozen))
    }
}
