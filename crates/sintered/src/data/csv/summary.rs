//! Rows of totals and averages below a table, which are not data.

use super::DecimalMark;
use super::grid::{Column, Grid};

/// What spreadsheets and their users call a row of sums.
const TOTALS: [&str; 7] = ["total", "totals", "grand total", "sum", "summe", "gesamt", "totale"];
const MEANS: [&str; 6] = ["mean", "average", "averages", "avg", "mittelwert", "durchschnitt"];
/// Rows that may stand among those, but whose numbers are not checked.
const OTHER_STATISTICS: [&str; 8] = ["median", "min", "minimum", "max", "maximum", "count", "std", "stdev"];
/// In a column that holds one of these, `average` is a grade.
const GRADES: [&str; 8] = ["good", "poor", "bad", "excellent", "high", "low", "above average", "below average"];

#[derive(Clone, Copy, PartialEq)]
enum Statistic {
    Total,
    Mean,
    Other,
}

/// Refuses a table that ends in rows of statistics.
pub(super) fn refuse_summary(grid: &Grid) -> Result<(), String> {
    let Some(row) = first_summary_row(grid) else { return Ok(()) };
    Err(format!(
        "line {} holds the totals or other statistics of the rows above it; remove it and any rows below it or, if it is \
         data, move it further up",
        grid.line_of(row)
    ))
}

/// The first of the last rows that call themselves statistics, if one of them is indeed that of the rows above.
fn first_summary_row(grid: &Grid) -> Option<usize> {
    const FEWEST_DATA_ROWS: usize = 2;
    // The rows at the end that are named as statistics, from the last upwards.
    let mut named = Vec::new();
    for row in (FEWEST_DATA_ROWS..grid.rows).rev() {
        let Some(statistic) = named_statistic(grid, row) else { break };
        named.push((row, statistic));
    }
    // The data may end above any of them, since a row of data can have such a name too.
    (grid.rows - named.len()..grid.rows).find(|&data_rows| {
        named.iter().any(|&(row, statistic)| row >= data_rows && summarises(grid, row, statistic, data_rows))
    })
}

/// What a row near the end calls itself. A word that its column holds twice is a label like any other.
fn named_statistic(grid: &Grid, row: usize) -> Option<Statistic> {
    for column in &grid.columns {
        let name = cell_near_end(grid, column, row);
        let statistic = if is_among(&TOTALS, name) {
            Statistic::Total
        } else if is_among(&MEANS, name) && !column.cells().any(|cell| is_among(&GRADES, cell)) {
            Statistic::Mean
        } else if is_among(&OTHER_STATISTICS, name) {
            Statistic::Other
        } else {
            continue;
        };
        if column.cells().filter(|cell| cell.eq_ignore_ascii_case(name)).count() == 1 {
            return Some(statistic);
        }
    }
    None
}

fn is_among(words: &[&str], cell: &str) -> bool {
    let cell = cell.trim_end_matches([':', '.']);
    words.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

fn cell_near_end<'a>(grid: &Grid, column: &'a Column, row: usize) -> &'a str {
    column.cells().nth_back(grid.rows - 1 - row).unwrap_or_default()
}

/// Whether `row` holds that statistic of the first `data_rows` rows.
fn summarises(grid: &Grid, row: usize, statistic: Statistic, data_rows: usize) -> bool {
    DecimalMark::BOTH.into_iter().any(|mark| {
        let mut claims = Vec::new();
        for column in &grid.columns {
            claims.extend(Claim::new(cell_near_end(grid, column, row), column, data_rows, mark));
        }
        match statistic {
            Statistic::Total => claims.iter().any(|claim| claim.value != 0.0 && claim.is_sum_over(1.0)),
            // Real data often lies near the mean of one column, so it takes all of them.
            Statistic::Mean => {
                claims.iter().any(|claim| claim.data_varies)
                    && claims.iter().all(|claim| claim.is_sum_over(claim.count))
            }
            Statistic::Other => false,
        }
    })
}

/// A number that may be the sum or the mean of those above it.
struct Claim {
    value: f64,
    decimals: i32,
    /// The rest describe the numbers above it.
    sum: f64,
    count: f64,
    data_decimals: i32,
    data_varies: bool,
}

impl Claim {
    /// `None` unless `cell` is a number.
    fn new(cell: &str, column: &Column, data_rows: usize, mark: DecimalMark) -> Option<Self> {
        let decimals = |cell: &str| {
            let after_mark = cell.split_once(mark.symbol()).unwrap_or_default().1;
            after_mark.bytes().take_while(u8::is_ascii_digit).count() as i32
        };
        let value = mark.parse(cell)?;
        let mut claim =
            Self { value, decimals: decimals(cell), sum: 0.0, count: 0.0, data_decimals: 0, data_varies: false };
        let mut first = None;
        for cell in column.cells().take(data_rows) {
            let Some(number) = mark.parse(cell) else { continue };
            claim.sum += number;
            claim.count += 1.0;
            claim.data_decimals = claim.data_decimals.max(decimals(cell));
            claim.data_varies |= *first.get_or_insert(number) != number;
        }
        Some(claim)
    }

    /// Whether it is the sum divided by `divisor`, given that all cells may be rounded for display.
    fn is_sum_over(&self, divisor: f64) -> bool {
        // Whole numbers are taken to be exact. The errors of the others add up like a random walk.
        let data_step = if self.data_decimals == 0 { 0.0 } else { 0.1f64.powi(self.data_decimals) };
        let rounding = 0.5 * 0.1f64.powi(self.decimals) + data_step * self.count.sqrt() / divisor;
        // The tolerance stays between a thousandth and a twentieth of the value.
        let size = self.value.abs();
        let tolerance = rounding.min(0.05 * size).max(1e-3 * size);
        (self.sum / divisor - self.value).abs() <= tolerance
    }
}
