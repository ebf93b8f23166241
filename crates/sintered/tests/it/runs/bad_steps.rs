//! Batches and state that are not finite.

use sintered::Precision;
use sintered::prelude::*;
use sintered::train::{Checkpoint, Metrics};

use super::{assert_says, bits, listing};

type Model = (Linear, BatchNorm1d);

fn model() -> Model {
    manual_seed(0);
    (Linear::new(3, 2), BatchNorm1d::new(2))
}

fn loss(model: &Model, x: &Tensor) -> Tensor {
    (model.1.forward(&model.0.forward(x)) - 1.0).square().mean()
}

fn statistics(model: &Model) -> Vec<(String, Vec<u8>)> {
    bits(&(model.1.running_mean(), model.1.running_var()))
}

fn batch(first: f32) -> Tensor {
    Tensor::new([[first, 2.0, 0.5], [0.0, -1.0, 1.0], [3.0, 1.0, -2.0]])
}

#[test]
fn a_skipped_step_leaves_batch_norms_statistics_as_they_were() {
    for (compiled, scaled) in [(false, false), (true, false), (false, true), (true, true)] {
        let (folder, model, scaler) = (tempfile::tempdir().unwrap(), model(), LossScaler::new());
        let opt = Sgd::new(model.parameters(), 0.1);
        let eager = |x: &Tensor| {
            opt.zero_grad();
            if scaled {
                scaler.scale(&loss(&model, x)).backward();
                scaler.step(&opt);
            } else {
                loss(&model, x).backward();
            }
        };
        let fused = compile(eager);
        let step = |x: Tensor| {
            if compiled {
                fused.call(&x)
            } else {
                eager(&x)
            }
            if !scaled && grads_are_finite(model.parameters()).item() != 0.0 {
                opt.step();
            }
        };
        step(batch(1.0));
        let before = statistics(&model);
        for bad in [f32::NAN, f32::INFINITY] {
            step(batch(bad));
            assert_eq!(statistics(&model), before, "{bad}, compiled: {compiled}, scaled: {scaled}");
        }
        step(batch(2.0));
        assert_ne!(statistics(&model), before);
        let saved = self::model();
        Checkpoint::read(Checkpoints::open(&folder).unwrap().save(4, &(&model,)).unwrap())
            .and_then(|checkpoint| checkpoint.load("0", &saved))
            .unwrap();
        assert!(evaluating(|| loss(&saved, &batch(1.0))).item().is_finite());
    }
}

#[test]
fn a_variance_that_overflows_is_left_out_too() {
    for (dtype, large) in [(DType::F32, 1e30f32), (DType::F16, 6e4)] {
        let norm = BatchNorm1d::new(1);
        norm.cast(dtype);
        norm.forward(&Tensor::new([[large], [0.0]]).cast(dtype));
        assert_eq!([norm.running_mean(), norm.running_var()].map(|kept| kept.unwrap().tensor().item()), [0.0, 1.0]);
    }
}

#[test]
fn statistics_that_were_loaded_as_nan_start_again_from_the_next_batch() {
    let norm = BatchNorm1d::new(1);
    let statistics = [norm.running_mean().unwrap(), norm.running_var().unwrap()];
    statistics.iter().for_each(|kept| kept.set(Tensor::new([f32::NAN])));
    norm.forward(&Tensor::new([[1.0f32], [5.0]]));
    assert_eq!(statistics.map(|kept| kept.tensor().item()), [3.0, 8.0]);
}

#[test]
fn the_trainer_keeps_a_bad_batch_out_of_the_statistics() {
    for eager in [false, true] {
        let model = model();
        let (opt, before) = (Sgd::new(model.parameters(), 0.1), statistics(&model));
        let loader = DataLoader::new(TensorDataset::new(batch(f32::NAN), ()).unwrap(), 3);
        let trainer = Trainer::new(&model, &opt, |batch: &Batch<_, ()>| loss(&model, &batch.inputs));
        assert_says(trainer.precision(Precision::F16).eager(eager).quiet(true).fit(&loader), &["the loss was NaN"]);
        assert_eq!(statistics(&model), before);
    }
}

#[test]
fn a_last_step_that_spoils_the_weights_is_an_error() {
    let model = Linear::new(3, 1);
    let opt = Sgd::new(model.parameters(), 0.1);
    let loader = DataLoader::new(TensorDataset::new(batch(1.0), ()).unwrap(), 3);
    let kinked = |batch: &Batch<Tensor, ()>| (model.forward(&batch.inputs) * 0.0).square().sum().sqrt();
    assert_says(Trainer::new(&model, &opt, kinked).quiet(true).fit(&loader), &["is NaN after step 1"]);
}

#[test]
fn buffers_and_moments_that_are_not_finite_replace_no_checkpoint() {
    let (folder, w, mean) =
        (tempfile::tempdir().unwrap(), Param::new(Tensor::ones([1])), Buffer::new(Tensor::ones([1])));
    let opt = Adam::new([&w], 0.1);
    let state = RunState::new().with("w", &w).with("opt", &opt).with("mean", &mean);
    let mut checkpoints = Checkpoints::open(&folder).unwrap().keep_last(1);
    checkpoints.save(1, &state).unwrap();

    mean.set(Tensor::new([f32::NAN]));
    assert_says(checkpoints.save(2, &state), &["\"mean\" is not finite after step 2"]);
    mean.set(Tensor::ones([1]));
    w.set_grad(Tensor::new([1e30f32]));
    opt.step();
    assert_says(checkpoints.save(2, &state), &["exp_avg_sq\" is not finite"]);
    assert_eq!(listing(&folder), ["lock", "step-000000001.safetensors"]);
}

#[test]
fn masks_bounds_and_records_of_scores_need_not_be_finite() {
    let folder = tempfile::tempdir().unwrap();
    for step in [1, 2] {
        let [mask, least] = [f32::NEG_INFINITY, f32::INFINITY].map(|edge| Buffer::new(Tensor::new([0.0, edge])));
        let (losses, metrics) = (Buffer::resizable(Tensor::new([f32::NAN])), Metrics::new());
        let state = (mask, least, losses, &metrics, Hyper::new(f64::NAN));
        let mut checkpoints = Checkpoints::open(&folder).unwrap();
        assert_eq!(checkpoints.resume(&state).unwrap().map_or(0, |resumed| resumed.step()), step - 1);
        metrics.update(&Outcome::new(Tensor::new(f32::NAN)), 1);
        checkpoints.save(step, &state).unwrap();
    }
}
