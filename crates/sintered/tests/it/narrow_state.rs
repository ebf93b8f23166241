//! Running statistics and loaded values in state of 16 bits.

use sintered::io::{load, save};
use sintered::prelude::*;

use crate::files::{assert_fails, scratch_path};

/// The running mean and variance after `steps` batches of the same two values.
fn running(dtype: DType, momentum: f64, batch: [f32; 2], steps: usize, compiled: bool) -> [f64; 2] {
    let norm = BatchNorm1d::new(1).momentum(momentum);
    norm.cast(dtype);
    let x = Tensor::new(batch).reshape([2, 1]).cast(dtype);
    let step = compile(|x: &Tensor| norm.forward(x));
    for _ in 0..steps {
        let _ = if compiled { step.call(&x) } else { norm.forward(&x) };
    }
    let statistics = [norm.running_mean(), norm.running_var()].map(|buffer| buffer.unwrap().tensor());
    assert!(statistics.iter().all(|statistic| statistic.dtype() == dtype));
    statistics.map(|statistic| statistic.item())
}

#[test]
fn narrow_running_statistics_are_those_of_f32_rounded_once() {
    for (dtype, compiled) in [(DType::BF16, false), (DType::BF16, true), (DType::F16, false), (DType::F16, true)] {
        assert_eq!(running(dtype, 0.1, [99.0, 101.0], 500, compiled), [100.0, 2.0]);
        let wide = running(DType::F32, 0.001, [99.0, 101.0], 500, compiled);
        let rounded = wide.map(|value| Tensor::new(value).cast(dtype).item());
        assert_eq!(running(dtype, 0.001, [99.0, 101.0], 500, compiled), rounded);
    }
}

#[test]
fn running_statistics_take_nothing_from_a_batch_that_would_overflow_f16() {
    for compiled in [false, true] {
        assert_eq!(running(DType::F16, 0.1, [0.0, 4000.0], 3, compiled), [0.0, 1.0]);
    }
}

fn layer(weights: [f32; 2], dtype: DType) -> Linear {
    let layer = Linear::new(2, 1).with_weight(Param::new(Tensor::new([weights])));
    layer.cast(dtype);
    layer
}

#[test]
fn a_value_too_large_for_f16_is_refused_and_nothing_is_loaded() {
    let (_folder, path) = scratch_path();
    let target = layer([1.0, 2.0], DType::F16);
    let values = || target.state_dict().values().map(Tensor::to_bytes).collect::<Vec<_>>();
    let before = values();
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        for weights in [[1e6, 0.0], [0.0, -65520.0], [f32::NAN, 1e6], [f32::INFINITY, 1e6]] {
            let source = layer(weights, dtype);
            save(&source, &path).unwrap();
            assert_fails(load(&target, &path), "\"weight\" holds a value of size");
            let message = target.load_state_dict(source.state_dict()).unwrap_err().to_string();
            assert!(message.contains("but f16 ends at 65504"), "{message}");
            assert_eq!(values(), before);
        }
    }
}

#[test]
fn infinities_and_values_that_round_to_the_largest_f16_are_loaded() {
    let target = layer([1.0, 2.0], DType::F16);
    target.load_state_dict(layer([f32::NEG_INFINITY, 65519.0], DType::F32).state_dict()).unwrap();
    assert_eq!(target.weight().tensor().cast(DType::F32).to_vec::<f32>(), [f32::NEG_INFINITY, 65504.0]);
}
