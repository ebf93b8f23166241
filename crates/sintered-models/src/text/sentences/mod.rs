//! Sentence embeddings, from the folders that `sentence-transformers` keeps.

mod pipeline;

use std::path::Path;

use pipeline::SentencePipeline;
use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::Tokenizer;
use crate::config::Config;
use crate::pretrained::Architecture;
use crate::source::ModelFiles;
use crate::{Bert, Pretrained, Tokens};

/// How many texts are encoded at once.
const BATCH: usize = 32;

/// A [`Bert`] with its tokenizer and its pooling, which gives one vector for each text.
///
/// The folder's `modules.json` says how to pool and whether to normalise. Without one it takes the mean. Its
/// `config_sentence_transformers.json` may name a default prompt, which goes before each text, and a `truncate_dim`.
///
/// See Reimers and Gurevych, "Sentence-BERT: Sentence Embeddings using Siamese BERT-Networks" (2019).
///
/// ```no_run
/// use sintered_models::prelude::*;
///
/// let encoder = SentenceEncoder::from_pretrained("sentence-transformers/all-MiniLM-L6-v2")?;
/// let vectors = encoder.encode(&["A cat sleeps.", "The kitten naps."])?;
/// println!("{}", vectors.matmul(&vectors.t()));
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct SentenceEncoder {
    #[module(flatten)]
    bert: Bert,
    #[module(skip)]
    tokenizer: Tokenizer,
    #[module(skip)]
    pipeline: SentencePipeline,
    /// How many tokens at the start of each text are the prompt's, if the pooling leaves those out.
    unpooled: usize,
}

impl SentenceEncoder {
    /// A vector for each text, `[texts, width]`. Long texts are truncated, dropout is off, and no gradient is recorded.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn encode(&self, texts: &[impl AsRef<str>]) -> Result<Tensor> {
        let device = self.bert.device();
        // Texts of similar length share a batch, so that little of it is padding.
        let mut order: Vec<usize> = (0..texts.len()).collect();
        order.sort_by_key(|&index| texts[index].as_ref().len());
        let encode = |batch: &[usize]| {
            let tokens = self.tokenize(&batch.iter().map(|&index| &texts[index]).collect::<Vec<_>>())?;
            Ok(no_grad(|| evaluating(|| self.forward(tokens.to(device)))))
        };
        let parts: Vec<_> = order.chunks(BATCH).map(encode).collect::<Result<_>>()?;
        if parts.is_empty() {
            return Tensor::zeros([0, self.width()]).try_to(device);
        }
        let mut positions = vec![0; texts.len()];
        order.iter().enumerate().for_each(|(position, &index)| positions[index] = position);
        Ok(Tensor::cat(&parts, 0).index_select(0, &positions[..]))
    }

    /// The tokens that [`forward`](Self::forward) takes, with any prompt, and truncated to the length that the model
    /// was trained for.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn tokenize(&self, texts: &[impl AsRef<str>]) -> Result<Tokens> {
        let prompted = texts.iter().map(|text| format!("{}{}", self.pipeline.prompt, text.as_ref()));
        self.tokenizer.encode_batch(&prompted.collect::<Vec<_>>())
    }

    /// A vector for each row of `tokens`. Unlike [`encode`](Self::encode), it can be trained and compiled.
    #[track_caller]
    pub fn forward(&self, tokens: impl Into<Tokens>) -> Tensor {
        let mut tokens = tokens.into();
        let hidden = self.bert.forward(&tokens);
        if self.unpooled > 0 {
            let present = tokens.bool_mask().unwrap_or_else(|| tokens.ids.ones_like().cast(DType::Bool));
            let follows_prompt = present.cast(DType::I64).cumsum(1).gt(self.unpooled as i64);
            tokens = tokens.with_mask(present.logical_and(follows_prompt));
        }
        let pooled = self.pipeline.pooling.apply(&hidden, &tokens);
        let vectors = if self.pipeline.normalize { pooled.normalize(1) } else { pooled };
        vectors.narrow(1, 0, self.width())
    }

    fn width(&self) -> usize {
        self.bert.width().min(self.pipeline.max_width)
    }

    /// The encoder.
    pub fn bert(&self) -> &Bert {
        &self.bert
    }
}

/// How many tokens a prompt takes at the start of a text. A special token that closes it is not one of them.
fn prompt_len(tokenizer: &Tokenizer, prompt: &str) -> Result<usize> {
    let ids = tokenizer.encode(prompt)?;
    let Some(&last) = ids.last().filter(|_| !prompt.is_empty()) else { return Ok(0) };
    let ends_in_special_token = tokenizer.decode(&[last])?.is_empty();
    Ok(ids.len() - usize::from(ends_in_special_token))
}

impl Architecture for SentenceEncoder {
    fn build(files: &ModelFiles) -> Result<Self> {
        let (bert, mut pipeline, tokenizer) =
            (Bert::build(files)?, SentencePipeline::read(files)?, Tokenizer::read(files)?);
        let max_len = pipeline.max_len.unwrap_or(tokenizer.model_max_len()).min(bert.max_len());
        if max_len < tokenizer.shortest_limit() {
            return Err(files.error(format!("its limit of {max_len} tokens leaves no room for any text")));
        }
        pipeline.max_len = Some(max_len);
        let tokenizer = if pipeline.lower_case { tokenizer.lower_casing()? } else { tokenizer }.truncate_to(max_len);
        let unpooled = if pipeline.pools_prompt { 0 } else { prompt_len(&tokenizer, &pipeline.prompt)? };
        Ok(Self { bert, tokenizer, pipeline, unpooled })
    }

    fn adapt(&mut self, files: &ModelFiles, weights: Weights) -> Result<Weights> {
        self.bert.adapt(files, weights)
    }

    fn config(&self) -> Config {
        self.bert.config()
    }

    fn save_extras(&self, folder: &Path) -> Result<()> {
        self.tokenizer.save_pretrained(folder)?;
        self.pipeline.write(folder, self.bert.width())
    }
}

impl Pretrained for SentenceEncoder {}
