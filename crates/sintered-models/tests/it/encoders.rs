//! BERT and ResNet against `transformers` and `timm`.

use sintered_models::prelude::*;

use crate::fixtures::*;

fn pairs() -> Tokens {
    let want = expected("bert");
    let tokens = Tokens::new(want["input_ids"].clone()).with_mask(want["attention_mask"].clone());
    tokens.with_type_ids(want["token_type_ids"].clone())
}

#[test]
fn bert_gives_the_states_and_logits_of_transformers() {
    let (model, want) = (BertClassifier::from_pretrained(fixture("bert")).unwrap(), expected("bert"));
    assert_eq!(model.labels(), ["no", "maybe", "yes"]);
    assert_close(&model.forward(pairs()), &want["logits"]);
    assert_close(&compile(|tokens: &Tokens| no_grad(|| model.forward(tokens))).call(&pairs()), &want["logits"]);
    let bert = Bert::from_pretrained(fixture("bert")).unwrap();
    assert_close(&Tensor::stack(&bert.hidden_states(pairs()), 0), &want["hidden"]);
}

#[test]
fn pooling_leaves_padding_out() {
    let hidden = Tensor::new([[[1.0f32, -4.0], [3.0, -2.0], [9.0, 9.0]]]);
    let whole = Tokens::new(Tensor::new([[1i64, 2, 0]]));
    let padded = whole.clone().with_mask(whole.ids.ne(0));
    for (pooling, want) in [(Pooling::First, [1.0, -4.0]), (Pooling::Mean, [2.0, -3.0]), (Pooling::Max, [3.0, -2.0])] {
        assert_eq!(pooling.apply(&hidden, &padded).to_vec::<f32>(), want);
        assert_eq!(pooling.apply(&hidden.narrow(1, 0, 2), &whole).to_vec::<f32>(), want);
    }
}

#[test]
fn an_old_masked_word_checkpoint_takes_a_fresh_head_that_learns_and_is_saved() {
    let old = with_weights("bert", |tensors| {
        tensors.retain(|name, _| !name.contains("pooler") && !name.contains("classifier"));
        let rename = |name: &str| name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
        *tensors = tensors.iter().map(|(name, x)| (rename(name), x.clone())).collect();
        tensors.insert("bert.embeddings.position_ids".into(), Tensor::arange(32).unsqueeze(0));
        tensors.insert("cls.predictions.bias".into(), Tensor::zeros([3]));
    });
    assert_refused(BertClassifier::from_pretrained(&old), &["no classifier", "BertClassifier::new"]);
    let bert = Bert::from_pretrained(&old).unwrap();
    assert_close(&bert.forward(pairs()), &expected("bert")["hidden"].select(0, 2));

    manual_seed(0);
    let (model, targets) = (BertClassifier::new(bert, ["a", "b"]), Tensor::new([1i64, 0]));
    let opt = AdamW::new(model.parameters(), 1e-2);
    for _ in 0..40 {
        opt.zero_grad();
        cross_entropy(&model.forward(pairs()), &targets).backward();
        opt.step();
    }
    model.save_pretrained(&old).unwrap();
    let again = BertClassifier::from_pretrained(&old).unwrap();
    assert_eq!(again.labels(), ["a", "b"]);
    assert!(cross_entropy(&again.forward(pairs()), &targets).item() < 0.1);
}

#[test]
fn resnets_give_the_logits_of_their_libraries_and_are_saved_in_their_names() {
    for name in ["timm-resnet", "transformers-resnet"] {
        let (model, want) = (ResNet::from_pretrained(fixture(name)).unwrap(), expected(name));
        assert_close(&model.forward(&want["images"]), &want["logits"]);
        assert_close(&compile(|x: &Tensor| no_grad(|| model.forward(x))).call(&want["images"]), &want["logits"]);
        let folder = tempfile::tempdir().unwrap();
        model.save_pretrained(&folder).unwrap();
        assert_same_weights(folder.path(), &fixture(name));

        let model = model.with_new_head(["cat", "dog"]);
        model.save_pretrained(&folder).unwrap();
        let again = ResNet::from_pretrained(&folder).unwrap();
        assert_eq!(again.labels(), ["cat", "dog"]);
        assert_close(&again.forward(&want["images"]), &model.forward(&want["images"]));
    }
}

#[test]
fn each_family_has_the_parameters_that_torchvision_lists() {
    let folder = tempfile::tempdir().unwrap();
    let counts = [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
        ("wide_resnet50_2", 68_883_240),
        ("wide_resnet101_2", 126_886_696),
        ("resnext50_32x4d", 25_028_904),
        ("resnext101_32x8d", 88_791_336),
        ("resnext101_64x4d", 83_455_272),
    ];
    for (name, count) in counts {
        std::fs::write(folder.path().join("config.json"), format!(r#"{{"architecture": "{name}"}}"#)).unwrap();
        let model = ResNet::from_config(&folder).unwrap();
        assert_eq!((model.parameters().numel(), &*model.labels()[1]), (count, "goldfish"), "{name}");
    }
}

#[cfg(feature = "image")]
#[test]
fn pictures_are_prepared_as_timm_prepares_them() {
    let (folder, want) = (fixture("timm-resnet"), &expected("timm-resnet")["prepared"]);
    let model = ResNet::from_pretrained(&folder).unwrap();
    let prepared = model.transform().apply(&sintered::data::read_image(folder.join("picture.png")).unwrap()).unwrap();
    let levels = (prepared - want).abs() * 0.224 * 255.0;
    assert!(levels.max().item() < 0.01, "{levels}");
    assert_eq!(model.training_transform().apply(&Tensor::rand([3, 50, 40])).unwrap().shape(), want.shape());
}
