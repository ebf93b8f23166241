//! Tests of the public API, against the tiny models that `tests/fixtures/make.py` wrote. They share one binary.

mod bad_input;
#[cfg(feature = "text")]
mod chat_templates;
mod configs;
mod encoders;
mod fixtures;
mod generation;
mod generation_config;
#[cfg(feature = "hub")]
mod hub;
mod language;
mod lora;
mod peft;
mod pictures;
#[cfg(feature = "text")]
mod sentences;
#[cfg(feature = "text")]
mod text;
#[cfg(feature = "text")]
mod tokenizer_config;
