//! The cells of a table in memory, where they take about as much room as in the file.

use std::fmt::{self, Display};

use super::Csv;
use super::dialect::Delimited;
use super::rows::DataRows;
use crate::data::unicode::normalized;

/// What follows each cell of a column. A file that holds it is refused.
const CELL_END: char = '\0';

pub(super) struct Grid {
    pub delimiter: u8,
    pub header_line: usize,
    pub rows: usize,
    pub columns: Vec<Column>,
    lines: RowLines,
}

/// The line of each row in the file, for errors. It takes about a byte a row.
struct RowLines {
    /// How many lines each row lies below the one before. A byte of 255 is added to the next.
    steps: Vec<u8>,
    last_line: usize,
}

impl RowLines {
    fn with_capacity(rows: usize) -> Self {
        // The rest is for the steps that take several bytes.
        Self { steps: Vec::with_capacity(rows + rows / 64 + 16), last_line: 0 }
    }

    fn push(&mut self, line: usize) {
        let step = line - self.last_line;
        self.steps.resize(self.steps.len() + step / 255, u8::MAX);
        self.steps.push((step % 255) as u8);
        self.last_line = line;
    }

    fn line_of(&self, row: usize) -> usize {
        let (mut line, mut rows_passed) = (0, 0);
        for &step in &self.steps {
            line += usize::from(step);
            rows_passed += usize::from(step < u8::MAX);
            if rows_passed > row {
                break;
            }
        }
        line
    }
}

pub(super) struct Column {
    pub name: String,
    /// Its position in the file's rows, from 0.
    pub position: usize,
    cells: String,
}

impl Column {
    pub fn cells(&self) -> impl DoubleEndedIterator<Item = &str> + Clone {
        self.cells.split_terminator(CELL_END)
    }
}

impl Grid {
    /// Goes through the rows twice, first to measure the columns. Columns that grew as they were filled would take up
    /// to twice the room.
    pub fn new(text: &Delimited, options: &Csv) -> Result<Self, String> {
        let data = DataRows::new(text, options)?;
        let positions: Vec<_> = data.header.filled().collect();
        let (mut rows, mut sizes) = (0, vec![0; positions.len()]);
        data.for_each(&mut |row| {
            rows += 1;
            for (size, &position) in sizes.iter_mut().zip(&positions) {
                *size += normalized(row.cell(position)).len() + CELL_END.len_utf8();
            }
        })?;
        if rows == 0 {
            return Err("it has no rows of data".into());
        }

        let mut columns = Vec::with_capacity(positions.len());
        for (&position, &size) in positions.iter().zip(&sizes) {
            let name = normalized(data.header.cell(position)).into();
            columns.push(Column { name, position, cells: String::with_capacity(size) });
        }
        let mut lines = RowLines::with_capacity(rows);
        data.for_each(&mut |row| {
            for column in &mut columns {
                column.cells.push_str(&normalized(row.cell(column.position)));
                column.cells.push(CELL_END);
            }
            lines.push(row.line);
        })?;

        Ok(Self { delimiter: text.delimiter, header_line: data.header.line, rows, columns, lines })
    }

    /// The line of the file on which a row starts.
    pub fn line_of(&self, row: usize) -> usize {
        self.lines.line_of(row)
    }

    /// Says which cell a fault is in.
    pub fn locate(&self, row: usize, column: &Column, cause: &str) -> String {
        format!("line {}, column {}: {cause}", self.lines.line_of(row), Quoted(&column.name))
    }
}

/// The start of a cell, escaped, for a message.
pub(super) struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self.0[..self.0.floor_char_boundary(60)];
        write!(f, "{start:?}{}", if start.len() < self.0.len() { "…" } else { "" })
    }
}
