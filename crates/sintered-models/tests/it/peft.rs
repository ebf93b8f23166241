//! The files of an adapter mean the same to PEFT and to us.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use sintered::io::TensorFile;
use sintered_models::prelude::*;
use tempfile::TempDir;

use crate::fixtures::*;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const TABLE: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// Its head is tied to its table.
fn llama() -> Llama {
    Llama::from_pretrained(fixture("llama")).unwrap()
}

fn weights_in(folder: impl AsRef<Path>) -> BTreeMap<String, Tensor> {
    let tensors = TensorFile::read(folder.as_ref().join(WEIGHTS)).unwrap().tensors;
    tensors.into_iter().map(|(name, tensor)| (name.replace("base_model.model.", ""), tensor)).collect()
}

fn saved(lora: &Lora) -> (TempDir, Value) {
    let folder = tempfile::tempdir().unwrap();
    lora.save_pretrained(&folder).unwrap();
    let config = read_json(folder.path().join(CONFIG));
    (folder, config)
}

fn shake(lora: &Lora) {
    manual_seed(0);
    for (_, param) in lora.parameters() {
        param.set(param.tensor() + param.tensor().randn_like() * 0.2);
    }
}

/// The stored adapter, which also saves these modules of the Llama, each with its weight times a factor.
fn adapter_saving(modules: &[(&str, f64)]) -> TempDir {
    let names: Vec<_> = modules.iter().map(|(name, _)| *name).chain(["model.norm"]).collect();
    let folder = edited("adapter", CONFIG, json!({ "modules_to_save": names }));
    let mut file = TensorFile::read(folder.path().join(WEIGHTS)).unwrap();
    let table = llama().state_dict()["lm_head.weight"].cast(DType::F32);
    file.tensors.extend(modules.iter().map(|(name, by)| (format!("base_model.model.{name}.weight"), &table * *by)));
    file.write(folder.path().join(WEIGHTS)).unwrap();
    folder
}

/// The logits of the stored adapter on a Llama whose table and head are apart, and each multiplied by a factor.
fn logits_with(table: f64, head: f64) -> Tensor {
    let folder = with_weights("llama", |tensors| {
        let weight = tensors["model.embed_tokens.weight"].cast(DType::F32);
        tensors.extend([(format!("{TABLE}.weight"), &weight * table), (format!("{HEAD}.weight"), &weight * head)]);
    });
    edit(&folder, "config.json", json!({ "tie_word_embeddings": false }), &[]);
    let model = Llama::from_pretrained(&folder).unwrap();
    Lora::from_pretrained(&model, fixture("adapter")).unwrap();
    model.forward(&expected("adapter")["ids"])
}

#[test]
fn a_saved_module_is_untied_from_the_one_that_shared_its_weight() {
    let ids = &expected("adapter")["ids"];
    let cases: [(&[_], _); 3] = [
        (&[(TABLE, 1.3)], logits_with(1.3, 1.0)),
        (&[(HEAD, 0.7)], logits_with(1.0, 0.7)),
        (&[(TABLE, 1.3), (HEAD, 0.7)], logits_with(1.3, 0.7)),
    ];
    for (modules, want) in cases {
        let model = llama();
        let forward = compile(|ids: &Tensor| no_grad(|| model.forward(ids)));
        assert!(error(&forward.call(ids), &want) > 0.1);
        let lora = Lora::from_pretrained(&model, adapter_saving(modules).path()).unwrap();
        assert_close(&model.forward(ids), &want);
        assert_close(&forward.call(ids), &want);

        let merged = tempfile::tempdir().unwrap();
        lora.merge(&model).unwrap();
        model.save_pretrained(&merged).unwrap();
        assert_eq!(read_json(merged.path().join("config.json"))["tie_word_embeddings"], false);
        assert_close(&Llama::from_pretrained(&merged).unwrap().forward(ids), &model.forward(ids));
    }
}

#[test]
fn training_one_of_two_tied_modules_leaves_the_other_as_it_was() {
    let (before, ids) = (llama().state_dict(), &expected("adapter")["ids"]);
    for (trained, other) in [(TABLE, "lm_head.weight"), (HEAD, "model.embed_tokens.weight")] {
        let (model, fresh) = (llama(), llama());
        let lora = LoraConfig::new(2).also_train([trained]).attach(&model).unwrap();
        shake(&lora);
        assert_eq!(model.state_dict()[other].to_bytes(), before[other].to_bytes());
        Lora::from_pretrained(&fresh, saved(&lora).0.path()).unwrap();
        assert_close(&fresh.forward(ids), &model.forward(ids));
    }
}

#[test]
fn a_tie_stays_where_the_adapter_asks_for_it() {
    let (folder, model) = (adapter_saving(&[(TABLE, 1.3), (HEAD, 1.3)]), llama());
    edit(&folder, CONFIG, json!({ "ensure_weight_tying": true, "modules_to_save": [TABLE, "model.norm"] }), &[]);
    let lora = Lora::from_pretrained(&model, &folder).unwrap();
    assert_close(&model.forward(&expected("adapter")["ids"]), &logits_with(1.3, 1.3));
    assert!(model.parameters().get("lm_head.weight").is_none());
    let (again, config) = saved(&lora);
    assert_eq!(config["ensure_weight_tying"], true);
    assert!(weights_in(again).contains_key("lm_head.weight"));
}

#[test]
fn tied_modules_can_be_trained_as_one() {
    let (model, fresh, ids) = (llama(), llama(), &expected("adapter")["ids"]);
    let lora = LoraConfig::new(2).also_train([HEAD]).ensure_weight_tying(true).attach(&model).unwrap();
    shake(&lora);
    Lora::from_pretrained(&fresh, saved(&lora).0.path()).unwrap();
    assert_close(&fresh.forward(ids), &model.forward(ids));
    assert!([model, fresh].iter().all(|model| model.parameters().get("lm_head.weight").is_none()));
}

/// Version 0.1.0 wrote the fixture, from `also_train(["wte", "0.attn.c_proj"])` with random changes.
#[test]
fn adapters_of_the_first_release_keep_their_meaning() {
    let (folder, want) = (fixture("adapter-0.1"), expected("adapter-0.1"));
    let (model, fresh) =
        (Gpt2::from_pretrained(fixture("gpt2")).unwrap(), Gpt2::from_pretrained(fixture("gpt2")).unwrap());
    let lora = Lora::from_pretrained(&model, folder).unwrap();
    assert_close(&model.forward(&want["ids"]), &want["logits"]);
    Lora::from_pretrained(&fresh, saved(&lora).0.path()).unwrap();
    assert_close(&fresh.forward(&want["ids"]), &want["logits"]);
}

#[test]
fn a_refused_adapter_unties_nothing() {
    let (folder, model) = (adapter_saving(&[(TABLE, 1.3), (HEAD, 0.7)]), llama());
    edit(&folder, CONFIG, json!({ "r": 4 }), &[]);
    assert_refused(Lora::from_pretrained(&model, &folder), &["shape"]);
    assert!(model.parameters().get("lm_head.weight").is_none());
    assert_eq!(model.state_dict()["lm_head.weight"].to_bytes(), llama().state_dict()["lm_head.weight"].to_bytes());
}

#[test]
fn an_adapter_names_its_task_and_its_base_model() {
    let adapters = [
        ("llama", "CAUSAL_LM", LoraConfig::new(2).attach(&llama())),
        ("gpt2", "CAUSAL_LM", LoraConfig::new(2).attach(&CausalLm::from_pretrained(fixture("gpt2")).unwrap())),
        ("bert", "FEATURE_EXTRACTION", LoraConfig::new(2).attach(&Bert::from_pretrained(fixture("bert")).unwrap())),
        ("bert", "SEQ_CLS", LoraConfig::new(2).targets(["query"]).attach(&classifier())),
    ];
    for (name, task, lora) in adapters {
        let config = saved(&lora.unwrap()).1;
        assert_eq!((&config["task_type"], &config["base_model_name_or_path"]), (&json!(task), &json!(fixture(name))));
    }
}

/// Its head is new, and another each time.
fn classifier() -> BertClassifier {
    let model = BertClassifier::new(Bert::from_pretrained(fixture("bert")).unwrap(), ["a", "b"]);
    model.eval();
    model
}

#[test]
fn a_new_head_is_saved_with_its_adapter_though_it_is_frozen() {
    let ids = Tensor::new([[2i64, 7, 9, 3]]);
    for config in [LoraConfig::new(2), LoraConfig::new(2).targets(["query"])] {
        let model = classifier();
        let lora = config.attach(&model).unwrap();
        shake(&lora);
        let before = saved(&lora).0;
        lora.merge(&model).unwrap();
        for folder in [before, saved(&lora).0] {
            let fresh = classifier();
            Lora::from_pretrained(&fresh, &folder).unwrap();
            assert_close(&fresh.forward(&ids), &model.forward(&ids));
        }
    }
}

#[test]
fn an_adapter_for_tokens_is_not_taken_for_one_of_texts() {
    let lora = LoraConfig::new(2).targets(["query"]).also_train(["classifier"]).attach(&classifier()).unwrap();
    let folder = saved(&lora).0;
    edit(&folder, CONFIG, json!({ "task_type": "TOKEN_CLS" }), &[]);
    assert_refused(Lora::from_pretrained(&classifier(), &folder), &["TOKEN_CLS"]);
}

#[test]
fn whole_layers_of_gpt2_are_saved_in_its_layout() {
    let (model, name) = (Gpt2::from_pretrained(fixture("gpt2")).unwrap(), "transformer.h.0.attn.c_proj.weight");
    let lora = LoraConfig::new(2).targets(["c_attn"]).also_train(["attn.c_proj"]).attach(&model).unwrap();
    let (folder, base) = (saved(&lora).0, TensorFile::read(fixture("gpt2/model.safetensors")).unwrap().tensors);
    assert_close(&weights_in(&folder)[name], &base[name]);
    let fresh = Gpt2::from_pretrained(fixture("gpt2")).unwrap();
    Lora::from_pretrained(&fresh, &folder).unwrap();
    assert_close(&fresh.forward(&expected("gpt2")["ids"]), &expected("gpt2")["logits"]);
}

#[test]
fn the_statistics_of_a_saved_norm_go_with_it() {
    let resnet = || ResNet::from_pretrained(fixture("timm-resnet")).unwrap();
    let (model, fresh) = (resnet(), resnet());
    let lora = LoraConfig::new(2).also_train(["layer4.0.bn2"]).attach(&model).unwrap();
    model.train();
    drop(model.forward(&expected("timm-resnet")["images"]));
    Lora::from_pretrained(&fresh, saved(&lora).0.path()).unwrap();
    let name = "layer4.0.bn2.running_mean";
    assert_close(&fresh.state_dict()[name], &model.state_dict()[name]);
}

#[test]
fn adapters_that_the_config_leaves_out_are_refused() {
    let load = |changes| Lora::from_pretrained(&llama(), edited("adapter", CONFIG, changes).path());
    let narrower = [
        ("target_modules", json!(["q_proj"])),
        ("target_modules", json!(".*q_proj")),
        ("exclude_modules", json!(["down_proj"])),
        ("layers_to_transform", json!(0)),
    ];
    for (key, value) in narrower {
        assert_refused(load(json!({ key: value })), &[key]);
    }
    load(json!({ "target_modules": "(?!.*vision).*(q|down)_proj", "exclude_modules": ".*k_proj" })).unwrap();
    load(json!({ "layers_to_transform": [0, 1], "layers_pattern": "layers" })).unwrap();
}

#[test]
fn an_unknown_key_is_refused_only_if_it_may_be_a_variant() {
    let load = |changes| Lora::from_pretrained(&llama(), edited("adapter", CONFIG, changes).path());
    load(json!({ "remarks": "checked", "epochs": 3 })).unwrap();
    assert_refused(load(json!({ "use_mora": true })), &["use_mora"]);
    assert_refused(load(json!({ "scaling": "log", "peft_version": "0.100.0" })), &["scaling"]);
}

#[test]
fn a_model_is_not_mistaken_for_itself_with_an_adapter_on_top() {
    let (model, ids) = (llama(), &expected("adapter")["ids"]);
    let (lora, both) = (Lora::from_pretrained(&model, fixture("adapter")).unwrap(), copy_of("llama"));
    lora.save_pretrained(&both).unwrap();
    assert_refused(Llama::from_pretrained(&both), &[CONFIG, "without_adapter"]);
    Lora::from_pretrained(&Llama::from_pretrained(Source::new(&both).without_adapter()).unwrap(), &both).unwrap();

    // `transformers` would add the adapter to the merged model once more.
    lora.merge(&model).unwrap();
    model.save_pretrained(&both).unwrap();
    // It would also round the merged weights to the `dtype` of the others.
    assert_eq!(read_json(both.path().join("config.json"))["dtype"], "float32");
    assert_close(&Llama::from_pretrained(&both).unwrap().forward(ids), &model.forward(ids));
    let fresh = llama();
    Lora::from_pretrained(&fresh, both.path().join("adapter")).unwrap();
    assert_close(&fresh.forward(ids), &expected("adapter")["logits"]);
}

fn transformers_resnet() -> (ResNet, Tensor) {
    let name = "transformers-resnet";
    (ResNet::from_pretrained(fixture(name)).unwrap(), expected(name)["images"].clone())
}

#[test]
fn an_adapter_of_a_transformers_resnet_has_that_librarys_names() {
    let ((model, images), (fresh, _)) = (transformers_resnet(), transformers_resnet());
    let lora = LoraConfig::new(2).also_train(["layer2.0.downsample"]).attach(&model).unwrap();
    shake(&lora);
    let (folder, config) = saved(&lora);
    let shortcut = |unit| format!("resnet.encoder.stages.1.layers.0.shortcut.{unit}");
    assert_eq!(config["target_modules"], json!(["classifier.1"]));
    assert_eq!(config["modules_to_save"], json!([shortcut("convolution"), shortcut("normalization")]));
    assert_eq!(config["auto_mapping"]["base_model_class"], "ResNetForImageClassification");
    let weights = weights_in(&folder);
    for name in ["classifier.1.lora_A.weight".into(), shortcut("convolution.weight"), shortcut("normalization.bias")] {
        assert!(weights.contains_key(&name), "{name} is not among {:?}", weights.keys());
    }

    // PEFT's own configs may name a module that holds several layers.
    edit(&folder, CONFIG, json!({ "modules_to_save": ["stages.1.layers.0.shortcut"] }), &[]);
    let loaded = Lora::from_pretrained(&fresh, &folder).unwrap();
    assert_eq!(loaded.parameters().numel(), lora.parameters().numel());
    assert_close(&fresh.forward(&images), &model.forward(&images));
}

#[test]
fn the_first_releases_adapter_of_a_transformers_resnet_loads_under_timms_names() {
    let ((model, images), (fresh, _)) = (transformers_resnet(), transformers_resnet());
    let lora = LoraConfig::new(2).also_train(["bn1"]).attach(&model).unwrap();
    shake(&lora);
    let (folder, mut file) = (copy_of("adapter-0.1"), TensorFile::default());
    file.tensors.extend(lora.state_dict().into_iter().map(|(name, x)| (format!("base_model.model.{name}"), x)));
    file.write(folder.path().join(WEIGHTS)).unwrap();
    let options =
        json!({ "r": 2, "lora_alpha": 8, "use_rslora": false, "target_modules": ["fc"], "modules_to_save": ["bn1"] });
    edit(&folder, CONFIG, options, &[]);
    Lora::from_pretrained(&fresh, &folder).unwrap();
    assert_close(&fresh.forward(&images), &model.forward(&images));
}

#[test]
fn a_new_head_of_a_resnet_is_saved_with_its_adapter() {
    for name in ["timm-resnet", "transformers-resnet"] {
        let resnet = || ResNet::from_pretrained(fixture(name)).unwrap().with_new_head(["cat", "dog"]);
        let (model, fresh, images) = (resnet(), resnet(), &expected(name)["images"]);
        let lora = LoraConfig::new(2).attach(&model).unwrap();
        shake(&lora);
        Lora::from_pretrained(&fresh, saved(&lora).0.path()).unwrap();
        assert_close(&fresh.forward(images), &model.forward(images));
    }
}
