//! Stop strings, which end a text as soon as it contains one, however that is split into tokens.

use sintered::Result;

use crate::config::Config;
use crate::source::ModelFiles;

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
    /// Reads the stop strings of `file`, if it has any, and the model's tokenizer.
    pub fn read(file: &Config, files: &ModelFiles) -> Result<Option<Self>> {
        let strings: Vec<String> = file.one_or_many(KEY)?.unwrap_or_default();
        if strings.is_empty() {
            return Ok(None);
        }
        let with_tokenizer = Self::with_tokenizer(strings, files);
        with_tokenizer.map(Some).map_err(|cause| file.error(KEY, format!("which needs the model's tokenizer: {cause}")))
    }
}

#[cfg(feature = "text")]
impl StopStrings {
    fn with_tokenizer(strings: Vec<String>, files: &ModelFiles) -> Result<Self> {
        Ok(Self { strings, tokenizer: crate::Tokenizer::read(files)?.into() })
    }

    /// Whether one of the strings ends within the last of `tokens`. It may start in the prompt.
    pub fn end_in_last(&self, tokens: &[u32]) -> bool {
        // Each token has at least one byte, so `longest` tokens are enough. One more is decoded before them, since a
        // decoder may strip the space of the first.
        let longest = self.strings.iter().map(String::len).max().unwrap_or(0);
        let mut start = tokens.len().saturating_sub(longest + 1);
        while start > 0 && self.tokenizer.is_byte(tokens[start]) {
            start -= 1;
        }
        // Tokens that cannot be decoded contain no stop string. The caller gets the error when it decodes them itself.
        let decode = |end: usize| self.tokenizer.decode_raw(&tokens[start..end], false).unwrap_or_default();
        let (before, after) = (decode(tokens.len() - 1), decode(tokens.len()));
        let unchanged_len = before.bytes().zip(after.bytes()).take_while(|(old, new)| old == new).count();
        self.strings.iter().any(|string| after.rfind(string).is_some_and(|at| at + string.len() > unchanged_len))
    }
}

#[cfg(not(feature = "text"))]
impl StopStrings {
    fn with_tokenizer(_: Vec<String>, files: &ModelFiles) -> Result<Self> {
        Err(files.error("reading that needs the feature `text`"))
    }

    pub fn end_in_last(&self, _: &[u32]) -> bool {
        match *self {}
    }
}
