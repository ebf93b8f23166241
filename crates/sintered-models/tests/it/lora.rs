//! LoRA against PEFT, and through training, merging and saving.

use serde_json::json;
use sintered_models::prelude::*;

use crate::fixtures::*;

fn llama(format: WeightFormat) -> Llama {
    Llama::from_pretrained(Source::new(fixture("llama")).weights(format)).unwrap()
}

#[test]
fn an_adapter_from_peft_gives_its_logits_and_is_saved_as_it_came() {
    let (model, want) = (llama(WeightFormat::F32), expected("adapter"));
    let forward = compile(|ids: &Tensor| no_grad(|| model.forward(ids)));
    assert!(error(&forward.call(&want["ids"]), &want["logits"]) > 0.1);
    let lora = Lora::from_pretrained(&model, fixture("adapter")).unwrap();
    assert_close(&forward.call(&want["ids"]), &want["logits"]);

    let folder = tempfile::tempdir().unwrap();
    assert_refused(model.save_pretrained(&folder), &["adapter", "merge"]);
    lora.save_pretrained(&folder).unwrap();
    let [ours, theirs] = [folder.path(), &fixture("adapter")].map(|folder| folder.join("adapter_model.safetensors"));
    assert_same_weights(&ours, &theirs);
    let [ours, theirs] = [ours, theirs].map(|path| read_json(path.with_file_name("adapter_config.json")));
    for (key, value) in ours.as_object().unwrap().iter().filter(|(key, _)| *key != "target_modules") {
        assert_eq!(value, &theirs[key], "{key}");
    }
    assert_eq!(ours["target_modules"], json!(["down_proj", "q_proj"]));

    lora.merge(&model).unwrap();
    assert_close(&forward.call(&want["ids"]), &want["logits"]);
    assert_refused(lora.merge(&model), &["not in that model"]);
    model.save_pretrained(&folder).unwrap();
}

#[test]
fn training_through_narrow_weights_changes_only_the_adapters() {
    let ids = &expected("llama")["ids"];
    for format in [WeightFormat::Stored, WeightFormat::Int8] {
        manual_seed(0);
        let model = llama(format);
        let before = model.loss(ids, ids).item();
        let lora = LoraConfig::new(4).attach(&model).unwrap();
        assert_eq!((lora.parameters().len(), model.loss(ids, ids).item()), (2 * 7 * 2, before));
        let opt = AdamW::new(model.parameters(), 2e-2);
        let step = compile(|ids: &Tensor| {
            opt.zero_grad();
            model.loss(ids, ids).backward();
            opt.step();
        });
        (0..40).for_each(|_| step.call(ids));
        assert!(model.loss(ids, ids).item() < before / 5.0);

        let (folder, other) = (tempfile::tempdir().unwrap(), llama(format));
        lora.save_pretrained(&folder).unwrap();
        Lora::from_pretrained(&other, &folder).unwrap();
        assert_close(&other.forward(ids), &model.forward(ids));
        lora.remove(&model).unwrap();
        assert_eq!(model.loss(ids, ids).item(), before);
    }
}

#[test]
fn one_layer_of_many_is_saved_under_its_whole_name() {
    let (model, folder) = (llama(WeightFormat::Stored), tempfile::tempdir().unwrap());
    LoraConfig::new(2).targets(["1.self_attn.v_proj"]).attach(&model).unwrap().save_pretrained(&folder).unwrap();
    let targets = &read_json(folder.path().join("adapter_config.json"))["target_modules"];
    assert_eq!(targets, &json!(["model.layers.1.self_attn.v_proj"]));
}

#[test]
fn what_cannot_be_done_is_refused_and_leaves_the_model_as_it_was() {
    let (model, want) = (llama(WeightFormat::Stored), expected("llama"));
    let load = |changes| Lora::from_pretrained(&model, edited("adapter", "adapter_config.json", changes).path());
    assert_refused(LoraConfig::new(2).targets(["q_proj", "proj"]).attach(&model), &["\"proj\"", "gate_proj"]);
    assert_refused(LoraConfig::new(2).also_train(["score"]).attach(&model), &["\"score\""]);
    assert_refused(load(json!({ "use_dora": true })), &["adapter_config.json", "use_dora"]);
    assert_refused(load(json!({ "alpha_pattern": { "q_proj": 2 } })), &["alpha_pattern"]);
    assert_refused(load(json!({ "init_lora_weights": "pissa" })), &["pissa"]);
    assert_refused(load(json!({ "peft_type": "IA3" })), &["IA3"]);
    assert_refused(load(json!({ "r": 4 })), &["adapter_model.safetensors", "shape"]);
    assert_close(&model.forward(&want["ids"]), &want["logits"]);
    assert!(model.parameters().iter().all(|(name, param)| !param.is_frozen() && !name.contains("lora")));

    let lora = LoraConfig::new(2).targets(["q_proj", "lm_head"]).attach(&model).unwrap();
    assert_refused(LoraConfig::new(2).attach(&model), &["already"]);
    assert_refused(lora.merge(&model), &["lm_head", "tied"]);
    lora.remove(&model).unwrap();
    let narrow = llama(WeightFormat::Int8);
    assert_refused(LoraConfig::new(2).attach(&narrow).unwrap().merge(&narrow), &["8-bit"]);
    assert_refused(
        Lora::from_pretrained(&Gpt2::from_pretrained(fixture("gpt2")).unwrap(), fixture("adapter")),
        &["down_proj"],
    );
}

#[test]
fn merging_into_16_bit_weights_keeps_a_small_adapter() {
    let (model, ids) = (llama(WeightFormat::BF16), &expected("adapter")["ids"]);
    let before = model.forward(ids);
    let lora = LoraConfig::new(2).attach(&model).unwrap();
    lora.parameters().iter().for_each(|(_, param)| param.set(Tensor::full(param.shape(), 0.003)));
    let learned = model.forward(ids) - &before;

    lora.merge(&model).unwrap();
    let folder = tempfile::tempdir().unwrap();
    model.save_pretrained(&folder).unwrap();
    // `transformers` rounds every weight to the dtype in the config. Version 4 reads the second key.
    let config = read_json(folder.path().join("config.json"));
    assert_eq!([&config["dtype"], &config["torch_dtype"]], ["float32"; 2]);
    let kept = Llama::from_pretrained(&folder).unwrap().forward(ids) - before;
    assert!((kept - &learned).norm().item() < 0.02 * learned.norm().item());

    // A model that computes in 16 bits goes on doing so.
    let narrow = Linear::new(4, 4);
    narrow.cast(DType::BF16);
    let narrow = Sequential::new().then(narrow);
    LoraConfig::new(2).attach(&narrow).unwrap().merge(&narrow).unwrap();
    assert_eq!(narrow.forward(&Tensor::ones([1, 4]).cast(DType::BF16)).dtype(), DType::BF16);
}
