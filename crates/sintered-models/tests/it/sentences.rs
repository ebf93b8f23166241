//! The files of `sentence-transformers` mean what they mean to it, or are refused.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use sintered_models::prelude::*;

use crate::fixtures::*;

const MODEL: &str = "config_sentence_transformers.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const POOLING: &str = "1_Pooling/config.json";
const TEXTS: [&str; 2] = ["lazy dog", "the quick brown fox"];

/// The vectors of `texts`, which must be the same compiled, and after the model has been saved.
fn vectors(folder: impl AsRef<Path>, texts: &[&str]) -> Tensor {
    let (model, saved) = (SentenceEncoder::from_pretrained(&folder).unwrap(), tempfile::tempdir().unwrap());
    let vectors = model.encode(texts).unwrap();
    let forward = compile(|tokens: &Tokens| no_grad(|| model.forward(tokens)));
    assert_close(&forward.call(&model.tokenize(texts).unwrap()), &vectors);
    model.save_pretrained(&saved).unwrap();
    assert_close(&SentenceEncoder::from_pretrained(&saved).unwrap().encode(texts).unwrap(), &vectors);
    vectors
}

fn prompts() -> Value {
    json!({ "prompts": { "query": "hello there ", "document": "world " }, "default_prompt_name": "query" })
}

#[test]
fn the_default_prompt_goes_before_each_text() {
    let want = vectors(fixture("bert"), &["hello there lazy dog", "hello there the quick brown fox"]);
    assert_close(&vectors(edited("bert", MODEL, prompts()), &TEXTS), &want);
    let unknown = edited("bert", MODEL, json!({ "default_prompt_name": "search" }));
    assert_refused(SentenceEncoder::from_pretrained(&unknown), &[MODEL, "search"]);
}

#[test]
fn a_pooling_can_leave_the_prompt_out() {
    let plain = SentenceEncoder::from_pretrained(fixture("bert")).unwrap();
    // `[CLS] hello there` is the prompt, and `lazy dog [SEP]` the rest.
    let rest = plain.bert().forward(plain.tokenize(&["hello there lazy dog"]).unwrap()).narrow(1, 3, 3);
    for (mode, want) in [("mean", rest.mean_axis(1)), ("max", rest.max_axis(1)), ("cls", rest.select(1, 0))] {
        let folder = edited("bert", MODEL, prompts());
        edit(&folder, POOLING, json!({ "include_prompt": false, "pooling_mode": mode }), &[]);
        assert_close(&vectors(folder, &TEXTS).narrow(0, 0, 1), &want.normalize(1));
    }
}

#[test]
fn vectors_are_cut_to_truncate_dim_after_they_are_normalised() {
    let whole = vectors(fixture("bert"), &TEXTS);
    let folder = edited("bert", MODEL, json!({ "truncate_dim": 5 }));
    assert_close(&vectors(&folder, &TEXTS), &whole.narrow(1, 0, 5));
    assert_eq!(SentenceEncoder::from_pretrained(&folder).unwrap().encode(&[""; 0]).unwrap().shape(), [0, 5]);
    assert_close(&vectors(edited("bert", MODEL, json!({ "truncate_dim": 99 })), &TEXTS), &whole);
}

#[test]
fn a_pooling_is_by_default_the_mean_and_may_be_a_list_of_one() {
    for changes in [json!({ "pooling_mode_mean_tokens": false }), json!({ "pooling_mode": ["mean"] })] {
        assert_close(&vectors(edited("bert", POOLING, changes), &TEXTS), &vectors(fixture("bert"), &TEXTS));
    }
}

#[test]
fn the_settings_of_the_transformer_are_found_under_their_older_names() {
    let folder = edited("bert", "sentence_distilbert_config.json", json!({ "max_seq_length": 4 }));
    fs::remove_file(folder.path().join(TRANSFORMER)).unwrap();
    assert_close(&vectors(folder, &["the quick brown fox"]), &vectors(fixture("bert"), &["the quick"]));
}

#[test]
fn without_a_list_of_modules_the_other_files_mean_nothing() {
    let folder = edited("bert", MODEL, prompts());
    fs::remove_file(folder.path().join("modules.json")).unwrap();
    let tokens = SentenceEncoder::from_pretrained(&folder).unwrap().tokenize(&["dog ".repeat(20)]).unwrap();
    assert_eq!(tokens.ids.shape(), [1, 22]);
}

#[test]
fn lower_casing_spares_the_special_tokens() {
    let folder = edited("bert", TRANSFORMER, json!({ "do_lower_case": true }));
    edit(&folder, "tokenizer_config.json", json!({ "do_lower_case": false }), &[]);
    assert_close(&vectors(folder, &["Lazy [SEP] DOG"]), &vectors(fixture("bert"), &["lazy [SEP] dog"]));
}

#[test]
fn settings_and_modules_that_are_not_implemented_are_refused() {
    let cases = [
        (MODEL, "model_type", json!("CrossEncoder")),
        (TRANSFORMER, "transformer_task", json!("fill-mask")),
        (TRANSFORMER, "config_args", json!({ "num_hidden_layers": 1 })),
        (TRANSFORMER, "processing_kwargs", json!({ "text": { "add_special_tokens": false } })),
        (
            TRANSFORMER,
            "modality_config",
            json!({ "text": { "method": "forward", "method_output_name": "pooler_output" } }),
        ),
        (TRANSFORMER, "tokenizer_name_or_path", json!("other")),
        ("2_Normalize/config.json", "module_input_name", json!("token_embeddings")),
    ];
    for (file, key, value) in cases {
        assert_refused(SentenceEncoder::from_pretrained(edited("bert", file, json!({ key: value })).path()), &[key]);
    }
    let folder = copy_of("bert");
    let modules = fs::read_to_string(folder.path().join("modules.json")).unwrap();
    fs::write(folder.path().join("modules.json"), modules.replacen("sentence_transformers.models", "custom", 1))
        .unwrap();
    assert_refused(SentenceEncoder::from_pretrained(&folder), &["custom.Transformer"]);
}
