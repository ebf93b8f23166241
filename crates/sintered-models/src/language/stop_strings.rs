//! Ending a text once it spells one of some strings, however its tokens divide that.

use sintered::Result;

use super::defaults::one_or_many;
use crate::config::Config;
use crate::source::Files;

const KEY: &str = "stop_strings";

#[derive(Clone, Debug)]
#[cfg(feature = "text")]
pub(super) struct StopStrings {
    strings: Vec<String>,
    tokenizer: std::sync::Arc<crate::Tokenizer>,
}

/// There are none without a tokenizer.
#[derive(Clone, Debug)]
#[cfg(not(feature = "text"))]
pub(super) enum StopStrings {}

impl StopStrings {
    /// Those of `file`, if it has any, with the tokenizer that lies beside it.
    pub fn read(file: &Config, files: &Files) -> Result<Option<Self>> {
        let strings: Vec<String> = one_or_many(file, KEY)?;
        if strings.is_empty() {
            return Ok(None);
        }
        let with_tokenizer = Self::with_tokenizer(strings, files);
        with_tokenizer.map(Some).map_err(|cause| file.fault(KEY, format!("which needs the model's tokenizer: {cause}")))
    }
}

#[cfg(feature = "text")]
impl StopStrings {
    fn with_tokenizer(strings: Vec<String>, files: &Files) -> Result<Self> {
        Ok(Self { strings, tokenizer: crate::Tokenizer::read(files)?.into() })
    }

    /// Whether one of the strings ends within the last of `tokens`. It may start in the prompt.
    pub fn end_in_last(&self, tokens: &[u32]) -> bool {
        // A token has a byte at least. One more comes first, since a decoder may strip that one's space.
        let longest = self.strings.iter().map(String::len).max().unwrap_or(0);
        let mut start = tokens.len().saturating_sub(longest + 1);
        while start > 0 && self.tokenizer.is_byte(tokens[start]) {
            start -= 1;
        }
        // Tokens that cannot be decoded spell no string. The caller gets that error from decoding them.
        let spell = |end: usize| self.tokenizer.spell(&tokens[start..end], false).unwrap_or_default();
        let (before, after) = (spell(tokens.len() - 1), spell(tokens.len()));
        let settled = before.bytes().zip(after.bytes()).take_while(|(old, new)| old == new).count();
        self.strings.iter().any(|string| after.rfind(string).is_some_and(|at| at + string.len() > settled))
    }
}

#[cfg(not(feature = "text"))]
impl StopStrings {
    fn with_tokenizer(_: Vec<String>, files: &Files) -> Result<Self> {
        Err(files.fault("reading that needs the feature `text`"))
    }

    pub fn end_in_last(&self, _: &[u32]) -> bool {
        match *self {}
    }
}
