//! One spelling for text that looks the same.

use std::borrow::Cow;

use unicode_normalization::{UnicodeNormalization, is_nfc};

const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];

/// `text` with its accents composed (Unicode's NFC), which macOS often leaves apart, and with plain spaces for the
/// no-break ones that come with text from a web page.
pub(super) fn normalized(text: &str) -> Cow<'_, str> {
    if text.is_ascii() || (is_nfc(text) && !text.contains(NO_BREAK_SPACES)) {
        return text.into();
    }
    text.nfc().map(|c| if NO_BREAK_SPACES.contains(&c) { ' ' } else { c }).collect()
}

/// The words of `text`, with one plain space between each two.
pub(super) fn single_spaced(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
