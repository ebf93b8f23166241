//! The public API on a GPU, or under `tools/cuda-sim/run`. Those in `simulated` need the simulator's settings.

mod failures;
mod simulated;
mod tensors;
mod training;

use sintered::prelude::*;

use crate::checks::{assert_close, values};

fn gpu() -> Device {
    Device::cuda(0).unwrap()
}

/// Asserts that `run` gives the same tensors on the GPU as on the CPU.
#[track_caller]
fn agrees(tolerance: f64, run: impl Fn(Device) -> Vec<Tensor>) {
    let [want, got] = [Device::cpu(), gpu()].map(|device| {
        manual_seed(0);
        run(device)
    });
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(&want).enumerate() {
        assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()), "result {index}");
        assert_close(&got.to(Device::cpu()), &values(want), tolerance, index);
    }
}

/// A small classifier of tokens: it has an index check, dropout, running statistics and matmul gradients.
fn classifier(device: Device) -> Sequential {
    let model = Sequential::new().then(Embedding::new(6, 8)).then(Linear::new(8, 4).without_bias());
    let model = model.then(BatchNorm1d::new(4)).then(Dropout::new(0.2)).then(Linear::new(4, 3));
    model.to_device(device).unwrap();
    model
}

fn batch(device: Device) -> Batch {
    Batch { inputs: Tensor::randint(0, 6, 12).to(device), targets: Tensor::randint(0, 3, 12).to(device) }
}

fn train_step(model: &Sequential, optimizer: &impl Optimizer, batch: &Batch) -> Tensor {
    let loss = cross_entropy(&model.forward(&batch.inputs), &batch.targets);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    loss.detach()
}

#[test]
fn random_graphs_give_what_they_do_on_the_cpu() {
    for compiled in [false, true] {
        crate::compiled::random_graphs::check_all(0..8, compiled, gpu());
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn each_optional_pass_can_be_switched_off_with_the_same_results() {
    crate::compiled::switches::check_each_pass(gpu(), &["rematerialise", "tile_loops", "pack_weights"], 0);
}
