//! Streaming decoding, which turns tokens into text as they are generated.

use std::mem::take;

use sintered::Result;

use super::Tokenizer;

/// What `clean_up_tokenization_spaces` removes the spaces from, in order.
const LOOSE: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];
/// The characters that an incomplete one of those can have.
const UNFINISHED: [char; 5] = [' ', '\'', 'n', 'v', 'r'];

pub(super) fn clean_up(text: String) -> String {
    LOOSE.iter().fold(text, |text, loose| text.replace(loose, loose.trim()))
}

/// Turns tokens into text as they come, from [`Tokenizer::stream`].
///
/// A character may take several tokens. A byte that is part of none becomes `U+FFFD`.
#[derive(Clone, Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece of text. A decoder treats its first token differently, so they stand before the
    /// next.
    context: Vec<u32>,
    /// The tokens since then.
    pending: Vec<u32>,
    /// The end of the text, while the next piece may yet have its spaces cleaned up.
    held: String,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, context: Vec::new(), pending: Vec::new(), held: String::new() }
    }

    /// The text that `id` completes, which may be none.
    ///
    /// # Errors
    /// As for [`Tokenizer::decode`].
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.pending.push(id);
        let piece = self.pending_text().inspect_err(|_| self.pending.truncate(self.pending.len() - 1))?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.context = take(&mut self.pending);
        if !self.tokenizer.settings.cleans_up {
            return Ok(piece);
        }
        let mut text = take(&mut self.held) + &piece;
        let settled = text.trim_end_matches(UNFINISHED).len();
        if let Some(space) = text[settled..].find(' ') {
            self.held = text.split_off(settled + space);
        }
        Ok(clean_up(text))
    }

    /// What is still held back, such as `U+FFFD` if the tokens ended within a character.
    ///
    /// # Errors
    /// As for [`Tokenizer::decode`].
    pub fn finish(self) -> Result<String> {
        let text = self.held.clone() + &self.pending_text()?;
        Ok(if self.tokenizer.settings.cleans_up { clean_up(text) } else { text })
    }

    fn pending_text(&self) -> Result<String> {
        let before = self.tokenizer.decode_raw(&self.context, true)?;
        let after = self.tokenizer.decode_raw(&[&self.context[..], &self.pending].concat(), true)?;
        match after.strip_prefix(&before) {
            Some(piece) => Ok(piece.into()),
            // One invalid byte changes the text of a whole run of byte tokens, but what was returned cannot be taken
            // back.
            None => self.tokenizer.decode_raw(&self.pending, true),
        }
    }
}
