//! What a routine is compiled from, and remembered by.

use sintered_ir::DType;

use crate::map::interpreter::Instruction;

/// How a routine uses an operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum OperandRole {
    /// It reads or writes contiguous rows. With 16 lanes they may also be of `bool`s or 16-bit floats.
    Dense(DType),
    /// It reads one value for each row. With 16 lanes that may also be a 16-bit float.
    Row(DType),
    /// It writes the sum of each row, and over the vector's room after that.
    RowSum,
    /// It adds each row to the one that is there.
    ColumnSum,
}

/// All that a routine depends on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct RoutineKey {
    pub lanes: usize,
    pub code: Vec<Instruction>,
    /// The cells below this are operands.
    pub operands: usize,
    /// A *stream* is an operand that the routine steps through, row by row. These are the operands that are read, then
    /// those that are stored, and then the sums.
    pub streams: Vec<(usize, OperandRole)>,
    /// The cell that each sum adds up.
    pub reduced_cells: Vec<usize>,
}
