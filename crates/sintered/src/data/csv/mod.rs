//! Tables from CSV and TSV files, as people save them. What is ambiguous is an error that names the option for it.
//!
//! [`Csv::read`] goes through these modules in order: `dialect` splits the text into rows, `rows` picks the header and
//! the data, `grid` stores the cells by column, and `summary` refuses a row of totals. A [`Table`] then converts only
//! the columns that are asked for, with `number_reader` (which uses `numbers` and `ambiguous_marks`) or `labels`.

mod ambiguous_marks;
mod dialect;
mod grid;
mod labels;
mod number_reader;
mod numbers;
mod rows;
mod summary;
mod table;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use self::dialect::Delimited;
use self::grid::Grid;
pub use self::numbers::DecimalMark;
pub use self::table::{Labels, Table};
use crate::{Error, Result};

const MAX_BYTES: u64 = 4 << 30;

/// Reads a CSV or TSV file into a [`Table`].
///
/// It finds the delimiter, the header and the decimal mark by itself. The options are for files where it cannot, and an
/// error names the one that is needed.
///
/// ```
/// use sintered::data::Csv;
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("fruit.csv");
/// # std::fs::write(&path, "Weight;Width;Kind\n150;7,5;pear\n120;6,5;apple\n")?;
/// let table = Csv::new().read(&path)?;
/// let kinds = table.labels("kind")?;
/// assert_eq!(kinds.classes, ["apple", "pear"]);
/// let data = TensorDataset::new(table.numbers(&["weight", "width"])?, kinds.ids)?;
/// assert_eq!(data.inputs().to_vec::<f32>(), [150.0, 7.5, 120.0, 6.5]);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Csv {
    delimiter: Option<u8>,
    quoting: Option<bool>,
    header_line: Option<usize>,
    column_names: Option<Vec<String>>,
    decimal_mark: Option<DecimalMark>,
    fill: Option<f64>,
    fill_text: Option<String>,
    keep_empty_rows: Option<bool>,
    match_case: Option<bool>,
    match_spelling: Option<bool>,
}

impl Csv {
    /// A reader with no option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// What stands between cells. By default it is whichever of `,`, `;`, tab and `|` splits the rows evenly.
    ///
    /// # Panics
    /// If it is not ASCII, or is a quote or a line break.
    #[track_caller]
    pub fn delimiter(self, delimiter: char) -> Self {
        let usable = delimiter.is_ascii() && !matches!(delimiter, '"' | '\r' | '\n');
        assert!(usable, "Csv::delimiter: {delimiter:?} cannot stand between cells");
        Self { delimiter: Some(delimiter as u8), ..self }
    }

    /// Whether a cell may be enclosed in double quotes. In many TSV files quotes are plain text.
    ///
    /// By default it may, but a quoted cell whose lines each look like a row of the table is an error.
    pub fn quoting(self, quoting: bool) -> Self {
        Self { quoting: Some(quoting), ..self }
    }

    /// The line, counted from 1, at which the table starts. By default only blank lines and titles are passed over.
    pub fn header_line(self, line: usize) -> Self {
        Self { header_line: Some(line), ..self }
    }

    /// Names the columns of a file that has no header.
    pub fn column_names(self, names: &[impl AsRef<str>]) -> Self {
        Self { column_names: Some(names.iter().map(|name| name.as_ref().to_owned()).collect()), ..self }
    }

    /// What stands before the decimals of a number. The other mark may then group thousands.
    pub fn decimal_mark(self, mark: DecimalMark) -> Self {
        Self { decimal_mark: Some(mark), ..self }
    }

    /// The number for a cell that is empty or says `NA`, `N/A`, `#N/A`, `<NA>`, `NaN`, `null`, `None` or `?`.
    /// Without it, such a cell is an error.
    pub fn fill(self, value: f64) -> Self {
        Self { fill: Some(value), ..self }
    }

    /// The label or text for a cell that is empty, and the label for one such as `NA` among labels that are numbers.
    /// Without it, such a cell is an error.
    pub fn fill_text(self, text: &str) -> Self {
        Self { fill_text: Some(text.into()), ..self }
    }

    /// Whether a row whose cells are all empty is an item with missing values, or is passed over as spacing. In a table
    /// of one column, that is a blank line.
    ///
    /// By default it is an item if there is a [`fill`](Self::fill) or a [`fill_text`](Self::fill_text). The exception
    /// is a run of several at the end of the file, which is what a spreadsheet leaves below a table.
    pub fn keep_empty_rows(self, keep: bool) -> Self {
        Self { keep_empty_rows: Some(keep), ..self }
    }

    /// Whether labels that differ only in letter case, such as `Spam` and `spam`, are different classes. Without it,
    /// such a pair is an error.
    pub fn match_case(self, match_case: bool) -> Self {
        Self { match_case: Some(match_case), ..self }
    }

    /// Whether labels that differ only in how they are typed are different classes: `1.1` and `1.10`, `7` and `007`,
    /// `spam` and `spam.`, or the same words with other spaces, curly quotes or full-width letters. Without it, such a
    /// pair is an error.
    pub fn match_spelling(self, match_spelling: bool) -> Self {
        Self { match_spelling: Some(match_spelling), ..self }
    }

    /// Reads a whole UTF-8 file of up to 4 GiB. The table takes about as much memory as the file, and reading it twice
    /// that.
    ///
    /// # Errors
    /// If it cannot be read, has no rows, or has a row that does not fit the header. The error names the line.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Table> {
        self.read_path(path.as_ref())
    }

    fn read_path(&self, path: &Path) -> Result<Table> {
        let bytes = read_bytes(path).map_err(|cause| Error::file(path, cause))?;
        let grid = self.parse(bytes).map_err(|cause| Error::file(path, cause))?;
        Ok(Table::new(path, grid, self.clone()))
    }

    fn parse(&self, bytes: Vec<u8>) -> Result<Grid, String> {
        let grid = Grid::new(&Delimited::new(decode(bytes)?, self)?, self)?;
        summary::refuse_summary(&grid)?;
        Ok(grid)
    }

    fn allows_quotes(&self) -> bool {
        self.quoting != Some(false)
    }

    /// A cell as a label or as text.
    fn text_of<'a>(&'a self, cell: &'a str) -> Result<&'a str, String> {
        let empty = || "the cell is empty; fill it in, or set `fill_text`".to_owned();
        if cell.is_empty() { self.fill_text.as_deref().ok_or_else(empty) } else { Ok(cell) }
    }
}

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other("it is above the limit of 4 GiB for a table in memory");
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let size = file.metadata()?.len();
    if size > MAX_BYTES {
        return Err(too_large());
    }
    bytes.try_reserve_exact(size as usize)?;
    // A pipe has no size, so its limit is found only by reading.
    Read::take(&mut file as &mut dyn Read, MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(too_large());
    }
    Ok(bytes)
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    String::from_utf8(bytes).map_err(|cause| {
        let line = 1 + dialect::line_breaks(&cause.as_bytes()[..cause.utf8_error().valid_up_to()]);
        format!("line {line} is not UTF-8 text; save the file as \"CSV UTF-8\"")
    })
}
