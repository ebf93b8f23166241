//! Whether `1.250` is one and a quarter or more than a thousand, from what the other cells of its table show.

use std::sync::OnceLock;

use super::DecimalMark;
use super::grid::{Column, Grid};
use super::numbers::{ambiguous_mark, certain_mark, is_missing, is_number};

/// What the cells of one column show about the way in which they are written.
#[derive(Default)]
struct ColumnStyle {
    /// Whether every cell is a number or is missing.
    all_numbers: bool,
    /// The decimal mark of the first cell that leaves no doubt.
    mark: Option<DecimalMark>,
    /// Whether such a cell also groups its thousands with the other mark, as `1.234,5` and `1.234.567` do.
    groups_thousands: bool,
    /// Whether a cell has thousands that are not grouped, as `1234` has.
    leaves_ungrouped: bool,
    /// The different marks of its ambiguous cells.
    ambiguous_marks: Vec<DecimalMark>,
}

impl ColumnStyle {
    fn of(column: &Column) -> Self {
        let mut style = Self { all_numbers: true, ..Self::default() };
        for cell in column.cells().filter(|cell| !is_missing(cell)) {
            if let Some(mark) = ambiguous_mark(cell) {
                if !style.ambiguous_marks.contains(&mark) {
                    style.ambiguous_marks.push(mark);
                }
            } else if let Some(mark) = certain_mark(cell) {
                let columns_mark = *style.mark.get_or_insert(mark);
                style.groups_thousands |= mark == columns_mark && cell.contains(mark.other().symbol());
            } else {
                style.all_numbers = style.all_numbers && is_number(cell);
            }
            let leading_digits = cell.trim_start_matches(['+', '-']).bytes().take_while(u8::is_ascii_digit).count();
            style.leaves_ungrouped |= leading_digits > 3;
        }
        style
    }
}

/// What the mark in an ambiguous cell stands before.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MarkMeaning {
    Decimals,
    Thousands,
    /// No cell shows any mark, but a point in a file without semicolons is a decimal point by custom.
    PresumedDecimals,
    Unknown,
}

/// The styles of a table's columns, each found when an ambiguous cell first needs it.
pub(super) struct AmbiguousMarks(Vec<OnceLock<ColumnStyle>>);

impl AmbiguousMarks {
    pub fn new(grid: &Grid) -> Self {
        Self(grid.columns.iter().map(|_| OnceLock::new()).collect())
    }

    /// How to read the cells of a column whose `mark` stands before three last digits.
    ///
    /// A slip of the hand makes one `3,5` among `1.250` and `2.375`. So it takes more to read a mark as one of
    /// thousands, which makes the number a thousand times larger, than a cell that has the other mark before its
    /// decimals.
    pub fn meaning(&self, grid: &Grid, column: usize, mark: DecimalMark) -> MarkMeaning {
        let own = self.style(grid, column);
        match own.mark {
            Some(shown) if shown == mark => MarkMeaning::Decimals,
            Some(_) if own.groups_thousands => MarkMeaning::Thousands,
            Some(_) => MarkMeaning::Unknown,
            None if own.ambiguous_marks.len() > 1 => MarkMeaning::Unknown,
            None => self.meaning_by_other_columns(grid, own, mark),
        }
    }

    /// For a column, of style `own`, that shows nothing itself.
    fn meaning_by_other_columns(&self, grid: &Grid, own: &ColumnStyle, mark: DecimalMark) -> MarkMeaning {
        let (mut same_is_decimal, mut other_is_decimal, mut mark_groups_thousands) = (false, false, false);
        for column in 0..grid.columns.len() {
            let style = self.style(grid, column);
            let Some(shown) = style.mark.filter(|_| style.all_numbers) else { continue };
            if shown == mark {
                same_is_decimal = true;
            } else {
                other_is_decimal = true;
                mark_groups_thousands |= style.groups_thousands;
            }
        }
        // Spreadsheets put semicolons between cells in the countries that write a decimal comma.
        let customary = if grid.delimiter == b';' { DecimalMark::Comma } else { DecimalMark::Point };
        let may_group_thousands = (mark != customary || mark_groups_thousands) && !own.leaves_ungrouped;
        match (same_is_decimal, other_is_decimal) {
            (true, false) => MarkMeaning::Decimals,
            (false, true) if may_group_thousands => MarkMeaning::Thousands,
            (false, false) if mark == DecimalMark::Point && mark == customary => MarkMeaning::PresumedDecimals,
            _ => MarkMeaning::Unknown,
        }
    }

    fn style(&self, grid: &Grid, column: usize) -> &ColumnStyle {
        self.0[column].get_or_init(|| ColumnStyle::of(&grid.columns[column]))
    }
}
