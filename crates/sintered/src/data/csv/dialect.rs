//! From text to rows of cells: what surrounds the table, its delimiter, and quotes.

use csv::{ReaderBuilder, StringRecord, StringRecordsIntoIter};

use super::Csv;

/// How many rows the delimiter and the header are found from.
pub(super) const SAMPLE_ROWS: usize = 100;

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
            let remedy = "save the file as \"CSV UTF-8\"";
            return Err(format!("line {line} holds a zero byte, which UTF-8 text does not; {remedy}"));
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

        let quoting = options.allows_quotes();
        let delimiter = match options.delimiter.or(announced) {
            Some(delimiter) => delimiter,
            None => find_delimiter(text, quoting)?,
        };
        let text = if quoting && text.contains('"') { tidy_quotes(text, delimiter, first_line)? } else { text.into() };
        Ok(Self { text, delimiter, quoting, first_line })
    }

    /// Every row but the lines that hold nothing at all.
    pub fn rows(&self) -> RowReader<'_> {
        RowReader::new(&self.text, self.delimiter, self.quoting, self.first_line)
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
    /// A row that the file does not spell out: a header that the user gave, or a row without cells.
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
        self.cells.iter().enumerate().filter(|(_, cell)| cell.bytes().any(is_line_break))
    }

    /// The positions of the cells that hold something.
    pub fn filled(&self) -> impl Iterator<Item = usize> {
        (0..self.width()).filter(|&position| !self.cell(position).is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.filled().next().is_none()
    }
}

fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

/// How many lines end in these bytes. A line ends in LF, CRLF or CR.
pub(super) fn line_breaks(bytes: &[u8]) -> usize {
    let ends_a_line = |&at: &usize| bytes[at] == b'\n' || (bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n'));
    (0..bytes.len()).filter(ends_a_line).count()
}

/// The first line, and what follows its end.
fn split_line(text: &str) -> (&str, &str) {
    let (line, rest) = text.split_at(text.find(['\r', '\n']).unwrap_or(text.len()));
    (line, rest.strip_prefix("\r\n").or(rest.get(1..)).unwrap_or_default())
}

/// The lines of a table that was copied from Markdown together with its fence.
fn inside_code_fence(text: &str) -> Option<&str> {
    let (opening, rest) = split_line(text);
    let inside = rest.trim_end().strip_suffix("```")?;
    let is_fenced = opening.starts_with("```") && inside.ends_with(['\r', '\n']);
    is_fenced.then_some(inside)
}

/// A first line such as `sep=;` tells Excel the delimiter.
fn announced_delimiter(text: &str) -> Option<u8> {
    match split_line(text).0.trim_matches('"').as_bytes() {
        &[b's', b'e', b'p', b'=', delimiter] if delimiter != b'"' => Some(delimiter),
        _ => None,
    }
}

/// Splits text into rows with the `csv` crate, and adds what that does not tell: line numbers and blank lines.
pub(super) struct RowReader<'a> {
    text: &'a [u8],
    records: StringRecordsIntoIter<&'a [u8]>,
    /// The line of the last row, and the offset at which that row starts.
    line: usize,
    row_start: usize,
}

impl<'a> RowReader<'a> {
    fn new(text: &'a str, delimiter: u8, quoting: bool, first_line: usize) -> Self {
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(delimiter).quoting(quoting);
        let records = builder.from_reader(text.as_bytes()).into_records();
        Self { text: text.as_bytes(), records, line: first_line, row_start: 0 }
    }

    /// The first rows that hold something.
    pub fn filled_sample(self) -> Vec<Row> {
        self.filter(|row| !row.is_empty()).take(SAMPLE_ROWS).collect()
    }

    /// How many lines with nothing on them come just before the offset `start`.
    fn blank_lines_above(&self, start: usize) -> usize {
        let gap_len = self.text[..start].iter().rev().take_while(|&&byte| is_line_break(byte)).count();
        // Python's `csv` module on Windows may end a line with CR CR LF, which leaves no line blank.
        let line_feeds = self.text[start - gap_len..start].iter().filter(|&&byte| byte == b'\n').count();
        let line_ends = if line_feeds > 0 { line_feeds } else { gap_len };
        let follows_a_row = gap_len < start;
        line_ends.saturating_sub(usize::from(follows_a_row))
    }
}

impl Iterator for RowReader<'_> {
    type Item = Row;

    fn next(&mut self) -> Option<Row> {
        let cells = self.records.next()?.expect("UTF-8 in memory splits at ASCII without fail");
        // The reader's position is that before any blank lines, and it counts no lone CR.
        let before_blanks = cells.position().map_or(self.row_start, |position| position.byte() as usize);
        let start = before_blanks + self.text[before_blanks..].iter().take_while(|&&byte| is_line_break(byte)).count();
        self.line += line_breaks(&self.text[self.row_start..start]);
        self.row_start = start;

        let starts_with_quote = self.text.get(start) == Some(&b'"');
        Some(Row { line: self.line, blank_lines_above: self.blank_lines_above(start), starts_with_quote, cells })
    }
}

/// How well a delimiter splits a sample. The better of two has more rows or, failing that, more cells in each.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Evenness {
    /// How many rows have `width` cells.
    rows: usize,
    width: usize,
}

/// `None` unless a third of the rows have the same number of cells, and that is more than one.
fn evenness(sample: &[Row]) -> Option<Evenness> {
    let mut best = None;
    for width in sample.iter().map(Row::width) {
        let rows = sample.iter().filter(|row| row.width() == width).count();
        if width > 1 && 3 * rows >= sample.len() {
            best = best.max(Some(Evenness { rows, width }));
        }
    }
    best
}

/// The delimiter that splits the first rows most evenly. A table of one column gets the comma.
fn find_delimiter(text: &str, quoting: bool) -> Result<u8, String> {
    const CANDIDATES: [u8; 4] = [b'|', b';', b',', b'\t'];
    let scores = CANDIDATES.map(|delimiter| evenness(&RowReader::new(text, delimiter, quoting, 1).filled_sample()));
    let Some(best) = scores.iter().flatten().max() else { return Ok(b',') };
    let mut winners =
        (0..CANDIDATES.len()).filter(|&index| scores[index] == Some(*best)).map(|index| CANDIDATES[index]);
    let winner = winners.next().expect("the best score is a candidate's");
    if let Some(rival) = winners.next() {
        let (rival, winner) = (char::from(rival), char::from(winner));
        return Err(format!("both {rival:?} and {winner:?} split its rows evenly; choose with `delimiter`"));
    }
    Ok(winner)
}

/// Drops the spaces around quoted cells, and refuses a quote that is never closed or has text after it. The `csv` crate
/// accepts both, and would then swallow the rows that follow.
fn tidy_quotes(text: &str, delimiter: u8, first_line: usize) -> Result<String, String> {
    let cell_ends = [delimiter as char, '\r', '\n'];
    let is_space = |c: char| c.is_whitespace() && !cell_ends.contains(&c);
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
            if !rest.is_empty() && !rest.starts_with(cell_ends) {
                let line = first_line + line_breaks(&text.as_bytes()[..text.len() - cell.len()]);
                return Err(format!(
                    "line {line}: a cell opens with a quote but does not end with one; mend it or, if quotes are plain \
                     text in this file, set `quoting(false)`"
                ));
            }
        }
        let (plain, next) = rest.split_at(rest.find(cell_ends).map_or(rest.len(), |end| end + 1));
        tidy.push_str(plain);
        rest = next;
    }
    Ok(tidy)
}
