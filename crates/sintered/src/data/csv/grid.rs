//! The cells of a table in memory, where they take about as much room as in the file.

use std::fmt::{self, Display};
use std::iter;

use super::Csv;
use super::dialect::Delimited;
use super::rows::Rows;
use super::summary::first_summary_row;
use crate::data::unicode::normalized;

/// What follows each cell of a column. A file that holds it is refused.
const CELL_END: char = '\0';

pub(super) struct Grid {
    pub delimiter: u8,
    pub header_line: usize,
    pub rows: usize,
    pub columns: Vec<Column>,
    /// How many lines each row lies below the one before, in a byte for most. A byte of 255 is added to the next.
    line_steps: Vec<u8>,
}

pub(super) struct Column {
    pub name: String,
    /// Its place in the file's rows, from 0.
    pub position: usize,
    cells: String,
}

impl Column {
    pub fn cells(&self) -> impl DoubleEndedIterator<Item = &str> + Clone {
        self.cells.split_terminator(CELL_END)
    }
}

impl Grid {
    /// Goes through the rows twice, first to measure the columns. Columns that grew as they were filled would take up to
    /// twice the room.
    pub fn new(text: &Delimited, options: &Csv) -> Result<Self, String> {
        let data = Rows::new(text, options)?;
        let positions: Vec<_> = data.header.filled().collect();
        let (mut rows, mut sizes) = (0, vec![0; positions.len()]);
        data.for_each(|row| {
            rows += 1;
            for (size, &position) in sizes.iter_mut().zip(&positions) {
                *size += normalized(row.cell(position)).len() + CELL_END.len_utf8();
            }
        })?;
        if rows == 0 {
            return Err("it has no rows of data".into());
        }

        let column = |(position, size)| Column {
            name: normalized(data.header.cell(position)).into(),
            position,
            cells: String::with_capacity(size),
        };
        let mut columns: Vec<_> = positions.into_iter().zip(sizes).map(column).collect();
        let (mut line_steps, mut last_line) = (Vec::with_capacity(rows + rows / 64 + 16), 0);
        data.for_each(|row| {
            for column in &mut columns {
                column.cells.push_str(&normalized(row.cell(column.position)));
                column.cells.push(CELL_END);
            }
            let step = row.line - last_line;
            line_steps.extend(iter::repeat_n(u8::MAX, step / 255).chain([(step % 255) as u8]));
            last_line = row.line;
        })?;

        let grid = Self { delimiter: text.delimiter, header_line: data.header.line, rows, columns, line_steps };
        if let Some(row) = first_summary_row(&grid) {
            return Err(format!(
                "line {} holds the totals or other statistics of the rows above it; remove it and any rows below it or, \
                 if it is data, move it further up",
                grid.line_of(row)
            ));
        }
        Ok(grid)
    }

    /// Says which cell a fault is in.
    pub fn locate(&self, row: usize, column: &Column, cause: impl Display) -> String {
        format!("line {}, column {}: {cause}", self.line_of(row), Quoted(&column.name))
    }

    fn line_of(&self, row: usize) -> usize {
        let steps = self.line_steps.split_inclusive(|&step| step < u8::MAX).take(row + 1);
        steps.flatten().map(|&step| usize::from(step)).sum()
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
