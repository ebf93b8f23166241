//! Which row is the header, and which rows are data.

use super::dialect::{Delimited, Row, SAMPLE_ROWS};
use super::{Csv, numbers};

/// A table's header, and the way to its rows of data.
pub(super) struct DataRows<'a> {
    text: &'a Delimited,
    options: &'a Csv,
    pub header: Row,
    /// The position after the last column that has a name.
    named_width: usize,
    /// The positions of the header's empty cells, but for the first column's.
    unnamed: Vec<usize>,
    /// The first rows, which show what each column holds.
    sample: Vec<Row>,
}

impl<'a> DataRows<'a> {
    pub fn new(text: &'a Delimited, options: &'a Csv) -> Result<Self, String> {
        let header = match &options.column_names {
            Some(names) => Row::new(text.first_line, names),
            None => find_header(text, options)?,
        };
        let named_width = header.filled().last().map_or(0, |last| last + 1);
        let unnamed = (1..header.width()).filter(|&position| header.cell(position).is_empty()).collect();
        let sample = text.rows().take(SAMPLE_ROWS).collect();
        Ok(Self { text, options, header, named_width, unnamed, sample })
    }

    /// Gives `visit` each row of data, and stops at one that does not fit the header.
    ///
    /// A row of empty cells is either spacing or an item whose values are all missing. It is taken for an item if the
    /// caller has said what missing values are.
    pub fn for_each(&self, visit: &mut dyn FnMut(&Row)) -> Result<(), String> {
        let Csv { keep_empty_rows, fill, fill_text, column_names, .. } = self.options;
        let keeps_empty = keep_empty_rows.unwrap_or(fill.is_some() || fill_text.is_some());
        let one_column = self.header.width() == 1;
        let is_above_data = |row: &Row| column_names.is_none() && row.line <= self.header.line;

        // The lines of the empty rows since the last that held something.
        let mut empty_lines = Vec::new();
        for row in self.text.rows().skip_while(is_above_data) {
            if keeps_empty && one_column {
                empty_lines.extend(row.line - row.blank_lines_above..row.line);
            }
            // This is how pandas and Python's `csv` module write a missing value that is alone on its line.
            let is_quoted_gap = one_column && row.starts_with_quote && *keep_empty_rows != Some(false);
            if !row.is_empty() || is_quoted_gap {
                self.check(&row)?;
                visit_empty_rows(&mut empty_lines, visit);
                visit(&row);
            } else if keeps_empty && row.width() >= self.named_width {
                empty_lines.push(row.line);
            }
        }

        // Empty rows at the end are seldom items: blank lines end many files, and a spreadsheet saves the rows below a
        // table that once were used.
        let is_padding = one_column || (empty_lines.len() > 1 && keep_empty_rows.is_none());
        if !is_padding {
            visit_empty_rows(&mut empty_lines, visit);
        }
        Ok(())
    }

    /// Refuses a row that does not fit the header. Only a first column, such as the index that pandas writes, may hold
    /// values without having a name.
    fn check(&self, row: &Row) -> Result<(), String> {
        let (header, named) = (&self.header, self.named_width);
        let (line, cells) = (row.line, row.width());
        let remedy = || format!("if line {} is not the header, set `header_line`", header.line);
        let is_filled = |position: usize| !row.cell(position).is_empty();
        let has_extra_values = (header.width()..cells).any(is_filled);
        if cells < named || has_extra_values {
            return Err(format!(
                "line {line} has {cells} cells, but the header has {named}; put a cell that holds the delimiter in \
                 quotes, or set `delimiter`; {}",
                remedy()
            ));
        }
        if let Some(position) = self.unnamed.iter().find(|&&position| is_filled(position)) {
            return Err(format!("line {line}, column {}: the header gives it no name; {}", position + 1, remedy()));
        }
        let repeats_header = named > 1 && header.filled().all(|position| row.cell(position) == header.cell(position));
        if repeats_header {
            return Err(format!("line {line} repeats the header; remove it"));
        }
        let doubts_quotes = self.options.quoting.is_none();
        if doubts_quotes && row.multiline_cells().any(|(position, cell)| self.swallows_rows(row, position, cell)) {
            return Err(format!(
                "line {line}: a quote opens a cell of several lines, each of which looks like a row; set \
                 `quoting(false)` if quotes are plain text in this file, or `quoting(true)` if it is one cell"
            ));
        }
        Ok(())
    }

    /// Whether the lines of the `quoted` cell at `position` would be whole rows if its quotes were plain text.
    fn swallows_rows(&self, row: &Row, position: usize, quoted: &str) -> bool {
        let delimiter = char::from(self.text.delimiter);
        let lines: Vec<_> = quoted.split(['\r', '\n']).collect();
        let mut has_typical_cell = false;
        for (index, line) in lines.iter().enumerate() {
            let (is_first, is_last) = (index == 0, index + 1 == lines.len());
            if line.is_empty() && !is_first && !is_last {
                continue;
            }
            // The columns that this line would fill.
            let start = if is_first { position } else { 0 };
            let end = if is_last { position + 1 } else { row.width() };
            if line.split(delimiter).count() != end - start {
                return false;
            }
            for (cell, column) in line.split(delimiter).zip(start..) {
                if column != position && !has_typical_cell {
                    has_typical_cell = self.is_typical(cell.trim(), column, row);
                }
            }
        }
        has_typical_cell
    }

    /// Whether `cell` looks like a cell of that column. Prose is full of commas, so with those it must be a number
    /// among numbers or a value that the column has. Prose has tabs only to indent it, so with those any text will do.
    fn is_typical(&self, cell: &str, column: usize, row: &Row) -> bool {
        let is_number_among_numbers = numbers::is_number(cell) && numbers::is_number(row.cell(column));
        let is_known = || row.cell(column) == cell || self.sample.iter().any(|other| other.cell(column) == cell);
        !cell.is_empty() && (self.text.delimiter == b'\t' || is_number_among_numbers || is_known())
    }
}

/// Visits a row without cells for each of `lines`, and clears that list.
fn visit_empty_rows(lines: &mut Vec<usize>, visit: &mut dyn FnMut(&Row)) {
    for &line in lines.iter() {
        visit(&Row::new(line, &[]));
    }
    lines.clear();
}

/// The first row that is not a title. A title fills one cell, in a table whose rows fill several.
fn find_header(text: &Delimited, options: &Csv) -> Result<Row, String> {
    let sample = text.rows().filled_sample();
    let may_be_title = |row: &Row| row.filled().count() == 1 && options.header_line.is_none();
    let mut header_index = sample.iter().position(|row| !may_be_title(row)).unwrap_or(0);
    // pandas writes a single column as `,name`, over an index and the values, of which the first may be missing.
    let heads_an_index = |row: &Row| row.width() == 2 && row.cell(0).is_empty();
    if let Some(index) = sample[..header_index].iter().rposition(heads_an_index)
        && sample[header_index].filled().eq([0, 1])
    {
        header_index = index;
    }
    let header = sample.into_iter().nth(header_index).ok_or("it is empty")?;
    let numbers = header.filled().filter(|&position| numbers::is_number(header.cell(position))).count();
    let is_half_numbers = 2 * numbers >= header.filled().count();
    if is_half_numbers && options.header_line.is_none() {
        let line = header.line;
        return Err(format!(
            "line {line} should be the header, but it holds numbers; set `header_line` to the header's line or, if \
             there is none, give `column_names`"
        ));
    }
    Ok(header)
}
