//! The keys of `config.json` mean what they mean to `transformers`, or are refused.

use std::fs;

use serde_json::{Value, json};
use sintered_models::prelude::*;

use crate::fixtures::*;

fn language_model(name: &str, changes: Value) -> sintered::Result<CausalLm> {
    CausalLm::from_pretrained(edited(name, "config.json", changes).path())
}

#[track_caller]
fn assert_has_logits_of(model: &CausalLm, name: &str) {
    let want = expected(name);
    assert_close(&model.forward(&want["ids"]), &want["logits"]);
    assert_close(&compile(|ids: &Tensor| no_grad(|| model.forward(ids))).call(&want["ids"]), &want["logits"]);
}

#[test]
fn attention_in_the_other_direction_is_refused() {
    for name in ["llama", "gpt2"] {
        assert_refused(language_model(name, json!({ "is_causal": false })), &["is_causal"]);
        assert_has_logits_of(&language_model(name, json!({ "is_causal": true })).unwrap(), name);
    }
    let bert = |causal| Bert::from_pretrained(edited("bert", "config.json", json!({ "is_causal": causal })).path());
    assert_refused(bert(true), &["is_causal"]);
    bert(false).unwrap();
}

#[test]
fn keys_that_redirect_or_narrow_a_model_are_refused_and_unknown_ones_are_kept() {
    let cases = [
        ("configuration_files", json!(["config.4.0.0.json"])),
        ("per_layer_config", json!({ "0": { "hidden_act": "relu" } })),
        ("sliding_window", json!(3)),
        ("attention_chunk_size", json!(3)),
        ("layer_types", json!(["full_attention", "sliding_attention"])),
    ];
    for name in ["llama", "gpt2"] {
        for (key, value) in &cases {
            assert_refused(language_model(name, json!({ *key: value })), &[key]);
        }
        let changes = json!({ "trained_by": "me", "layer_types": ["full_attention", "full_attention"] });
        let (model, saved) = (language_model(name, changes).unwrap(), tempfile::tempdir().unwrap());
        model.save_pretrained(&saved).unwrap();
        assert_eq!(read_json(saved.path().join("config.json"))["trained_by"], "me");
    }
}

#[test]
fn the_common_names_of_gpt2s_sizes_come_before_its_own() {
    let aliases = [
        json!({ "n_head": 2, "num_attention_heads": 3 }),
        json!({ "n_embd": 6, "hidden_size": 12 }),
        json!({ "n_layer": 1, "num_hidden_layers": 2 }),
        json!({ "n_positions": 8, "max_position_embeddings": 32 }),
    ];
    for changes in aliases {
        assert_has_logits_of(&language_model("gpt2", changes).unwrap(), "gpt2");
    }
}

fn rope_with_context(context: Value) -> Value {
    let mut rope = read_json(fixture("llama/config.json"))["rope_parameters"].clone();
    rope["original_max_position_embeddings"] = context;
    rope
}

#[test]
fn the_original_context_is_the_top_level_one_and_by_default_the_whole() {
    let outside = json!({ "rope_parameters": rope_with_context(json!(4)), "original_max_position_embeddings": 32 });
    let unstated = json!({ "rope_parameters": rope_with_context(Value::Null), "max_position_embeddings": 32 });
    for changes in [outside, unstated] {
        assert_has_logits_of(&language_model("llama", changes).unwrap(), "llama");
    }
}

#[test]
fn an_empty_rope_scaling_hides_nothing() {
    assert_has_logits_of(&language_model("llama", json!({ "rope_scaling": {} })).unwrap(), "llama");
}

#[test]
fn the_weights_are_those_that_the_config_names_until_they_are_saved_again() {
    let folder = with_weights("gpt2", |tensors| tensors.values_mut().for_each(|weight| *weight = weight.ones_like()));
    fs::copy(fixture("gpt2/model.safetensors"), folder.path().join("tuned.safetensors")).unwrap();
    edit(&folder, "config.json", json!({ "transformers_weights": "tuned.safetensors" }), &[]);
    let (model, saved) = (CausalLm::from_pretrained(&folder).unwrap(), tempfile::tempdir().unwrap());
    assert_has_logits_of(&model, "gpt2");
    model.save_pretrained(&saved).unwrap();
    assert_eq!(read_json(saved.path().join("config.json")).get("transformers_weights"), None);

    for (file, cause) in [("absent.safetensors", "absent"), ("../model.safetensors", "not inside")] {
        assert_refused(language_model("gpt2", json!({ "transformers_weights": file })), &[cause]);
    }
}

/// Which of the rows `[0, 1, last]` of a table get a gradient from `hidden`, eagerly and compiled.
fn rows_that_learn(model: &impl Module, table: &str, hidden: impl Fn(&Tensor) -> Tensor + Send + Sync) -> Vec<bool> {
    let table = model.parameters().get(table).unwrap().clone();
    let ids = Tensor::new([[0, 1, table.shape()[0] as i64 - 1]]);
    let run = |ids: &Tensor| {
        model.zero_grad();
        hidden(ids).select(2, 0).sum().backward();
        table.grad().unwrap().index_select(0, &ids.flatten()).abs().sum_axis(1).gt(0.0)
    };
    let eager = run(&ids).to_vec::<bool>();
    assert_eq!(compile(run).call(&ids).to_vec::<bool>(), eager);
    eager
}

#[test]
fn the_padding_token_is_not_learned() {
    let cases = [(json!(1), [true, false, true]), (json!(-1), [true, true, false]), (Value::Null, [true; 3])];
    for (id, want) in cases {
        let llama = language_model("llama", json!({ "pad_token_id": id })).unwrap();
        assert_eq!(rows_that_learn(&llama, "model.embed_tokens.weight", |ids| llama.hidden(ids)), want, "{id}");
        let bert = Bert::from_pretrained(edited("bert", "config.json", json!({ "pad_token_id": id })).path()).unwrap();
        assert_eq!(rows_that_learn(&bert, "embeddings.word_embeddings.weight", |ids| bert.forward(ids)), want, "{id}");
    }
    let gpt2 = language_model("gpt2", json!({ "pad_token_id": 1 })).unwrap();
    assert_eq!(rows_that_learn(&gpt2, "transformer.wte.weight", |ids| gpt2.hidden(ids)), [true; 3]);
}

#[test]
fn berts_padding_token_is_by_default_the_first_and_starts_as_zeros() {
    let (folder, table) = (copy_of("bert"), "embeddings.word_embeddings.weight");
    edit(&folder, "config.json", json!({}), &["pad_token_id"]);
    let bert = Bert::from_pretrained(&folder).unwrap();
    assert_eq!(rows_that_learn(&bert, table, |ids| bert.forward(ids)), [false, true, true]);
    let fresh = Bert::from_config(&folder).unwrap().state_dict()[table].narrow(0, 0, 2);
    assert_eq!(fresh.abs().sum_axis(1).gt(0.0).to_vec::<bool>(), [false, true]);
}

#[test]
fn a_head_that_differs_from_the_table_is_not_tied_to_it() {
    let folder = with_weights("gpt2", |tensors| {
        tensors.insert("lm_head.weight".into(), &tensors["transformer.wte.weight"] * 2.0);
    });
    let (model, want) = (Gpt2::from_pretrained(&folder).unwrap(), expected("gpt2"));
    assert_close(&model.forward(&want["ids"]), &(&want["logits"] * 2.0));
    model.save_pretrained(&folder).unwrap();
    assert_eq!(read_json(folder.path().join("config.json"))["tie_word_embeddings"], false);
}

#[test]
fn a_head_for_tokens_or_choices_is_not_taken_for_one_of_texts() {
    for class in ["BertForTokenClassification", "BertForMultipleChoice"] {
        let folder = edited("bert", "config.json", json!({ "architectures": [class] }));
        assert_refused(BertClassifier::from_pretrained(&folder), &[class, "BertClassifier::new"]);
        Bert::from_pretrained(&folder).unwrap();
    }
    let unnamed = with_weights("bert", |tensors| tensors.retain(|name, _| !name.contains("pooler")));
    edit(&unnamed, "config.json", json!({}), &["architectures"]);
    assert_refused(BertClassifier::from_pretrained(&unnamed), &["pooler", "BertClassifier::new"]);
}

#[test]
fn a_count_of_labels_comes_before_their_names() {
    let folder = edited("bert", "config.json", json!({ "num_labels": 3, "id2label": { "0": "a", "1": "b" } }));
    assert_eq!(BertClassifier::from_pretrained(&folder).unwrap().labels(), ["LABEL_0", "LABEL_1", "LABEL_2"]);
}

/// A copy of the Llama, with `entries` spelled out at the end of a JSON file.
fn llama_with(file: &str, entries: &str) -> tempfile::TempDir {
    let folder = copy_of("llama");
    let path = folder.path().join(file);
    let text = fs::read_to_string(&path).unwrap();
    fs::write(path, format!("{}, {entries}}}", text.trim_end().strip_suffix('}').unwrap())).unwrap();
    folder
}

#[test]
fn pythons_infinities_and_nan_are_read_and_saved_as_they_came() {
    let entries = r#""limits": [-Infinity, Infinity, NaN], "note": "a \"NaN\" \\", "word": "Infinity""#;
    let (model, saved) =
        (CausalLm::from_pretrained(llama_with("config.json", entries).path()).unwrap(), copy_of("llama"));
    assert_has_logits_of(&model, "llama");
    model.save_pretrained(&saved).unwrap();
    let text = fs::read_to_string(saved.path().join("config.json")).unwrap().replace([' ', '\n'], "");
    for entry in entries.split(", \"") {
        assert!(text.contains(&entry.replace(' ', "")), "{text} lacks {entry}");
    }
    for number in ["NaN", "Infinity", "-Infinity"] {
        let folder = llama_with("config.json", &format!(r#""rms_norm_eps": {number}"#));
        assert_refused(CausalLm::from_pretrained(&folder), &[&format!(r#""rms_norm_eps" is {number},"#)]);
    }
}

#[test]
fn an_infinite_bias_forbids_a_token_and_an_infinite_time_is_no_limit() {
    let first_token = |entries: &str| {
        let model = CausalLm::from_pretrained(llama_with("generation_config.json", entries).path()).unwrap();
        let options = GenerateOptions::new().max_tokens(2).sampler(Sampler::greedy()).stop_tokens([]);
        let tokens = model.generate(&[vec![2, 7]], &options).unwrap().finish().remove(0);
        assert_eq!(tokens.len(), 2);
        tokens[0]
    };
    let best = first_token(r#""max_time": Infinity"#);
    let second_best = first_token(&format!(r#""suppress_tokens": [{best}]"#));
    assert_eq!(first_token(&format!(r#""sequence_bias": [[[{best}], -Infinity]]"#)), second_best);
}

#[cfg(feature = "text")]
#[test]
fn a_tokenizer_keeps_an_infinite_length() {
    let (source, saved) = (llama_with("tokenizer_config.json", r#""model_max_length": Infinity"#), copy_of("llama"));
    Tokenizer::from_pretrained(&source).unwrap().save_pretrained(&saved).unwrap();
    let text = fs::read_to_string(saved.path().join("tokenizer_config.json")).unwrap();
    assert!(text.contains(r#""model_max_length": Infinity"#), "{text}");
}
