//! Schedules, optimisers, and the trainer.

use std::ops::ControlFlow;
use std::path::Path;

use sintered::prelude::*;
use sintered_nnue::chess::{Chess768, Position};
use sintered_nnue::export::Weights;
use sintered_nnue::formats::Format;
use sintered_nnue::{
    BulletOptimizer, Curve, Data, Encoder, FeatureLayer, Network, Output, PositionBatch, Status, Target,
};
use sintered_nnue::{Sample, Time, Trainer, Tuning, dense};

use crate::support::{FORMATS, POSITIONS, assert_fails, games, listing};

#[track_caller]
fn assert_close(got: &[f64], want: &[f64]) {
    assert!(
        got.len() == want.len() && got.iter().zip(want).all(|(a, b)| (a - b).abs() < 2e-6),
        "{got:?} is not {want:?}"
    );
}

#[test]
fn schedules_have_bullets_values() {
    let cases = [
        (Curve::drop(1.0, 0.1, 2), [1.0, 1.0, 0.1, 0.1, 0.1]),
        (Curve::step(1.0, 0.5, 2), [1.0, 1.0, 0.5, 0.5, 0.25]),
        (Curve::linear(1.0, 0.0).until(4), [0.75, 0.5, 0.25, 0.0, 0.0]),
        (Curve::cosine(1.0, 0.0).until(3), [0.75, 0.25, 0.0, 0.0, 0.0]),
        (Curve::exponential(32.0, 1.0), [16.0, 8.0, 4.0, 2.0, 1.0]),
        (Curve::ramp(0.0, 1.0), [0.0, 0.25, 0.5, 0.75, 1.0]),
        (Curve::ramp(0.0, 1.0).then(2, Curve::ramp(0.4, 0.2)), [0.0, 1.0, 0.4, 0.3, 0.2]),
        (Curve::constant(1.0).then(2, Curve::constant(1.0).warmup(4)), [1.0, 1.0, 0.25, 1.0, 1.0]),
    ];
    for (curve, want) in cases {
        assert_close(&[1, 2, 3, 4, 5].map(|superbatch| curve.at(Time { superbatch, batch: 0, last: 5 })), &want);
    }
    let first = |curve: Curve| [0, 1, 2, 3, 4].map(|batch| curve.at(Time { superbatch: 1, batch, last: 5 }));
    assert_close(&first(Curve::constant(12.0).warmup(4)), &[3.0, 4.0, 6.0, 12.0, 12.0]);
    assert_close(&first(Curve::constant(12.0).straight_warmup(4)), &[3.0, 6.0, 9.0, 12.0, 12.0]);
}

#[derive(Module)]
struct One {
    w: Param,
}

fn gradient(step: i32) -> f64 {
    0.3 * f64::from(step).sin() - 0.1
}

/// A weight after each of 14 steps at a rate of 0.05.
fn path<O: Optimizer>(start: f32, optimizer: impl FnOnce(&One) -> O) -> Vec<f64> {
    let one = One { w: Param::new(Tensor::new([start])) };
    let optimizer = optimizer(&one);
    optimizer.set_lr(0.05);
    let step = |step| {
        one.w.set_grad(Tensor::new([gradient(step) as f32]));
        optimizer.step();
        one.w.tensor().item()
    };
    (1..=14).map(step).collect()
}

#[test]
fn bullets_adamw_has_no_bias_correction_and_clips_last() {
    let (mut w, mut m, mut v) = (1.9f32.into(), 0.0, 0.0);
    let step = |step| {
        (m, v) = (0.9 * m + 0.1 * gradient(step), 0.999 * v + 0.001 * gradient(step).powi(2));
        w = f64::min(w * (1.0 - 0.05 * 0.01) - 0.05 * m / (f64::sqrt(v) + 1e-8), 1.98);
        w
    };
    let want: Vec<f64> = (1..=14).map(step).collect();
    assert!(want.contains(&1.98));
    assert_close(&path(1.9, BulletOptimizer::adamw), &want);
}

#[test]
fn bullets_ranger_scales_its_decay_and_starts_its_slow_weights_at_zero() {
    let (mut w, mut m, mut v, mut slow) = (1.0, 0.0, 0.0, 0.0);
    let step = |step| {
        (m, v) = (0.99 * m + 0.01 * gradient(step), 0.999 * v + 0.001 * gradient(step).powi(2));
        let fading = 0.999f64.powi(step);
        let n = 1999.0 - 2.0 * f64::from(step) * fading / (1.0 - fading);
        let rectified = ((1.0 - fading) * (n - 4.0) / 1995.0 * (n - 2.0) / n * 1999.0 / 1997.0).sqrt();
        let rate = 0.05 * if n > 5.0 { rectified } else { 1.0 } / (1.0 - 0.99f64.powi(step));
        w = w * (1.0 - rate * 0.01) - rate * m / if n > 5.0 { f64::sqrt(v) + 1e-8 } else { 1.0 };
        if step % 6 == 0 {
            slow = (slow + w) / 2.0;
            w = slow;
        }
        w
    };
    let want: Vec<f64> = (1..=14).map(step).collect();
    assert!(want[5] < 0.51 * want[4]);
    assert_close(&path(1.0, BulletOptimizer::ranger), &want);
}

#[test]
fn the_corrected_rules_are_those_of_the_general_optimisers() {
    assert_close(
        &path(0.5, |one| BulletOptimizer::adamw(one).corrected(true)),
        &path(0.5, |one| AdamW::new(one.parameters(), 0.0)),
    );
    let radam = |one: &One| RAdam::new(one.parameters(), 0.0).weight_decay(0.01).decoupled_weight_decay(true);
    assert_close(&path(0.5, |one| BulletOptimizer::radam(one).corrected(true)), &path(0.5, radam));
    let ranger = |one: &One| Ranger::new(one.parameters(), 0.0).betas(0.99, 0.999).eps(1e-8).weight_decay(0.01);
    assert_close(&path(0.5, |one| BulletOptimizer::ranger(one).corrected(true)), &path(0.5, ranger));
}

#[derive(Module)]
struct Net {
    l0: FeatureLayer,
    dropout: Dropout,
    l1: Linear,
}

impl Net {
    fn new(outputs: usize) -> Self {
        manual_seed(0);
        Self { l0: FeatureLayer::new(768, 16).factorised(64), dropout: Dropout::new(0.05), l1: dense(32, outputs) }
    }
}

impl Network for Net {
    fn forward(&self, batch: &PositionBatch) -> Tensor {
        self.l1.forward(&self.dropout.forward(&self.l0.forward_both(batch, Tensor::squared_clipped_relu)))
    }
}

fn short<'a>(net: &'a Net, optimizer: &'a dyn Optimizer, encoder: Encoder<Chess768>) -> Trainer<'a, Chess768> {
    Trainer::new(net, optimizer, encoder).superbatches(3).batches_per_superbatch(40).batch_size(64).quiet(true)
}

#[test]
fn settings_belong_to_one_tensor_and_can_change_in_mid_run() {
    let net = Net::new(1);
    let (optimizer, largest) =
        (BulletOptimizer::adamw(&net), |name| Weights::of(&net).get(name).unwrap().abs().max().item());
    let mut seen = Vec::new();
    let tighten = |_: &Status| {
        seen.push(["l0w", "l0f", "l1w"].map(largest));
        optimizer.tune("l1w", Tuning::default().clip(0.25))
    };
    short(&net, &optimizer, Encoder::new(Chess768))
        .lr(1.0)
        .on_superbatch(tighten)
        .fit(&POSITIONS.clone().into())
        .unwrap();
    assert_close(&[seen[0], seen[1]].concat()[..3], &[0.99, 0.99, 1.98]);
    assert!(seen[1][2] <= 0.25 && seen[1][0] > 0.25);
    assert_fails(optimizer.tune("l9w", Tuning::default()), "no tensor `l9w`; it has l0b, l0f, l0w, l1b, l1w");
    assert_fails(optimizer.tune_all(Tuning::default().decay(-1.0)), "`decay` must be finite and at least 0, not -1");
    assert_fails(optimizer.tune_all(Tuning::default().clip(-1.0)), "which is empty");
}

#[test]
fn each_kind_of_target_is_learnt_and_the_validation_loss_is_the_weighted_mean() {
    let data = Data::from(POSITIONS.clone());
    let win_rate = Target::WinRate { offset: 270.0, scale: 380.0 };
    for (target, outputs) in [(win_rate, 1), (Target::GameResult, 3)] {
        let (net, mut losses) = (Net::new(outputs), Vec::new());
        let record = |progress: &Status| {
            losses.push(progress.loss);
            Ok(())
        };
        short(&net, &Adam::new(net.parameters(), 0.0), Encoder::new(Chess768).target(target))
            .lr(0.01)
            .on_superbatch(record)
            .fit(&data)
            .unwrap();
        assert!(losses[2] < 0.7 * losses[0], "{target:?}: {losses:?}");
    }

    let (net, held) = (Net::new(1), &POSITIONS[..100]);
    let (optimizer, weight) = (BulletOptimizer::adamw(&net), |position: &Position| position.piece_count() as f32);
    let trainer = short(&net, &optimizer, Encoder::new(Chess768).weight(weight)).wdl(Curve::ramp(0.0, 1.0)).power(2.5);
    let end = trainer.validation(held.to_vec()).fit(&data).unwrap();
    let predicted = Encoder::new(Chess768).evaluate(&net, held).unwrap().sigmoid().to_vec::<f32>();
    let losses = held
        .iter()
        .zip(predicted)
        .map(|(position, p)| weight(position) * (p - position.outcome().points()).abs().powf(2.5));
    assert!((end.validation_loss.unwrap() / f64::from(losses.sum::<f32>() / 100.0) - 1.0).abs() < 1e-4);
}

/// With dropout, shuffled files, lookahead and a scheduled blend. It stops after `budget` batches.
fn resumable(folder: &Path, data: &Data<Position>, mut budget: u64) -> sintered::Result<Status> {
    let net = Net::new(1);
    let count = |_: &Status| {
        budget -= 1;
        if budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    short(&net, &BulletOptimizer::ranger(&net), Encoder::new(Chess768))
        .lr(Curve::cosine(0.01, 0.001).warmup(20))
        .wdl(Curve::ramp(0.1, 0.9).straight_warmup(30))
        .validation(POSITIONS[..64].to_vec())
        .output(Output::new(folder, "net"))
        .on_batch(count)
        .fit(data)
}

#[test]
fn a_run_that_is_stopped_anywhere_ends_with_the_bits_of_an_unbroken_one() {
    let folder = tempfile::tempdir().unwrap();
    let data = Data::chess(FORMATS.map(|format| games(&folder, format, 8, format as u64))).unwrap().shuffle_buffer(500);
    let (whole, broken) = (folder.path().join("whole"), folder.path().join("broken"));
    let end = resumable(&whole, &data, u64::MAX).unwrap();
    for budget in [7, 33, 1, 45] {
        assert!(!resumable(&broken, &data, budget).unwrap().finished);
    }
    let again = resumable(&broken, &data, u64::MAX).unwrap();
    assert_eq!((again.finished, again.loss, again.validation_loss), (true, end.loss, end.validation_loss));
    let state = ["momentum.bin", "slow.bin", "step.txt", "velocity.bin", "weights.bin"];
    assert_eq!(listing(whole.join("net-3/optimiser_state")), state);
    let logs = ["net/log.txt", "net/validation.txt", "net-3/log.txt"].map(String::from);
    for file in state.map(|name| format!("net-3/optimiser_state/{name}")).into_iter().chain(logs) {
        assert!(std::fs::read(whole.join(&file)).unwrap() == std::fs::read(broken.join(&file)).unwrap(), "{file}");
    }
    assert_fails(resumable(&broken, &data.shuffle_buffer(600), u64::MAX), "it is of another run: the data was");
}

#[test]
fn corrupt_data_in_mid_run_loses_no_training() {
    let folder = tempfile::tempdir().unwrap();
    let path = games(&folder, Format::Bullet, 30, 0);
    let (good, data) = (std::fs::read(&path).unwrap(), Data::chess([&path]).unwrap().shuffle_buffer(256));
    std::fs::write(&path, [&good[..32 * 1500], &[0; 32], &good[32 * 1501..]].concat()).unwrap();
    assert_fails(resumable(folder.path(), &data, u64::MAX), "byte offset 48000: it has fewer than 2");
    std::fs::write(&path, good).unwrap();
    assert_eq!(resumable(folder.path(), &data, 1).unwrap().batches, 1280 / 64 + 1);
}

#[test]
fn a_later_first_superbatch_enters_the_schedules_and_the_records_there() {
    let net = Net::new(1);
    let optimizer = BulletOptimizer::adamw(&net);
    let run = |first| {
        net.eval();
        let trainer =
            short(&net, &optimizer, Encoder::new(Chess768)).first_superbatch(first).lr(0.0).wdl(Curve::ramp(0.0, 1.0));
        trainer.fit(&Data::from(POSITIONS.clone()).shuffle_buffer(0)).unwrap()
    };
    assert_eq!((run(3).loss, run(3).wdl), (run(1).loss, 1.0));
}

#[test]
fn a_rate_that_leaves_its_range_in_mid_superbatch_is_an_error_before_it_is_used() {
    let (net, mut last_batch) = (Net::new(1), 0);
    let note = |status: &Status| {
        last_batch = status.batches;
        ControlFlow::Continue(())
    };
    let lr = Curve::new(|time| if time.batch == 5 { -1.0 } else { 0.001 });
    let optimizer = BulletOptimizer::adamw(&net);
    let trainer = short(&net, &optimizer, Encoder::new(Chess768)).lr(lr).on_batch(note);
    assert_fails(trainer.fit(&POSITIONS.clone().into()), "at least 0, but is -1 in superbatch 1");
    assert!(last_batch <= 5);
}

#[test]
fn bad_settings_are_refused_before_any_training() {
    let (net, data) = (Net::new(1), Data::from(POSITIONS.clone()));
    let optimizer = BulletOptimizer::adamw(&net);
    let trainer = || short(&net, &optimizer, Encoder::new(Chess768));
    assert_fails(trainer().wdl(Curve::ramp(0.5, 1.5)).fit(&data), "from 0 to 1, but is 1.5 in superbatch 3");
    assert_fails(trainer().lr(-1.0).fit(&data), "the learning rate must be finite and at least 0");
    assert_fails(trainer().batch_size(0).fit(&data), "a batch has 1 to");
    assert_fails(trainer().first_superbatch(4).fit(&data), "must be from 1 to 3, not 4");
    assert_fails(trainer().output(Output::new("", "a/b")).fit(&data), "a plain file name");
    assert_fails(trainer().fit(&Data::default()), "there is no data");
    assert_eq!(Weights::of(&net).get("l0b").unwrap().abs().max().item(), 0.0);
}
