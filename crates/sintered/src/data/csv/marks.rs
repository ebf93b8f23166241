//! Whether `1.250` is one and a quarter or more than a thousand, from what the other cells of its table show.

use std::sync::OnceLock;

use super::DecimalMark;
use super::grid::{Column, Grid};
use super::numbers::{doubtful_mark, evidence, is_missing, is_number};

/// What the cells of one column show about the way in which they are written.
#[derive(Default)]
struct Survey {
    /// Whether every cell is a number or is missing.
    all_numbers: bool,
    /// The decimal mark of the first cell that leaves no doubt.
    mark: Option<DecimalMark>,
    /// Whether such a cell also groups its thousands with the other mark, as `1.234,5` and `1.234.567` do.
    groups: bool,
    /// Whether a cell has thousands that are not grouped, as `1234` has.
    leaves_ungrouped: bool,
    /// The marks of the cells that are in doubt.
    doubtful: Vec<DecimalMark>,
}

impl Survey {
    fn of(column: &Column) -> Self {
        let mut survey = Self { all_numbers: true, ..Self::default() };
        for cell in column.cells().filter(|cell| !is_missing(cell)) {
            if let Some(mark) = doubtful_mark(cell) {
                survey.doubtful.extend(Some(mark).filter(|mark| !survey.doubtful.contains(mark)));
            } else if let Some(mark) = evidence(cell) {
                survey.groups |= *survey.mark.get_or_insert(mark) == mark && cell.contains(mark.other().symbol());
            } else {
                survey.all_numbers = survey.all_numbers && is_number(cell);
            }
            let leading_digits = cell.trim_start_matches(['+', '-']).bytes().take_while(u8::is_ascii_digit).count();
            survey.leaves_ungrouped |= leading_digits > 3;
        }
        survey
    }
}

/// How the cells in doubt are to be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    Decimals,
    Thousands,
    /// No cell shows any mark, but a point in a file without semicolons is a decimal point by custom.
    PresumedDecimals,
    Unknown,
}

/// The surveys of a table's columns, each made when a cell in doubt first needs it.
pub(super) struct Marks(Vec<OnceLock<Survey>>);

impl Marks {
    pub fn new(grid: &Grid) -> Self {
        Self(grid.columns.iter().map(|_| OnceLock::new()).collect())
    }

    /// How to read the cells of a column whose `mark` stands before three last digits.
    ///
    /// A slip of the hand makes one `3,5` among `1.250` and `2.375`. So it takes more to read a mark as one of thousands,
    /// which makes the number a thousand times larger, than a cell that has the other mark before its decimals.
    pub fn reading(&self, grid: &Grid, column: usize, mark: DecimalMark) -> Reading {
        let survey = |column: usize| self.0[column].get_or_init(|| Survey::of(&grid.columns[column]));
        let own = survey(column);
        match own.mark {
            Some(shown) if shown == mark => return Reading::Decimals,
            Some(_) if own.groups => return Reading::Thousands,
            Some(_) => return Reading::Unknown,
            None if own.doubtful.len() > 1 => return Reading::Unknown,
            None => {}
        }

        let showing = |mark| {
            let surveys = (0..grid.columns.len()).map(survey);
            surveys.filter(move |other| other.all_numbers && other.mark == Some(mark))
        };
        // Spreadsheets put semicolons between cells in the countries that write a decimal comma.
        let customary = if grid.delimiter == b';' { DecimalMark::Comma } else { DecimalMark::Point };
        let table_groups = mark.other() == customary || showing(mark.other()).any(|other| other.groups);
        match (showing(mark).next(), showing(mark.other()).next()) {
            (Some(_), None) => Reading::Decimals,
            (None, Some(_)) if table_groups && !own.leaves_ungrouped => Reading::Thousands,
            (None, None) if mark == DecimalMark::Point && mark == customary => Reading::PresumedDecimals,
            _ => Reading::Unknown,
        }
    }
}
