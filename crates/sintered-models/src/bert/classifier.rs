//! BERT with a head that classifies whole texts.

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::{Bert, update_legacy_names};
use crate::config::Config;
use crate::layers::{converted_to, new_labels};
use crate::origin::{ModelTask, Origin};
use crate::pretrained::Architecture;
use crate::source::ModelFiles;
use crate::{Pretrained, Tokens};

const REMEDY: &str = "load a `Bert`, and give it a head with `BertClassifier::new`";
/// The keys of a config that say what its head is for, and how the logits are to be read.
const ABOUT_HEAD: [&str; 3] = ["problem_type", "sbert_ce_default_activation_function", "sentence_transformers"];

/// Whether this class of `transformers` classifies something other than a whole text, such as each token. Its weights
/// can have the same names and shapes as ours, so only the class's name can tell.
pub(crate) fn has_other_head(class: &str) -> bool {
    ["TokenClassification", "MultipleChoice"].iter().any(|head| class.contains(head))
}

/// BERT with a head for text classification, like `transformers`' `BertForSequenceClassification`.
///
/// [`new`](Self::new) gives a [`Bert`] a fresh head, and `from_pretrained` loads a model that has a trained one.
#[derive(Debug, Module)]
pub struct BertClassifier {
    bert: Bert,
    dropout: Dropout,
    classifier: Linear,
    labels: Vec<String>,
    #[module(flatten)]
    origin: Origin,
}

impl BertClassifier {
    /// Puts an untrained head on `bert`, with a class for each of `labels`. The model is in training mode.
    ///
    /// # Panics
    /// If there are no labels.
    #[track_caller]
    pub fn new(mut bert: Bert, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        bert.config = bert.config.retain(|key| !ABOUT_HEAD.contains(&key));
        let model = Self::with_labels(bert, new_labels("BertClassifier", labels));
        model.train();
        model
    }

    fn with_labels(mut bert: Bert, labels: Vec<String>) -> Self {
        let like = bert.embeddings.dtype_and_device();
        // PEFT expects the head in an adapter's file, whether it is new or not.
        let new_modules = if bert.pooler.is_some() { vec!["classifier"] } else { vec!["classifier", "bert.pooler"] };
        let origin = Origin { task: ModelTask::TextClassification, new_modules, ..bert.origin.clone() };
        bert.pooler = bert.pooler.take().or_else(|| Some(converted_to(bert.new_pooler(), like)));
        let classifier = converted_to(bert.settings.init.linear(bert.width(), labels.len(), true), like);
        Self { dropout: Dropout::new(bert.settings.head_dropout), bert, classifier, labels, origin }
    }

    /// A logit for each label: `[batch, length]` gives `[batch, labels]`. It panics as [`Bert::forward`] does.
    #[track_caller]
    pub fn forward(&self, tokens: impl Into<Tokens>) -> Tensor {
        let pooler = self.bert.pooler.as_ref().expect("a classifier's encoder has a pooler");
        let pooled = pooler.forward(&self.bert.forward(tokens).select(1, 0)).tanh();
        self.classifier.forward(&self.dropout.forward(&pooled))
    }

    /// The name of each class.
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// The encoder. Freeze it to train only the head.
    pub fn bert(&self) -> &Bert {
        &self.bert
    }
}

impl Architecture for BertClassifier {
    fn build(files: &ModelFiles) -> Result<Self> {
        let bert = Bert::build(files)?;
        if bert.config.architectures()?.iter().any(|class| has_other_head(class)) {
            return Err(bert
                .config
                .error("architectures", format!("whose head does not classify whole texts; {REMEDY}")));
        }
        let labels = bert.config.labels()?;
        Ok(Self::with_labels(bert, labels))
    }

    fn adapt(&mut self, files: &ModelFiles, weights: Weights) -> Result<Weights> {
        if weights.shape("classifier.weight").is_none() {
            return Err(files.error(format!("it has no classifier; {REMEDY}")));
        }
        if !weights.names().any(|name| name.contains("pooler.")) {
            return Err(files.error(format!("it has no pooler, so its classifier is not one of whole texts; {REMEDY}")));
        }
        Ok(update_legacy_names(weights))
    }

    fn config(&self) -> Config {
        self.bert.config.clone().with("architectures", ["BertForSequenceClassification"]).with_labels(&self.labels)
    }
}

impl Pretrained for BertClassifier {}
