//! Whatever a trace depended on picks the plan, and whatever would freeze in one is refused.

use std::sync::Mutex;

use sintered::prelude::*;

use crate::checks::{assert_refused, values};

#[test]
fn each_change_gets_its_own_plan_and_says_why() {
    let (w, dropout) = (Param::new(Tensor::ones(())), Dropout::new(0.5));
    let f = compile(|(x, times): &(Tensor, Option<usize>)| {
        dropout.forward(&(x.cast(DType::F32) * w.tensor())) * times.unwrap_or(1)
    });
    let x = Tensor::ones([2, 2]);
    let call = || f.call(&(x.clone(), None));
    let changes: [(&str, &dyn Fn() -> Tensor); 8] = [
        ("f32[2, 2] on cpu to f32[3]", &|| f.call(&(Tensor::ones([3]), None))),
        ("by [1, 2]", &|| f.call(&(x.t(), None))),
        ("to f64[2, 2]", &|| f.call(&(x.cast(DType::F64), None))),
        ("integer", &|| f.call(&(x.clone(), Some(2)))),
        ("requires a gradient", &|| f.call(&(x.with_grad(), None))),
        ("grad: false", &|| no_grad(call)),
        ("training", &|| (dropout.eval(), call(), dropout.train()).1),
        ("frozen", &|| (w.freeze(), call(), w.unfreeze()).1),
    ];
    for (traces, (reason, change)) in (2..).zip(changes) {
        call();
        change();
        let stats = f.stats();
        assert!(stats.traces() == traces && stats.last_retrace().unwrap().contains(reason), "{reason}: {stats:?}");
    }
    changes.iter().for_each(|(_, change)| drop(change()));
    assert_eq!(f.stats().traces(), 9);
}

#[test]
fn state_of_another_shape_gets_another_plan() {
    let history = Buffer::new(Tensor::zeros([0]));
    let append = compile(|x: &Tensor| history.set(Tensor::cat(&[&history.tensor(), x], 0)));
    (0..3).for_each(|value| append.call(&Tensor::full([1], f64::from(value))));
    assert_eq!(values(&history.tensor()), [0.0, 1.0, 2.0]);
    assert!(append.stats().last_retrace().unwrap().contains("from f32[1] on cpu to f32[2]"));
}

#[test]
fn one_tracked_tensor_passed_twice_is_one_variable() {
    let slope = compile(|[a, b]: &[Tensor; 2]| grad(&(a * b).sum(), &[a]).remove(0));
    let [a, b] = [0; 2].map(|_| Tensor::full([1], 3.0).with_grad());
    assert_eq!([slope.call(&[a.clone(), b]).item(), slope.call(&[a.clone(), a]).item()], [3.0, 6.0]);
}

#[test]
fn the_cache_drops_the_plan_unused_for_longest_or_runs_eagerly() {
    let run = |eager| {
        let f = compile(|x: &Tensor| x.sum()).cache_size(2).eager_when_full(eager);
        for len in [1, 2, 1, 3, 1, 2] {
            assert_eq!(f.call(&Tensor::ones([len])).item(), f64::from(len));
        }
        (f.stats().traces(), f.stats().hits(), f.stats().plans())
    };
    assert_eq!([run(false), run(true)], [(4, 2, 2), (2, 3, 2)]);
}

#[test]
fn what_would_happen_only_once_is_refused_with_its_remedy() {
    let (layer, dropout, rate) = (Linear::new(2, 2), Dropout::new(0.5), Hyper::new(1.0));
    let opt = Sgd::new(layer.parameters(), 0.1);
    let scheduler = Scheduler::new(&opt, |_| 0.1);
    let outside = layer.weight().tensor();
    type Mistake<'a> = &'a (dyn Fn(&Tensor) + Sync);
    let mistakes: [(&[&str], Mistake); 14] = [
        (&["item", "return the tensor"], &|x| _ = x.sum().item()),
        (&["to_vec", "return the tensor"], &|x| _ = x.to_vec::<f32>()),
        (&["Hyper::get", "use the `Hyper` itself"], &|_| _ = rate.get()),
        (&["Hyper::set", "between calls"], &|_| rate.set(2.0)),
        (&["set_lr", "between calls"], &|_| opt.set_lr(0.2)),
        (&["schedules between calls"], &|_| scheduler.step()),
        (&["manual_seed", "between calls"], &|_| manual_seed(1)),
        (&["draw a tensor"], &|_| _ = Generator::fork()),
        (&["eval", "between calls"], &|_| dropout.eval()),
        (&["train", "between calls"], &|_| dropout.train()),
        (&["freeze", "between calls"], &|_| layer.freeze()),
        (&["to_device", "between calls"], &|_| layer.to_device(Device::cpu()).unwrap()),
        (&["captured", "pass it as an argument"], &|x| _ = x * &outside),
        (&["captured", "pass it as an argument"], &|_| _ = outside.t()),
    ];
    for (facts, mistake) in mistakes {
        assert_refused(facts, || compile(mistake).call(&Tensor::ones([2])));
    }
    assert_eq!((rate.get(), opt.lr(), scheduler.position(), layer.weight().is_frozen()), (1.0, 0.1, 0, false));
    let backward = compile(|x: &Tensor| x.sum().backward());
    assert_refused(&["cannot flow on into its argument"], || backward.call(&outside));
}

#[test]
fn a_placeholder_that_escapes_cannot_be_used() {
    let escaped = Mutex::new(None);
    compile(|x: &Tensor| *escaped.lock().unwrap() = Some(x + 1.0)).call(&Tensor::ones([2]));
    let escaped = escaped.into_inner().unwrap().unwrap();
    assert_refused(&["escaped"], || &escaped * 2.0);
    assert_refused(&["escaped"], || compile(|x: &Tensor| x * 2.0).call(&escaped));
    assert_refused(&["another trace"], || compile(|x: &Tensor| x * &escaped).call(&Tensor::ones([2])));
}
