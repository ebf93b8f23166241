//! From text to tokens and back.

mod chat;
mod jinja;
mod sentences;
mod tokenizer;

pub use chat::Message;
pub use sentences::SentenceEncoder;
pub use tokenizer::{TextStream, Tokenizer};
