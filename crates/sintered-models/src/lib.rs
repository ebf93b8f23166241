//! Pretrained models for [Sintered](sintered), read from and written to the folders that Hugging Face's libraries use.
//!
//! ```no_run
//! use sintered_models::prelude::*;
//!
//! let model = Llama::from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let answers = model.generate(&[[1, 4093, 198]], &GenerateOptions::new().max_tokens(20))?.finish();
//! # Ok::<(), sintered::Error>(())
//! ```
//!
//! Each model is an ordinary [`Module`](sintered::Module) with the parameter names of its Python original, so it can be
//! trained, compiled and moved like any other.
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `text` | yes | Tokenizers, chat templates and sentence embeddings. |
//! | `image` | yes | Sintered's own feature of that name, which reads pictures. |
//! | `hub` | no | Models by name, from the Hugging Face Hub. It needs a C compiler. |

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

mod bert;
mod config;
mod disk;
mod json;
mod keys;
mod language;
mod layers;
mod lora;
mod origin;
mod pretrained;
mod resnet;
mod source;
#[cfg(feature = "text")]
mod text;
mod tokens;

pub use bert::{Bert, BertClassifier, Pooling};
pub use language::{CausalLm, GenerateOptions, Generation, Gpt2, IGNORED_LABEL, LanguageModel, Llama};
pub use lora::{Lora, LoraConfig};
pub use pretrained::Pretrained;
pub use resnet::ResNet;
pub use source::{Source, WeightFormat};
#[cfg(feature = "text")]
pub use text::{Message, SentenceEncoder, TextStream, Tokenizer};
pub use tokens::Tokens;

#[cfg(all(doctest, feature = "text", feature = "image"))]
#[doc = include_str!("../../../docs/models.md")]
struct Guide;

/// Everything in this crate, and Sintered's own prelude.
pub mod prelude {
    pub use sintered::prelude::*;

    pub use crate::{Bert, BertClassifier, CausalLm, Gpt2, Llama, Pooling, ResNet};
    pub use crate::{GenerateOptions, IGNORED_LABEL, LanguageModel, Lora, LoraConfig, Tokens};
    #[cfg(feature = "text")]
    pub use crate::{Message, SentenceEncoder, Tokenizer};
    pub use crate::{Pretrained, Source, WeightFormat};
}
