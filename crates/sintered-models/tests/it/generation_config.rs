//! What the keys of `generation_config.json` do. The tokens are those of `transformers`.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use sintered::Result;
use sintered_models::prelude::*;

use crate::fixtures::*;

const FILE: &str = "generation_config.json";
const PROMPT: [u32; 3] = [7, 8, 9];
/// What follows it when no key is set.
const PLAIN: [u32; 6] = [283, 160, 176, 91, 146, 90];

fn generate(folder: impl Into<Source>, prompt: &[u32], options: &GenerateOptions) -> Result<Vec<u32>> {
    Ok(Llama::from_pretrained(folder)?.generate(&[prompt], options)?.finish().remove(0))
}

fn with_keys(changes: Value, prompt: &[u32], options: &GenerateOptions) -> Result<Vec<u32>> {
    generate(edited("llama", FILE, changes).path(), prompt, options)
}

fn six() -> GenerateOptions {
    GenerateOptions::new().max_tokens(6)
}

#[test]
fn the_files_length_is_the_default() {
    let own = GenerateOptions::new();
    assert_eq!(with_keys(json!({ "max_new_tokens": 4, "max_length": 5 }), &PROMPT, &own).unwrap(), PLAIN[..4]);
    assert_eq!(with_keys(json!({ "max_length": 5 }), &PROMPT, &own).unwrap(), PLAIN[..2]);
    assert_eq!(with_keys(json!({ "max_time": 0.0 }), &PROMPT, &own).unwrap(), PLAIN[..1]);
    assert_refused(with_keys(json!({ "max_length": 3 }), &PROMPT, &own), &["max_length", "max_tokens"]);
    assert_eq!(with_keys(json!({ "max_length": 3 }), &PROMPT, &six()).unwrap(), PLAIN);
}

#[test]
fn a_long_default_length_gives_the_tokens_of_an_equal_limit() {
    let folder = edited("llama", "config.json", json!({ "max_position_embeddings": 1 << 24 }));
    fs::write(folder.path().join(FILE), json!({ "max_length": 1 << 24 }).to_string()).unwrap();
    let (model, prompts) = (Llama::from_pretrained(&folder).unwrap(), [&PROMPT[..], &[5]]);
    let steps = |options| model.generate(&prompts, &options).unwrap().take(270).collect::<Vec<_>>();
    assert_eq!(steps(GenerateOptions::new()), steps(GenerateOptions::new().max_tokens(270)));
}

#[test]
fn forced_forbidden_and_penalised_tokens_hold_with_any_sampler() {
    let repeating = [7, 8, 9, 283, 160, 176, 91, 146, 90, 166, 213, 298, 194, 39, 220, 292];
    let cases: [(Value, &[u32], &[u32]); 12] = [
        (json!({ "forced_eos_token_id": 5 }), &PROMPT, &[283, 160, 176, 91, 146, 5]),
        (json!({ "forced_bos_token_id": 5 }), &[7], &[5, 238, 121, 141, 62, 62]),
        (json!({ "eos_token_id": 91, "min_new_tokens": 4 }), &PROMPT, &[283, 160, 176, 95, 36, 192]),
        (json!({ "eos_token_id": 91, "min_length": 7 }), &PROMPT, &[283, 160, 176, 95, 36, 192]),
        (json!({ "suppress_tokens": [176] }), &PROMPT, &[283, 160, 10, 215, 64, 215]),
        (json!({ "begin_suppress_tokens": [283] }), &PROMPT, &[292, 17, 69, 59, 233, 241]),
        (json!({ "bad_words_ids": [[160, 176], [5, 283]] }), &PROMPT, &[283, 160, 10, 215, 64, 215]),
        (json!({ "sequence_bias": [[[160, 5], 50.0], [[176], -1.0]] }), &PROMPT, &[283, 160, 5, 215, 297, 83]),
        (json!({ "exponential_decay_length_penalty": [1, 1.5] }), &PROMPT, &[283, 160, 176, 91]),
        (json!({ "encoder_repetition_penalty": 9.0 }), &PROMPT, &[283, 7, 17, 9, 7, 8]),
        (json!({ "no_repeat_ngram_size": 2 }), &repeating, &[292, 95, 136, 245, 215, 220]),
        (json!({ "encoder_no_repeat_ngram_size": 1 }), &repeating, &[204, 68, 258, 59, 245, 62]),
    ];
    for (changes, prompt, want) in cases {
        for options in [six(), six().sampler(Sampler::greedy())] {
            assert_eq!(with_keys(changes.clone(), prompt, &options).unwrap(), want, "{changes}");
        }
    }
}

#[test]
fn the_cut_offs_leave_the_tokens_that_transformers_leaves() {
    let cases: [(&str, f64, &[u32]); 4] = [
        ("eta_cutoff", 0.9, &[101, 283, 292]),
        ("epsilon_cutoff", 0.2, &[283, 292]),
        ("min_p", 0.3, &[101, 233, 283, 292]),
        ("typical_p", 0.2, &[101, 292]),
    ];
    for (key, value, want) in cases {
        let folder = edited("llama", FILE, json!({ "do_sample": true, "top_k": 8, key: value }));
        let model = Llama::from_pretrained(&folder).unwrap();
        manual_seed(0);
        let drawn = model.generate(&[PROMPT; 200], &six().max_tokens(1)).unwrap().finish().concat();
        assert_eq!(Vec::from_iter(BTreeSet::from_iter(drawn)), want, "{key}");
    }
}

#[test]
#[cfg(feature = "text")]
fn a_text_ends_with_the_token_that_completes_a_stop_string() {
    // The prompt spells "&'(", and the tokens after it "or", two stray bytes and "z".
    for (stop_strings, len) in [(json!("z"), 4), (json!(["never", "(o"]), 1), (json!(["'("]), 6)] {
        assert_eq!(with_keys(json!({ "stop_strings": stop_strings }), &PROMPT, &six()).unwrap(), PLAIN[..len]);
    }
    let folder = edited("llama", FILE, json!({ "stop_strings": "z" }));
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    assert_refused(generate(&folder, &PROMPT, &six()), &["stop_strings", "tokenizer.json"]);
}

#[test]
fn keys_that_are_not_implemented_are_refused_and_unknown_ones_are_not() {
    for (key, value) in [("guidance_scale", json!(2.0)), ("token_healing", json!(true)), ("penalty_alpha", json!(0.6))]
    {
        assert_refused(with_keys(json!({ key: value }), &PROMPT, &six()), &[FILE, key]);
    }
    let own = six().ignore_generation_config();
    assert_eq!(with_keys(json!({ "guidance_scale": 2.0, "suppress_tokens": [176] }), &PROMPT, &own).unwrap(), PLAIN);
    assert_refused(with_keys(json!({ "forced_eos_token_id": 300 }), &PROMPT, &six()), &["forced_eos_token_id"]);
    assert_eq!(with_keys(json!({ "chat_format": "chatml", "length_penalty": 2.0 }), &PROMPT, &six()).unwrap(), PLAIN);
}

#[test]
fn the_keys_of_the_models_config_count_only_without_the_file_and_are_saved() {
    let folder = edited("llama", "config.json", json!({ "eos_token_id": 91, "max_length": 9 }));
    fs::write(folder.path().join(FILE), "{}").unwrap();
    assert_eq!(generate(&folder, &PROMPT, &six()).unwrap(), PLAIN);

    fs::remove_file(folder.path().join(FILE)).unwrap();
    let saved = edited("llama", FILE, json!({ "max_new_tokens": 1 }));
    Llama::from_pretrained(&folder).unwrap().save_pretrained(&saved).unwrap();
    for folder in [folder, saved] {
        assert_eq!(generate(&folder, &PROMPT, &GenerateOptions::new()).unwrap(), PLAIN[..3]);
        assert_eq!(generate(&folder, &PROMPT, &GenerateOptions::new().stop_tokens([])).unwrap(), PLAIN);
    }
}
