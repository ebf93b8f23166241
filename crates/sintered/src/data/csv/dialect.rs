//! From text to rows of cells: what surrounds the table, its delimiter, and quotes.

use std::collections::BTreeMap;

use csv::{ReaderBuilder, StringRecord};

use super::Csv;

/// The rows from which the delimiter and the header are found.
pub(super) const SAMPLE: usize = 100;

/// The text of a table, which can be split into rows as often as is needed.
pub(super) struct Delimited {
    text: String,
    pub delimiter: u8,
    quoting: bool,
    pub first_line: usize,
}

impl Delimited {
    pub fn new(mut file: String, options: &Csv) -> Result<Self, String> {
        if let Some(zero) = file.find('\0') {
            let line = 1 + line_breaks(&file.as_bytes()[..zero]);
            return Err(format!(
                "line {line} holds a zero byte, which UTF-8 text does not; save the file as \"CSV UTF-8\""
            ));
        }
        // Old DOS programs end a file with Ctrl-Z.
        file.truncate(file.trim_end_matches('\u{1a}').len());
        let (mut text, mut first_line) = (file.trim_start_matches('\u{feff}'), 1);
        if let Some(inside) = inside_code_fence(text) {
            (text, first_line) = (inside, 2);
        }
        let announced = announced_delimiter(text);
        let start = options.header_line.unwrap_or(first_line + usize::from(announced.is_some()));
        while first_line < start && !text.is_empty() {
            (text, first_line) = (split_line(text).1, first_line + 1);
        }

        let delimiter = options.delimiter.or(announced).map_or_else(|| find_delimiter(text, options), Ok)?;
        let quoting = options.quoting != Some(false);
        let text = if quoting && text.contains('"') { tidy_quotes(text, delimiter, first_line)? } else { text.into() };
        Ok(Self { text, delimiter, quoting, first_line })
    }

    /// Every row but the lines that hold nothing at all.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        rows(&self.text, self.delimiter, self.quoting, self.first_line)
    }
}

#[derive(Default)]
pub(super) struct Row {
    pub line: usize,
    /// How many lines with nothing on them come just before.
    pub blank_lines_above: usize,
    pub starts_with_quote: bool,
    cells: StringRecord,
}

impl Row {
    pub fn new(line: usize, cells: &[String]) -> Self {
        Self { line, cells: cells.iter().collect(), ..Self::default() }
    }

    pub fn width(&self) -> usize {
        self.cells.len()
    }

    pub fn cell(&self, position: usize) -> &str {
        self.cells.get(position).unwrap_or_default().trim()
    }

    /// The cells that hold a line break, untrimmed, with their positions.
    pub fn multiline_cells(&self) -> impl Iterator<Item = (usize, &str)> {
        self.cells.iter().enumerate().filter(|(_, cell)| cell.bytes().any(|byte| matches!(byte, b'\r' | b'\n')))
    }

    /// The positions of the cells that hold something.
    pub fn filled(&self) -> impl Iterator<Item = usize> {
        (0..self.width()).filter(|&position| !self.cell(position).is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.filled().next().is_none()
    }
}

/// Lines end in LF, CRLF or CR.
pub(super) fn line_breaks(bytes: &[u8]) -> usize {
    (0..bytes.len())
        .filter(|&at| bytes[at] == b'\n' || (bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n')))
        .count()
}

/// The first line, and what follows its end.
fn split_line(text: &str) -> (&str, &str) {
    let (line, rest) = text.split_at(text.find(['\r', '\n']).unwrap_or(text.len()));
    (line, rest.strip_prefix("\r\n").or(rest.get(1..)).unwrap_or_default())
}

/// The lines of a table that was copied from Markdown together with its fence.
fn inside_code_fence(text: &str) -> Option<&str> {
    let (opening, rest) = split_line(text);
    rest.trim_end().strip_suffix("```").filter(|inside| opening.starts_with("```") && inside.ends_with(['\r', '\n']))
}

/// A first line such as `sep=;` tells Excel the delimiter.
fn announced_delimiter(text: &str) -> Option<u8> {
    match split_line(text).0.trim_matches('"').as_bytes() {
        &[b's', b'e', b'p', b'=', delimiter] if delimiter != b'"' => Some(delimiter),
        _ => None,
    }
}

fn rows(text: &str, delimiter: u8, quoting: bool, first_line: usize) -> impl Iterator<Item = Row> {
    let (text, mut builder) = (text.as_bytes(), ReaderBuilder::new());
    builder.has_headers(false).flexible(true).delimiter(delimiter).quoting(quoting);
    let is_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
    let (mut line, mut counted) = (first_line, 0);
    let row = move |cells: csv::Result<StringRecord>| {
        let cells = cells.expect("UTF-8 in memory splits at ASCII without fail");
        // The reader's position is that before any blank lines, and it counts no lone CR.
        let start = cells.position().map_or(counted, |position| position.byte() as usize);
        let start = start + text[start..].iter().take_while(is_break).count();
        (line, counted) = (line + line_breaks(&text[counted..start]), start);

        // Python's `csv` module on Windows may end a line with CR CR LF, which leaves no line blank.
        let gap = &text[start - text[..start].iter().rev().take_while(is_break).count()..start];
        let line_feeds = gap.iter().filter(|&&byte| byte == b'\n').count();
        let line_ends = if line_feeds > 0 { line_feeds } else { gap.len() };
        let follows_a_row = gap.len() < start;
        let blank_lines_above = line_ends.saturating_sub(usize::from(follows_a_row));
        Row { line, blank_lines_above, starts_with_quote: text.get(start) == Some(&b'"'), cells }
    };
    builder.from_reader(text).into_records().map(row)
}

/// The delimiter that gives most rows one number of cells, and among those the most cells.
fn find_delimiter(text: &str, options: &Csv) -> Result<u8, String> {
    let evenness = |delimiter| {
        let mut widths = BTreeMap::new();
        let sample =
            rows(text, delimiter, options.quoting != Some(false), 1).filter(|row| !row.is_empty()).take(SAMPLE);
        sample.for_each(|row| *widths.entry(row.width()).or_insert(0) += 1);
        let total: usize = widths.values().sum();
        let tables = widths.into_iter().filter(|&(width, rows)| width > 1 && 3 * rows >= total);
        tables.map(|(width, rows)| (rows, width)).max()
    };
    let mut candidates = [b',', b';', b'\t', b'|'].map(|delimiter| (evenness(delimiter), delimiter));
    sintered_core::internal::sorting::sort_by(&mut candidates, Ord::cmp);
    match candidates {
        [.., (None, _)] => Ok(b','),
        [.., (second, a), (first, b)] if first == second => {
            Err(format!("both {:?} and {:?} split its rows evenly; choose with `delimiter`", a as char, b as char))
        }
        [.., (_, best)] => Ok(best),
    }
}

/// Drops the spaces around quoted cells, and refuses a quote that is never closed or has text after it. The `csv` crate
/// accepts both, and would then swallow the rows that follow.
fn tidy_quotes(text: &str, delimiter: u8, first_line: usize) -> Result<String, String> {
    let ends = [delimiter as char, '\r', '\n'];
    let is_space = |c: char| c.is_whitespace() && !ends.contains(&c);
    let (mut tidy, mut rest) = (String::with_capacity(text.len()), text);
    while !rest.is_empty() {
        let cell = rest.trim_start_matches(is_space);
        if cell.starts_with('"') {
            let mut after = cell;
            // Two quotes in a row are the end of one quoted piece and the start of the next.
            while let Some((_, beyond)) = after.strip_prefix('"').and_then(|inside| inside.split_once('"')) {
                after = beyond;
            }
            tidy.push_str(&cell[..cell.len() - after.len()]);
            rest = after.trim_start_matches(is_space);
            if !rest.is_empty() && !rest.starts_with(ends) {
                let line = first_line + line_breaks(&text.as_bytes()[..text.len() - cell.len()]);
                return Err(format!(
                    "line {line}: a cell opens with a quote but does not end with one; mend it or, if quotes are plain \
                     text in this file, set `quoting(false)`"
                ));
            }
        }
        let (plain, next) = rest.split_at(rest.find(ends).map_or(rest.len(), |end| end + 1));
        tidy.push_str(plain);
        rest = next;
    }
    Ok(tidy)
}
