//! Save lists, bullet's state files, and integer inference.

use std::fs;
use std::path::Path;

use sintered::prelude::*;
use sintered_nnue::chess::Chess768;
use sintered_nnue::export::Number::{I8, I16, I32};
use sintered_nnue::export::{IntegerNetwork, Quantisation, SaveList, Saved, Weights, load_optimizer, load_weights};
use sintered_nnue::{Architecture, BulletOptimizer, Encoder, FeatureLayer, Output, Trainer};

use crate::mutations::mutate;
use crate::support::{POSITIONS, assert_fails, listing};

#[derive(Module)]
struct Loose {
    l0w: Param,
    l0f: Option<Param>,
}

fn weights<const N: usize>(values: [f32; N], shared: Option<f32>) -> Weights {
    let column = |values: &[f32]| Param::new(Tensor::from_slice(values, [values.len(), 1]));
    Weights::of(&Loose { l0w: column(&values), l0f: shared.map(|shared| column(&[shared])) })
}

#[test]
fn quantising_never_wraps_round() {
    let entry = || Saved::tensor("l0w").quantise(I8, 64);
    let stored = |entry, weights: &Weights| {
        SaveList::new([entry]).quantised(weights).map(|bytes| Vec::from_iter(bytes[..5].iter().map(|&byte| byte as i8)))
    };
    let fitting = weights([1.98, -2.0, 0.01, -0.01, 0.7], None);
    assert_eq!(stored(entry().round(true), &fitting).unwrap(), [127, -128, 1, -1, 45]);
    assert_eq!(stored(entry(), &fitting).unwrap(), [126, -128, 0, 0, 44]);

    let over = weights([0.0, 2.0, -3.0, 0.0, 0.0], None);
    assert_fails(
        stored(entry(), &over),
        "cannot export `l0w`: its element 1 is 2, which times 64 is 128, outside the range of i8",
    );
    assert_eq!(stored(entry().saturate(true), &over).unwrap(), [0, 127, -128, 0, 0]);
    assert_fails(stored(entry().saturate(true), &weights([f32::NAN], None)), "`l0w`: its element 0 is NaN");

    let (parts, folder) = (weights([0.0, 1.5], Some(0.75)), tempfile::tempdir().unwrap());
    assert_fails(
        SaveList::new([entry().fold_factoriser()]).write(&parts, folder.path().join("net")),
        "`l0w`: its element 1 is 2.25, which times 64 is 144",
    );
    assert!(listing(&folder).is_empty());
    assert_fails(stored(entry(), &parts), "cannot export `l0w` without its factoriser");
    assert_fails(stored(entry().fold_factoriser(), &fitting), "`l0w`: it has no factoriser");
    assert_fails(stored(Saved::tensor("l1w"), &fitting), "no tensor `l1w`; it has l0w");
}

#[derive(Module)]
struct Dense {
    l1: Linear,
}

/// The weight from input `i` to output `o` is `10 * i + o + 1`.
fn dense() -> Dense {
    let weight = Param::new(Tensor::new([[1.0f32, 11.0, 21.0], [2.0, 12.0, 22.0]]));
    Dense { l1: Linear::new(3, 2).with_weight(weight).with_bias(Param::new(Tensor::new([0.5f32, -0.5]))) }
}

fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

#[test]
fn files_have_bullets_order_and_padding() {
    let list = SaveList::new([
        Saved::bytes(*b"NN"),
        Saved::tensor("l1w").transpose().quantise(I8, 2),
        Saved::tensor("l1b").quantise(I16, 3).round(true),
        Saved::tensor("l1b").transform(|bias, weights| Ok(bias * weights.get("l1w")?.max())).quantise(I32, 1),
        Saved::tensor("l1b"),
    ]);
    let (folder, bias) = (tempfile::tempdir().unwrap(), floats(&[0.5, -0.5]));
    list.write(&Weights::of(&dense()), &folder).unwrap();
    let integers = [2, 22, 42, 4, 24, 44, 2, 0, 254, 255, 11, 0, 0, 0, 245, 255, 255, 255];
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert_eq!(read("quantised.bin"), [&b"NN"[..], &integers, &bias, &b"bullet".repeat(6)].concat());
    assert_eq!(read("raw.bin"), [floats(&[1.0, 2.0, 11.0, 12.0, 21.0, 22.0]), bias.repeat(3)].concat());
    let layout: serde_json::Value = serde_json::from_slice(&read("quantised.json")).unwrap();
    let first =
        serde_json::json!({"name": "l1w", "offset": 2, "type": "i8", "shape": [2, 3], "scale": 2, "transposed": true});
    assert_eq!((&layout["tensors"][0], &layout["bytes"]), (&first, &64.into()));

    let fresh = Dense { l1: Linear::new(3, 2) };
    list.load_raw(folder.path().join("raw.bin"), &fresh).unwrap();
    assert_eq!(fresh.l1.weight().tensor().to_vec::<f32>(), [1.0, 11.0, 21.0, 2.0, 12.0, 22.0]);
    assert_fails(list.load_raw(folder.path().join("raw.bin"), &Dense { l1: Linear::new(4, 2) }), "it has 48 bytes");
}

#[test]
fn bullets_state_is_imported_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let state = folder.path().join("optimiser_state");
    let file = |factor: f32| {
        let tensor = |name: &str, values: &[f32]| {
            [name.as_bytes(), b"\n", &(values.len() as u64).to_le_bytes(), &floats(values)].concat()
        };
        [tensor("l1b", &[0.5, -0.5]), tensor("l1w", &[1.0, 2.0, 11.0, 12.0, 21.0, 22.0].map(|w| factor * w))].concat()
    };
    fs::create_dir(&state).unwrap();
    for (name, factor) in [("weights", 1.0), ("momentum", 2.0), ("velocity", 3.0), ("slow", 4.0)] {
        fs::write(state.join(name).with_extension("bin"), file(factor)).unwrap();
    }
    fs::write(state.join("step.txt"), "l1w,17\r\nl1b,17\r\n").unwrap();

    let net = Dense { l1: Linear::new(3, 2) };
    let (optimizer, before) = (BulletOptimizer::ranger(&net), net.l1.bias().unwrap().tensor().to_vec::<f32>());
    for length in 0..file(1.0).len() {
        fs::write(folder.path().join("cut.bin"), &file(1.0)[..length]).unwrap();
        assert_fails(load_weights(folder.path().join("cut.bin"), &net), "cut.bin: ");
    }
    assert_eq!(net.l1.bias().unwrap().tensor().to_vec::<f32>(), before);
    assert_fails(load_weights(&folder, &Dense { l1: Linear::new(4, 2) }), "`l1w` has 6 values, but 8 are needed");

    load_weights(&folder, &net).and_then(|()| load_optimizer(&state, &net, &optimizer)).unwrap();
    let (want, held) = (dense().l1.weight().tensor(), optimizer.state_dict());
    assert_eq!(net.l1.weight().tensor().to_vec::<f32>(), want.to_vec::<f32>());
    for (moment, factor) in [("exp_avg", 2.0), ("exp_avg_sq", 3.0), ("slow", 4.0)] {
        assert_eq!(
            held[&format!("groups.1.state.l1.weight.{moment}")].to_vec::<f32>(),
            (&want * factor).to_vec::<f32>()
        );
    }
    assert_eq!(held["groups.1.state.l1.weight.step"].item(), 17.0);
}

#[test]
fn a_folded_factoriser_gives_the_accumulators_that_training_saw() {
    let batch = Encoder::new(Chess768).batch(&POSITIONS[..20], 0.0).unwrap();
    let by_kind = |feature| (feature < 700).then_some(feature / 64);
    for layer in [FeatureLayer::new(768, 4).factorised(64), FeatureLayer::new(768, 4).factorised_by(11, by_kind)] {
        let layers = std::collections::BTreeMap::from([("l0".to_owned(), layer)]);
        Init::normal(0.0, 1.0).apply(layers.parameters().get("l0.factoriser").unwrap());
        let weights = Weights::of(&layers);
        let bytes = SaveList::new([Saved::tensor("l0w").fold_factoriser()]).quantised(&weights).unwrap();
        let table =
            Tensor::from_vec(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(), [768, 4]);
        assert!((layers["l0"].forward(&batch.mover) - batch.mover.matmul(&table)).abs().max().item() < 1e-5);

        let (added, shared) = (table - weights.get("l0w").unwrap(), weights.get("l0f").unwrap());
        let (row, last) = if shared.size(0) == 64 { (130 % 64, 1.0) } else { (130 / 64, 0.0) };
        assert!((added.narrow(0, 130, 1) - shared.narrow(0, row, 1)).abs().max().item() < 1e-6);
        assert_eq!(added.narrow(0, 767, 1).abs().max().sign().item(), last);
    }
}

#[test]
fn integer_inference_follows_the_trained_float_network() {
    let kings =
        format!("king_buckets = {:?}\nmirrored = true\nfactoriser = true\n", Vec::from_iter((0..32).map(|i| i % 3)));
    let cases = [
        (String::new(), "(768 -> 16)x2 -> 1"),
        ("activation = 'crelu'\nperspectives = 1\nscale = 200".into(), "768 -> 16 -> 1"),
        (kings.clone() + "output_buckets = 8", "(768x3hm -> 16)x2 -> 1x8"),
        ("activation = 'pairwise'".into(), "(768 -> 16)x2 -> 1"),
        (
            kings + "activation = 'pairwise'\noutput_buckets = 4\nlayers = [8, 6]",
            "(768x3hm -> 16)x2 -> (8 -> 6 -> 1)x4",
        ),
    ];
    for (keys, shown) in cases {
        manual_seed(0);
        let (architecture, folder): (Architecture, _) =
            (toml::from_str(&format!("hidden = 16\n{keys}")).unwrap(), tempfile::tempdir().unwrap());
        let net = architecture.build().unwrap();
        let output = Output::new(&folder, "net").save_list(Quantisation::default().save_list(&architecture));
        let (optimizer, encoder) = (BulletOptimizer::adamw(&net), architecture.encoder().unwrap());
        let trainer =
            Trainer::new(&net, &optimizer, encoder).superbatches(1).batches_per_superbatch(100).batch_size(128);
        trainer.lr(0.003).wdl(0.0).output(output).quiet(true).fit(&POSITIONS.clone().into()).unwrap();

        let integers = IntegerNetwork::load(folder.path().join("net-1")).unwrap();
        let error = integers.compare(&net, &POSITIONS).unwrap();
        let size = POSITIONS.iter().map(|position| f64::from(integers.evaluate(position).unwrap().abs())).sum::<f64>()
            / POSITIONS.len() as f64;
        assert!(size > 100.0 && error.mean < 0.04 * size && error.overflows == 0, "{architecture}: {error}, of {size}");
        assert_eq!(architecture.to_string(), shown);
    }
}

#[test]
fn what_would_overflow_in_an_engine_is_reported() {
    let (architecture, folder): (Architecture, _) =
        (toml::from_str("hidden = 200").unwrap(), tempfile::tempdir().unwrap());
    for (value, cause) in [(1.9, "which overflows i32"), (5.0, "which overflows i16")] {
        let net = architecture.build().unwrap();
        net.parameters()
            .iter()
            .for_each(|(name, param)| Init::constant(if name == "l0.weight" { value } else { 1.9 }).apply(param));
        Quantisation::default().save_list(&architecture).overwrite(&Weights::of(&net), &folder).unwrap();
        let integers = IntegerNetwork::load(&folder).unwrap();
        assert_fails(integers.evaluate(&POSITIONS[0]), cause);
        assert_eq!(integers.compare(&net, &POSITIONS[..3]).unwrap().overflows, 3);
    }
}

#[test]
fn a_damaged_or_newer_layout_is_an_error() {
    let (fixture, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1/net-1"), tempfile::tempdir().unwrap());
    let (json, mut random) = (fs::read_to_string(fixture.join("quantised.json")).unwrap(), fastrand::Rng::with_seed(0));
    fs::copy(fixture.join("quantised.bin"), folder.path().join("quantised.bin")).unwrap();
    let load = |json: &[u8]| {
        fs::write(folder.path().join("quantised.json"), json).map(|()| IntegerNetwork::load(&folder)).unwrap()
    };
    assert_fails(
        load(json.replace("\"version\": 1", "\"version\": 2").as_bytes()),
        "version 2, but this Sintered reads up to 1",
    );
    assert_fails(
        load(json.replace("\"hidden\": 2", "\"hidden\": 3").as_bytes()),
        "`l0w` has shape [768, 2], but the network needs [768, 3]",
    );
    assert_fails(load(json.replace("\"offset\": 0", "\"offset\": 999").as_bytes()), "`l0w` runs past the end");
    for _ in 0..500 {
        let mut damaged = json.clone().into_bytes();
        mutate(&mut damaged, &mut random);
        match load(&damaged) {
            Ok(integers) => _ = integers.evaluate(&POSITIONS[0]),
            Err(error) => assert!(error.to_string().contains("quantised."), "{error}"),
        }
    }
}
