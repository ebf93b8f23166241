//! What the files beside `tokenizer.json` do to a tokenizer, as they do in `transformers`.

use std::fs;

use serde_json::{Value, json};
use sintered_models::prelude::*;
use tempfile::TempDir;

use crate::fixtures::*;

const CONFIG: &str = "tokenizer_config.json";

/// The tokenizer in a folder, and the same after saving.
fn read_and_saved(folder: &TempDir) -> [Tokenizer; 2] {
    let (tokenizer, saved) = (Tokenizer::from_pretrained(folder).unwrap(), tempfile::tempdir().unwrap());
    // What an earlier tokenizer left there must not show.
    fs::write(saved.path().join("special_tokens_map.json"), r#"{ "eos_token": "stale" }"#).unwrap();
    tokenizer.save_pretrained(&saved).unwrap();
    [tokenizer, Tokenizer::from_pretrained(&saved).unwrap()]
}

/// Its ids are 0 to 4 for `[PAD] [UNK] [CLS] [SEP] [MASK]`, 7 for `dog`, 8 for `fox` and 9 for `hello`, of 21 in all.
fn bert(changes: Value) -> [Tokenizer; 2] {
    read_and_saved(&edited("bert", CONFIG, changes))
}

/// A vocabulary in SentencePiece's style, with a pipeline that the class replaces.
fn pieces(mut config: Value) -> [Tokenizer; 2] {
    let tokens = "<unk> <s> </s> ▁ h i o k ▁h ▁hi ▁o ▁ok <0x0A> <0xE2> <0xC3> <0xA9>".split(' ');
    let vocab: serde_json::Map<_, _> = tokens.zip(0..).map(|(token, id)| (token.into(), json!(id))).collect();
    let replace = json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " });
    let decoders = json!([replace, { "type": "ByteFallback" }, { "type": "Fuse" }, { "type": "Strip", "content": " ", "start": 1, "stop": 0 }]);
    let file = json!({
        "added_tokens": [],
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "type": "BPE", "vocab": vocab, "merges": ["▁ h", "▁h i", "▁ o", "▁o k"] },
    });
    let folder = tempfile::tempdir().unwrap();
    config["tokenizer_class"] = json!("LlamaTokenizerFast");
    fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
    read_and_saved(&folder)
}

#[track_caller]
fn assert_ids(tokenizers: [Tokenizer; 2], text: &str, want: &[u32]) {
    assert_eq!(tokenizers.map(|tokenizer| tokenizer.encode(text).unwrap()), [want; 2]);
}

fn streamed(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let mut stream = tokenizer.stream();
    ids.iter().map(|&id| stream.push(id).unwrap()).collect::<String>() + &stream.finish().unwrap()
}

#[test]
fn texts_are_cut_and_padded_on_the_side_that_the_config_names() {
    for tokenizer in bert(json!({ "truncation_side": "left", "padding_side": "left" })) {
        let tokens = tokenizer.truncate_to(4).encode_batch(&["hello dog fox", "dog"]).unwrap();
        assert_eq!(rows(&tokens.ids), [[2, 7, 8, 3], [0, 2, 7, 3]]);
        assert_eq!(rows(&tokens.mask.unwrap().cast(DType::I64)), [[1, 1, 1, 1], [0, 1, 1, 1]]);
    }
}

#[test]
fn the_longer_text_of_a_pair_keeps_the_odd_token() {
    let [tokenizer, _] = bert(json!({}));
    let pairs = [("dog ".repeat(20), "fox ".repeat(10))];
    assert_eq!(rows(&tokenizer.truncate_to(6).encode_pairs(&pairs).unwrap().ids), [[2, 7, 7, 3, 8, 3]]);
}

#[test]
fn added_tokens_come_from_the_config_or_else_from_their_own_file() {
    let listed = json!({ "21": { "content": "<new>", "special": false, "normalized": false } });
    assert_ids(bert(json!({ "added_tokens_decoder": listed })), "dog<new>", &[2, 7, 21, 3]);
    assert_ids(bert(json!({ "additional_special_tokens": ["<a>", "<b>"] })), "<b><a>", &[2, 22, 21, 3]);
    let folder = copy_of("bert");
    fs::write(folder.path().join("added_tokens.json"), r#"{ "<a>": 22, "<b>": 21 }"#).unwrap();
    assert_ids(read_and_saved(&folder), "<A><b>", &[2, 22, 21, 3]);
}

#[test]
fn add_prefix_space_and_legacy_say_where_a_space_is_added() {
    assert_ids(pieces(json!({})), "hi</s>ok", &[9, 2, 6, 7]);
    assert_ids(pieces(json!({ "legacy": true })), "hi</s>ok", &[9, 2, 11]);
    assert_ids(pieces(json!({ "add_prefix_space": false })), "hi</s>ok", &[4, 5, 2, 6, 7]);

    let spaced = Tokenizer::from_pretrained(fixture("llama")).unwrap().encode(" the").unwrap();
    let folder = edited("llama", CONFIG, json!({ "tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true }));
    assert_ids(read_and_saved(&folder), "the", &spaced);
}

#[test]
fn split_special_tokens_reads_them_as_text() {
    assert_ids(bert(json!({ "split_special_tokens": true })), "[SEP]", &[2, 1, 1, 1, 3]);
}

#[test]
fn the_normaliser_follows_the_config() {
    assert_ids(bert(json!({ "do_lower_case": false })), "Dog dóg", &[2, 1, 1, 3]);
    assert_ids(bert(json!({ "do_lower_case": false, "strip_accents": true })), "Dog dóg", &[2, 1, 7, 3]);
    assert_ids(bert(json!({ "tokenize_chinese_chars": false })), "日本", &[2, 1, 3]);
}

#[test]
fn spaces_are_cleaned_up_in_a_text_and_in_a_stream() {
    let listed = json!({ "21": { "content": "'" }, "22": { "content": "n" }, "23": { "content": "t" } });
    for tokenizer in bert(json!({ "clean_up_tokenization_spaces": true, "added_tokens_decoder": listed })) {
        let ids = [7, 21, 8, 22, 21, 23, 21];
        assert_eq!(tokenizer.decode(&ids).unwrap(), "dog'foxn't '");
        assert_eq!(streamed(&tokenizer, &ids), "dog'foxn't '");
    }
}

#[test]
fn a_new_pad_token_joins_the_vocabulary() {
    for tokenizer in read_and_saved(&edited("llama", CONFIG, json!({ "pad_token": "<pad>" }))) {
        assert_eq!(rows(&tokenizer.encode_batch(&["a<pad>", "a"]).unwrap().ids), [[66, 300], [66, 300]]);
    }
}

#[test]
fn a_class_has_special_tokens_of_its_own_unless_they_are_null() {
    assert_eq!(pieces(json!({})).map(|tokenizer| tokenizer.eos_id()), [Some(2); 2]);
    assert_eq!(pieces(json!({ "eos_token": null })).map(|tokenizer| tokenizer.eos_id()), [None; 2]);

    // GPT-2's own folder names no class, only a type of model.
    let folder = edited("llama", "config.json", json!({ "model_type": "gpt2" }));
    fs::remove_file(folder.path().join(CONFIG)).unwrap();
    assert_eq!(read_and_saved(&folder).map(|tokenizer| tokenizer.eos_id()), [Some(300); 2]);
}

#[test]
fn the_special_tokens_map_wins_unless_the_config_lists_added_tokens() {
    for (changes, want) in [(json!({}), 0), (json!({ "added_tokens_decoder": {} }), 1)] {
        let folder = edited("llama", CONFIG, changes);
        fs::write(folder.path().join("special_tokens_map.json"), r#"{ "eos_token": { "content": "<s>" } }"#).unwrap();
        assert_eq!(read_and_saved(&folder).map(|tokenizer| tokenizer.eos_id()), [Some(want); 2]);
    }
}

#[test]
fn pairs_have_type_ids_only_if_the_model_takes_them() {
    for tokenizer in bert(json!({ "model_input_names": ["input_ids", "attention_mask"] })) {
        assert!(tokenizer.encode_pairs(&[("dog", "fox")]).unwrap().type_ids.is_none());
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_and_unknown_ones_are_not() {
    let read = |changes| Tokenizer::from_pretrained(edited("bert", CONFIG, changes).path());
    assert_refused(read(json!({ "tokenizer_class": "BertJapaneseTokenizer" })), &[CONFIG, "PreTrainedTokenizerFast"]);
    assert_refused(read(json!({ "tokenizer_class": "GPT2Tokenizer" })), &["tokenizer.json", "BPE"]);
    for (key, value) in
        [("truncation_side", json!("up")), ("fast_tokenizer_files", json!(["a"])), ("pad_token", json!(3))]
    {
        assert_refused(read(json!({ key: value })), &[CONFIG, key]);
    }
    assert_ids(bert(json!({ "never_split": ["a"], "some_new_key": true, "add_eos_token": true })), "dog", &[2, 7, 3]);
}

#[test]
fn a_stream_replaces_a_stray_byte_and_goes_on() {
    let [tokenizer, _] = pieces(json!({}));
    assert_eq!(streamed(&tokenizer, &[9, 12, 13, 11]), "hi\n\u{fffd} ok");
    assert_eq!(streamed(&tokenizer, &[9, 12, 13]), "hi\n\u{fffd}");
    assert_eq!(streamed(&tokenizer, &[1, 3, 9, 2, 14, 15, 12, 11]), " hié\n ok");
}
