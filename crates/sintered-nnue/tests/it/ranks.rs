//! Several ranks learn what one does.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use sintered::distributed::Group;
use sintered::prelude::*;
use sintered_nnue::chess::Position;
use sintered_nnue::formats::Format;
use sintered_nnue::{Architecture, BulletOptimizer, Curve, Data, Output, Status, Trainer};

use crate::support::{POSITIONS, assert_fails, assert_near, floats, games, listing, logged_losses, project, read, run};

/// Trains for at most `budget` batches, and gives the weights. Neither 2 nor 3 ranks share the batches evenly, and the
/// last validation batch has fewer positions than there are ranks.
fn train(group: &Group, folder: &Path, data: &Data<Position>, mut budget: u64) -> sintered::Result<(Status, Vec<f32>)> {
    // Only rank 0's first weights count.
    manual_seed(group.rank() as u64);
    let architecture: Architecture = toml::from_str("hidden = 8\noutput_buckets = 2").unwrap();
    let net = architecture.build()?;
    let count = |_: &Status| {
        budget -= 1;
        if budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let status = Trainer::new(&net, &BulletOptimizer::ranger(&net), architecture.encoder()?)
        .superbatches(2)
        .batches_per_superbatch(40)
        .batch_size(65)
        .lr(0.01)
        .wdl(Curve::ramp(0.1, 0.9))
        .validation(POSITIONS[..66].to_vec())
        .output(Output::new(folder, "net"))
        .group(group)
        .on_batch(count)
        .quiet(true)
        .fit(data)?;
    Ok((status, net.state_dict().values().flat_map(Tensor::to_vec::<f32>).collect()))
}

#[test]
fn ranks_learn_what_one_rank_does() {
    let (folder, data) = (tempfile::tempdir().unwrap(), Data::from(POSITIONS.clone()).shuffle_buffer(500));
    let (alone, weights) = train(&Group::solo(), &folder.path().join("1"), &data, u64::MAX).unwrap();
    for size in [2, 3] {
        let output = folder.path().join(size.to_string());
        let ranks = Group::in_threads(size, |group| train(group, &output, &data, u64::MAX)).unwrap();
        for (status, own_weights) in &ranks {
            assert!(status.finished && *own_weights == ranks[0].1);
            assert_near(own_weights, &weights, 1e-5);
            let losses = |status: &Status| [status.loss, status.validation_loss.unwrap()].map(|loss| loss as f32);
            assert_near(&losses(status), &losses(&alone), 1e-6);
        }
        let [log, log_alone] = [output, folder.path().join("1")].map(|run| logged_losses(run.join("net-2/log.txt")));
        assert_eq!(log.0, log_alone.0);
        assert_near(&log.1, &log_alone.1, 1e-6);
    }
}

#[test]
fn ranks_that_are_stopped_end_with_the_bits_of_an_unbroken_run() {
    let (folder, data) = (tempfile::tempdir().unwrap(), Data::from(POSITIONS.clone()).shuffle_buffer(500));
    // Only rank 1 asks for the stop.
    let run = |name: &str, budget: u64| {
        let budget = |group: &Group| if group.rank() == 1 { budget } else { u64::MAX };
        Group::in_threads(2, |group| train(group, &folder.path().join(name), &data, budget(group))).unwrap().remove(0)
    };
    let (whole, weights) = run("whole", u64::MAX);
    for (budget, moment) in [(7, (1, 7)), (33, (1, 40)), (35, (2, 35))] {
        let (status, _) = run("broken", budget);
        assert_eq!((status.finished, (status.superbatch, status.batches)), (false, moment));
    }
    let (resumed, resumed_weights) = run("broken", u64::MAX);
    assert!(resumed_weights == weights && resumed.loss == whole.loss);
    assert!(read(&folder, "broken/net/log.txt") == read(&folder, "whole/net/log.txt"));
}

#[test]
fn ranks_save_the_run_when_its_data_fails() {
    let folder = tempfile::tempdir().unwrap();
    let path = games(&folder, Format::Bullet, 30, 0);
    let (good, data) = (fs::read(&path).unwrap(), Data::chess([&path]).unwrap().shuffle_buffer(256));
    let run = || Group::in_threads(2, |group| train(group, folder.path(), &data, 1000));
    fs::write(&path, [&good[..32 * 1500], &[0; 32], &good[32 * 1501..]].concat()).unwrap();
    assert_fails(run(), "byte offset 48000: it has fewer than 2");
    assert!(folder.path().join(format!("net/step-{:09}.safetensors", 1280 / 65)).exists());
    fs::write(&path, good).unwrap();
    assert!(run().unwrap()[0].0.finished);
}

#[test]
fn the_command_makes_a_rank_of_each_device() {
    let [one, two] = ["cpu", "cpu,cpu"].map(|devices| {
        let folder = project("optimizer.kind = 'radam'");
        let printed = run(&folder, &format!("train net.toml --device {devices}"));
        for line in ["training (768", "superbatch 2/2", "exported ", "error of quantising"] {
            assert_eq!(printed.matches(line).count(), 1, "{printed}");
        }
        assert_eq!(listing(folder.path().join("checkpoints")), ["net", "net-2"]);
        floats(&read(&folder, "checkpoints/net-2/raw.bin"))
    });
    assert_near(&two, &one, 1e-5);
}
