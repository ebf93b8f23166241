//! Threads that share state lose no gradient, and see no step half done.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::scope;

use sintered::prelude::*;

use crate::checks::values;

#[test]
fn backward_passes_on_two_threads_all_add_up() {
    let w = Param::new(Tensor::zeros([1]));
    let backward = |(): &()| w.tensor().sum().backward();
    let compiled = compile(backward);
    let ways: [&(dyn Fn() + Sync); 2] = [&|| backward(&()), &|| compiled.call(&())];
    for [first, second] in [[0, 0], [0, 1], [1, 1]] {
        w.zero_grad();
        scope(|scope| [first, second].map(|way| _ = scope.spawn(move || (0..10_000).for_each(|_| ways[way]()))));
        assert_eq!(w.grad().unwrap().item(), 20_000.0);
    }
}

#[test]
fn row_gradients_on_two_threads_all_add_up() {
    let table = Embedding::new(3, 1).sparse_grad(true);
    let look_up = |id: i64| (0..500).for_each(|_| table.forward(&Tensor::new([id])).sum().backward());
    scope(|scope| [0, 2].map(|id| _ = scope.spawn(move || look_up(id))));
    assert_eq!(values(&table.weight().grad().unwrap()), [500.0, 0.0, 500.0]);
}

#[derive(Module)]
struct Counters(Vec<Param>);

impl Counters {
    fn new() -> Self {
        Self((0..32).map(|_| Param::new(Tensor::zeros([1]))).collect())
    }

    fn all(&self) -> Tensor {
        no_grad(|| Tensor::cat(&self.0.iter().map(Param::tensor).collect::<Vec<_>>(), 0))
    }
}

/// The largest difference between counters that `look` finds while `change` runs again and again on another thread.
fn largest_spread(change: impl Fn() + Sync, look: impl Fn() -> Tensor) -> f64 {
    let done = AtomicBool::new(false);
    change();
    scope(|scope| {
        scope.spawn(|| (0..3000).map(|_| change()).last().map(|()| done.store(true, Relaxed)));
        let spreads = std::iter::repeat_with(look).map(|counts| (counts.max() - counts.min()).item());
        spreads.take_while(|_| !done.load(Relaxed)).fold(0.0, f64::max)
    })
}

#[test]
fn a_copy_made_during_compiled_steps_is_the_state_between_two() {
    let (model, target) = (Counters::new(), Counters::new());
    let step = compile(|(): &()| model.0.iter().for_each(|count| count.set(count.tensor() + 1.0)));
    let copies: [(&str, &dyn Fn() -> Tensor); 4] = [
        ("state_dict", &|| Tensor::cat(&model.state_dict().into_values().collect::<Vec<_>>(), 0)),
        ("deep_copy", &|| model.deep_copy().all()),
        ("copy_from", &|| (target.copy_from(&model), target.all()).1),
        ("lerp_from", &|| (target.lerp_from(&model, 1.0), target.all()).1),
    ];
    for (way, copy) in copies {
        assert_eq!(largest_spread(|| step.call(&()), copy), 0.0, "{way}");
    }
}

#[test]
fn a_compiled_call_sees_all_of_a_load_or_none() {
    let (model, ones) = (Counters::new(), Counters::new());
    let zeros = model.state_dict();
    ones.0.iter().for_each(|count| count.set(Tensor::ones([1])));
    let read = compile(|(): &()| model.all());
    let load_both = || {
        model.load_state_dict(zeros.clone()).unwrap();
        model.copy_from(&ones);
    };
    assert_eq!(largest_spread(load_both, || read.call(&())), 0.0);
}
