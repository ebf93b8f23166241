//! Numbers as they are written in different countries.

use std::borrow::Cow;

/// What may stand between thousands with either decimal mark.
const GROUP_SEPARATORS: [char; 4] = [' ', '\u{2009}', '\'', '’'];

/// Spreadsheets show an integer from here on as `1.23457E+11`, and save only the digits that they show.
const ROUNDED_FROM: u64 = 100_000_000_000;

/// What stands between the whole part of a number and its decimals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DecimalMark {
    /// `1234.5` or `1,234.5`.
    Point,
    /// `1234,5` or `1.234,5`.
    Comma,
}

impl DecimalMark {
    pub(super) const BOTH: [Self; 2] = [Self::Point, Self::Comma];

    pub(super) fn symbol(self) -> char {
        if self == Self::Point { '.' } else { ',' }
    }

    pub(super) fn other(self) -> Self {
        if self == Self::Point { Self::Comma } else { Self::Point }
    }

    /// A finite number, in which any separators of thousands stand before exactly three digits.
    pub(super) fn parse(self, cell: &str) -> Option<f64> {
        self.respell(cell)?.parse().ok().filter(|value: &f64| value.is_finite())
    }

    /// A number that is exactly an integer, such as `12`, `12.0` or `1.2e1`. No digit goes through a float.
    pub(super) fn parse_integer(self, cell: &str) -> Option<i64> {
        let number = self.respell(cell)?;
        if let Ok(integer) = number.parse() {
            return Some(integer);
        }
        // The digits are taken apart only once it is known to be a number.
        number.parse::<f64>().ok()?;
        let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((&number, "0"));
        let (whole, decimals) = digits.split_once('.').unwrap_or((digits, ""));
        let exponent: i32 = exponent.parse().ok()?;
        let significant_decimals = decimals.trim_end_matches('0');
        // A negative count of zeros means that it has a fraction.
        let zeros = u32::try_from(i64::from(exponent) - significant_decimals.len() as i64).ok()?;
        let digits: i64 = format!("{whole}{significant_decimals}").parse().ok()?;
        let integer = digits.checked_mul(10i64.checked_pow(zeros)?)?;
        let omits_digits = i64::from(exponent) > decimals.len() as i64;
        let may_be_rounded = omits_digits && integer.unsigned_abs() >= ROUNDED_FROM;
        (!may_be_rounded).then_some(integer)
    }

    /// The cell as Rust would spell it, if it is a number at all.
    fn respell(self, cell: &str) -> Option<Cow<'_, str>> {
        let is_plain =
            |byte| matches!(byte, b'0'..=b'9' | b'+' | b'-' | b'e' | b'E') || (byte == b'.' && self == Self::Point);
        if cell.bytes().all(is_plain) {
            return Some(cell.into());
        }
        let cell: String = cell.chars().map(to_ascii).collect();
        let (whole, decimals) = cell.split_once(self.symbol()).unwrap_or((&cell, ""));
        let point = if cell.contains(self.symbol()) { "." } else { "" };
        let separates_thousands = |c: &char| *c == self.other().symbol() || GROUP_SEPARATORS.contains(c);
        let Some(separator) = whole.chars().find(separates_thousands) else {
            return Some(format!("{whole}{point}{decimals}").into());
        };
        is_grouped(whole, separator).then(|| format!("{}{point}{decimals}", whole.replace(separator, "")).into())
    }
}

/// Undoes the typographic minus, and the full-width forms that East Asian keyboards type.
fn to_ascii(c: char) -> char {
    match c {
        '\u{2212}' => '-',
        '！'..='～' => char::from((u32::from(c) - u32::from('！')) as u8 + b'!'),
        _ => c,
    }
}

/// Whether `whole` is an integer whose thousands are set apart by `separator`.
fn is_grouped(whole: &str, separator: char) -> bool {
    let Some((first, rest)) = whole.trim_start_matches(['+', '-', '\u{2212}']).split_once(separator) else {
        return false;
    };
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let starts_well = (1..=3).contains(&first.len()) && is_digits(first) && !first.starts_with('0');
    starts_well && rest.split(separator).all(|group| group.len() == 3 && is_digits(group))
}

pub(super) fn is_number(cell: &str) -> bool {
    DecimalMark::BOTH.iter().any(|mark| mark.parse(cell).is_some())
}

/// Whether a cell is a number, or would be without a currency, a per cent sign or an accountant's way to write a minus.
pub(super) fn is_amount(cell: &str) -> bool {
    is_number(cell.trim_matches(['$', '€', '£', '¥', '₹', '%', '(', ')', '-', ' ']))
}

pub(super) fn is_missing(cell: &str) -> bool {
    const WORDS: [&str; 10] = ["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?"];
    WORDS.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// The mark in a cell such as `1.250`, which is a number whether that mark stands before decimals or thousands.
pub(super) fn ambiguous_mark(cell: &str) -> Option<DecimalMark> {
    if !cell.is_ascii() {
        let ascii: String = cell.chars().map(to_ascii).collect();
        return if ascii.is_ascii() { ambiguous_mark(&ascii) } else { None };
    }
    let before_last_three = char::from(*cell.as_bytes().iter().nth_back(3)?);
    let mark = DecimalMark::BOTH.into_iter().find(|mark| mark.symbol() == before_last_three)?;
    let is_only_mark = !cell[..cell.len() - 4].contains(mark.symbol());
    (is_only_mark && is_grouped(cell, mark.symbol())).then_some(mark)
}

/// The decimal mark of a cell that is a number with one mark but not with the other.
pub(super) fn certain_mark(cell: &str) -> Option<DecimalMark> {
    let has_a_mark = cell.chars().any(|c| matches!(to_ascii(c), '.' | ','));
    if !has_a_mark || ambiguous_mark(cell).is_some() {
        return None;
    }
    DecimalMark::BOTH.into_iter().find(|mark| mark.parse(cell).is_some())
}
