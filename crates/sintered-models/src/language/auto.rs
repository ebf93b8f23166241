//! [`CausalLm`], which chooses a language model's architecture from its config.

use std::path::Path;

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::decoder::{AttentionContext, Decoder, DecoderInfo};
use super::{Gpt2, LanguageModel, Llama};
use crate::Pretrained;
use crate::config::Config;
use crate::pretrained::{Architecture, Quantizer};
use crate::source::ModelFiles;

/// Whichever language model a source holds, like `transformers`' `AutoModelForCausalLM`.
#[derive(Debug, Module)]
#[non_exhaustive]
pub enum CausalLm {
    /// The `model_type` is `gpt2`.
    Gpt2(Gpt2),
    /// The `model_type` is `llama`.
    Llama(Llama),
}

/// Defines methods that forward to the model inside.
macro_rules! delegate {
    ($(fn $name:ident($this:ident: $receiver:ty $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {$(
        fn $name($this: $receiver $(, $argument: $type)*) -> $result {
            match $this {
                Self::Gpt2(model) => model.$name($($argument),*),
                Self::Llama(model) => model.$name($($argument),*),
            }
        }
    )*};
}

impl Decoder for CausalLm {
    delegate! {
        fn decode(self: &Self, ids: &Tensor, context: &AttentionContext<'_>) -> Tensor;
        fn head(self: &Self) -> &Linear;
        fn info(self: &Self) -> &DecoderInfo;
        fn dtype_and_device(self: &Self) -> (DType, Device);
    }
}

impl Architecture for CausalLm {
    fn build(files: &ModelFiles) -> Result<Self> {
        type Build = fn(&ModelFiles) -> Result<CausalLm>;
        let choices: [(&str, Build); 2] = [
            ("gpt2", |files| Gpt2::build(files).map(Self::Gpt2)),
            ("llama", |files| Llama::build(files).map(Self::Llama)),
        ];
        files.config("config.json")?.choice("model_type", None, &choices)?(files)
    }

    delegate! {
        fn adapt(self: &mut Self, files: &ModelFiles, weights: Weights) -> Result<Weights>;
        fn quantize(self: &mut Self, quantizer: Quantizer<'_>) -> Option<Result<()>>;
        fn export(self: &Self, name: String, tensor: Tensor) -> (String, Tensor);
        fn config(self: &Self) -> Config;
        fn save_extras(self: &Self, folder: &Path) -> Result<()>;
    }
}

impl Pretrained for CausalLm {}
impl LanguageModel for CausalLm {}
