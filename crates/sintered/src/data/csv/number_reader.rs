//! The cells of one column as numbers, or the reason why a cell is none.

use super::ambiguous_marks::{AmbiguousMarks, MarkMeaning};
use super::grid::{Grid, Quoted};
use super::numbers::{ambiguous_mark, is_amount, is_missing, is_number};
use super::{Csv, DecimalMark};

const MISSING: &str = "the number is missing; fill it in, or set `fill`";

/// Whether an ambiguous point may be taken for a decimal point only because that is the custom.
#[derive(Clone, Copy, PartialEq)]
enum Custom {
    Counts,
    /// Where an integer is wanted, it is no reason to take `12.000` for 12.
    IsNotEnough,
}

pub(super) struct NumberReader<'a> {
    grid: &'a Grid,
    marks: &'a AmbiguousMarks,
    options: &'a Csv,
    pub column: usize,
    mark: DecimalMark,
    /// What an ambiguous point and an ambiguous comma mean in this column, once one has been met.
    meanings: [Option<MarkMeaning>; 2],
}

impl<'a> NumberReader<'a> {
    pub fn new(grid: &'a Grid, marks: &'a AmbiguousMarks, options: &'a Csv, column: usize, mark: DecimalMark) -> Self {
        Self { grid, marks, options, column, mark, meanings: [None; 2] }
    }

    pub fn float(&mut self, cell: &str) -> Result<f32, String> {
        if is_missing(cell) {
            return Ok(self.options.fill.ok_or(MISSING)? as f32);
        }
        match self.mark_of(cell, Custom::Counts)?.parse(cell) {
            Some(value) if (value as f32).is_finite() => Ok(value as f32),
            Some(_) => Err(format!("{} is too large for f32", Quoted(cell))),
            None => Err(why_no_number(cell)),
        }
    }

    pub fn integer(&mut self, cell: &str) -> Result<i64, String> {
        if is_missing(cell) {
            let fill = self.options.fill.ok_or(MISSING)?;
            if fill as i64 as f64 != fill {
                return Err(format!("the number is missing, and the `fill` of {fill} is not an integer"));
            }
            return Ok(fill as i64);
        }
        let mark = self.mark_of(cell, Custom::IsNotEnough)?;
        mark.parse_integer(cell).ok_or_else(|| match mark.parse(cell) {
            Some(_) => format!("{} is not an integer with all its digits that fits in i64", Quoted(cell)),
            None => why_no_number(cell),
        })
    }

    /// The decimal mark to read `cell` with.
    fn mark_of(&mut self, cell: &str, custom: Custom) -> Result<DecimalMark, String> {
        let Self { grid, marks, options, .. } = *self;
        let Some(mark) = ambiguous_mark(cell).filter(|_| options.decimal_mark.is_none()) else { return Ok(self.mark) };
        match *self.meanings[mark as usize].get_or_insert_with(|| marks.meaning(grid, self.column, mark)) {
            MarkMeaning::Decimals => Ok(mark),
            MarkMeaning::PresumedDecimals if custom == Custom::Counts => Ok(mark),
            MarkMeaning::Thousands => Ok(mark.other()),
            _ => Err(format!("{} is ambiguous: it may have decimals or thousands; set `decimal_mark`", Quoted(cell))),
        }
    }
}

fn why_no_number(cell: &str) -> String {
    let why = if is_number(cell) {
        "has another decimal mark than the rest; mend it, or set `decimal_mark`"
    } else if is_amount(cell) {
        "is not a plain number; leave out any currency or per cent sign, and put a minus in front of a negative number"
    } else {
        "is not a finite number; mend it, or read the column as `labels` or `text`"
    };
    format!("{} {why}", Quoted(cell))
}
