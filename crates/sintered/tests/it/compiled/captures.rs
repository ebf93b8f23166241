//! What a function captures never goes stale in its plan without an error.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use sintered::prelude::*;
use sintered::{CpuInput, CpuOutput, CustomOp, Result, TensorType};

use super::gradients::eager_and_compiled;
use crate::checks::{assert_near, assert_refused, values};

#[test]
fn a_captured_value_that_changes_from_the_start_is_followed_by_one_plan() {
    let (factor, offset) = (Mutex::new(0.0), Mutex::new(Tensor::zeros([2])));
    let f = compile(|x: &Tensor| x * *factor.lock().unwrap() + &*offset.lock().unwrap());
    for call in 0..20 {
        let call = f64::from(call);
        *factor.lock().unwrap() = call;
        *offset.lock().unwrap() = Tensor::arange(2.0) * call;
        assert_eq!(values(&f.call(&Tensor::ones([2]))), [call, 2.0 * call]);
    }
    assert!(f.stats().traces() <= 3, "{:?}", f.stats());
}

#[test]
fn a_late_change_is_refused_soon_and_followed_from_then_on() {
    for (calls_before, patience) in [(2, 2), (5, 3), (100, 100), (3000, 256)] {
        let (factor, negates) = (Mutex::new(1.0), AtomicBool::new(false));
        let changes: [(&str, &dyn Fn()); 2] =
            [("from 1.0 to -1.0", &|| *factor.lock().unwrap() = -1.0), ("other ops", &|| negates.store(true, Relaxed))];
        for (cause, change) in changes {
            *factor.lock().unwrap() = 1.0;
            negates.store(false, Relaxed);
            let f = compile(|x: &Tensor| if negates.load(Relaxed) { -x } else { x * *factor.lock().unwrap() });
            let call = || f.try_call(&Tensor::ones([1])).map(|y| y.item());
            (0..calls_before).for_each(|_| assert_eq!(call().unwrap(), 1.0));
            change();
            // Other tests use state meanwhile, which brings checks forward: there may be no stale call to report.
            match (0..patience).map(|_| call()).find(|y| !matches!(y, Ok(1.0))).expect("the change goes unnoticed") {
                Err(error) => {
                    assert!([cause, "`Hyper`"].iter().all(|fact| error.to_string().contains(fact)), "{error}")
                }
                Ok(y) => assert_eq!(y, -1.0),
            }
            (0..3).for_each(|_| assert_eq!(call().unwrap(), -1.0));
        }
    }
}

#[test]
fn a_call_that_may_have_been_stale_is_always_reported() {
    for calls_before in 1..40 {
        let factor = AtomicU32::new(1);
        let f = compile(|x: &Tensor| x * f64::from(factor.load(Relaxed)));
        let call = || f.try_call(&Tensor::ones([1])).map(|y| y.item()).ok();
        (0..calls_before).for_each(|_| _ = call());
        factor.store(2, Relaxed);
        let after: Vec<_> = (0..40).map(|_| call()).collect();
        assert!(after[39] == Some(2.0) && (after[0] == Some(2.0) || after.contains(&None)), "{after:?}");
    }
}

#[test]
fn a_change_that_comes_and_goes_is_noticed_whatever_its_period() {
    for (period, phase) in [(2, 1), (4, 1), (4, 3), (8, 3), (16, 9)] {
        let step = AtomicU32::new(0);
        let f = compile(
            |x: &Tensor| if step.load(Relaxed) % period == phase && step.load(Relaxed) > 8 { -x } else { x.abs() },
        );
        let is_noticed = |call: u32| {
            step.store(call, Relaxed);
            f.try_call(&Tensor::ones([1])).map_or(true, |y| y.item() == -1.0)
        };
        assert!((1..1000 * period).any(is_noticed), "call {phase} of each {period}");
    }
}

#[test]
fn state_that_is_made_from_the_first_argument_is_refused_or_right() {
    let centre = |first: &OnceLock<Buffer>, x: &Tensor| x - first.get_or_init(|| Buffer::new(x.mean())).tensor();
    let (first, x) = (OnceLock::new(), Tensor::arange(3.0));
    assert_refused(&["before the first call"], || compile(|x: &Tensor| centre(&first, x)).call(&x));
    let first = OnceLock::new();
    let f = compile(|x: &Tensor| centre(&first, x)).trace_every_call(true);
    assert_eq!([values(&f.call(&x)), values(&f.call(&(&x + 1.0)))], [[-1.0, 0.0, 1.0], [0.0, 1.0, 2.0]]);
}

#[test]
fn a_total_behind_a_mutex_is_kept_up_or_refused() {
    let count = Mutex::new(Tensor::zeros([2]));
    let add_one = compile(|x: &Tensor| {
        let mut count = count.lock().unwrap();
        *count = &*count + 1.0;
        x * &*count
    });
    (1..6).for_each(|calls| assert_eq!(values(&add_one.call(&Tensor::ones([2]))), [f64::from(calls); 2]));

    let total = Mutex::new(Tensor::zeros([2]));
    let add = compile(|x: &Tensor| {
        let mut total = total.lock().unwrap();
        *total = &*total + x;
    });
    add.call(&Tensor::ones([2]));
    assert_refused(&["`Buffer`"], || add.call(&Tensor::ones([2])));
}

#[test]
fn a_constant_that_the_first_call_caches_serves_the_later_ones() {
    let mask = OnceLock::new();
    let f = compile(|x: &Tensor| x * mask.get_or_init(|| Tensor::arange(3.0).square()));
    (0..10).for_each(|_| assert_eq!(values(&f.call(&Tensor::ones([3]))), [0.0, 1.0, 4.0]));
    assert_eq!(values(mask.get().unwrap()), [0.0, 1.0, 4.0]);
}

#[test]
fn a_derivative_uses_the_captured_value_of_its_own_call() {
    let factor = Mutex::new(1.0);
    let f = compile(|x: &Tensor| (x * *factor.lock().unwrap()).sum());
    let x = Tensor::ones([1]).with_grad();
    let results = [1.0, 2.0, 3.0].map(|value| {
        *factor.lock().unwrap() = value;
        f.call(&x)
    });
    assert_eq!(results.map(|y| grad(&y, &[&x])[0].item()), [1.0, 2.0, 3.0]);
}

#[test]
fn a_compiled_update_is_skipped_when_the_scaler_says_so() {
    let w = Param::new(Tensor::zeros([1]));
    let (opt, scaler) = (Sgd::new(vec![w.clone()], 1.0), LossScaler::new().initial_scale(1.0).backoff(1.0));
    eager_and_compiled(
        |(): &()| opt.step(),
        |update| {
            w.set(Tensor::zeros([1]));
            for (gradient, want) in [(1.0, -1.0), (f64::NAN, -1.0), (f64::INFINITY, -1.0), (1.0, -2.0)] {
                w.set_grad(Tensor::full([1], gradient));
                scaler.step_with([&w], || update(&()));
                assert_eq!(w.tensor().item(), want);
            }
            update(&());
            assert_eq!(w.tensor().item(), -3.0);
        },
    );
}

#[test]
fn state_that_is_read_on_another_thread_stays_live() {
    let w = Param::new(Tensor::ones([2]));
    let doubled = || no_grad(|| w.tensor() * 2.0);
    let f = compile(|x: &Tensor| x + std::thread::scope(|scope| scope.spawn(doubled).join().unwrap()));
    for value in [1.0, 2.0, 3.0] {
        w.set(Tensor::full([2], value));
        (0..5).for_each(|_| assert_eq!(values(&f.call(&Tensor::zeros([2]))), [2.0 * value; 2]));
    }
}

/// Multiplies by whatever a function gives.
struct Times<F>(F);

impl<F: Fn() -> f32 + Send + Sync + 'static> CustomOp for Times<F> {
    fn name(&self) -> &'static str {
        "times"
    }

    fn output_types(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(inputs.to_vec())
    }

    fn run_cpu(&self, inputs: &[CpuInput], outputs: &mut [CpuOutput]) -> Result<()> {
        let factor = self.0();
        outputs[0].data_mut()?.iter_mut().zip(inputs[0].data::<f32>()?).for_each(|(y, x)| *y = x * factor);
        Ok(())
    }
}

#[test]
fn the_fields_of_a_custom_op_stay_live() {
    let factor = Mutex::new(1.0f32);
    let f = compile(|x: &Tensor| {
        let factor = *factor.lock().unwrap();
        Times(move || factor).apply(&[x]).unwrap().remove(0)
    });
    for value in [1.0, 2.0, 3.0] {
        *factor.lock().unwrap() = value;
        (0..5).for_each(|_| assert_eq!(f.call(&Tensor::ones([2])).to_vec::<f32>(), [value; 2]));
    }
    assert_eq!(f.stats().traces(), 1);
}

#[test]
fn a_custom_op_that_reads_what_its_step_writes_is_refused_and_does_not_hang() {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let (w, read_only) = (Param::new(Tensor::full([1], 2.0)), Param::new(Tensor::full([1], 3.0)));
        let step_reading = |read: &Param| {
            let (w, read) = (w.clone(), read.clone());
            compile(move |x: &Tensor| {
                let kernel = read.clone();
                w.set(Times(move || kernel.tensor().item() as f32).apply(&[x]).unwrap().remove(0) + read.tensor());
            })
        };
        assert_refused(&["CustomOp", "as an input"], || step_reading(&w).call(&Tensor::ones([1])));
        let untouched = w.tensor().item();
        step_reading(&read_only).call(&Tensor::ones([1]));
        sender.send([untouched, w.tensor().item()])
    });
    assert_eq!(receiver.recv_timeout(std::time::Duration::from_secs(60)), Ok([2.0, 6.0]));
}

#[derive(Tensors)]
struct Noted {
    x: Tensor,
    #[tensors(skip)]
    note: Vec<f64>,
}

struct Notes;

impl Dataset for Notes {
    type Batch = Noted;

    fn len(&self) -> usize {
        24
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Noted> {
        let note: Vec<f64> = indices.iter().map(|&index| index as f64 / 24.0).collect();
        Ok(Noted { x: Tensor::from_slice(&note, [note.len(), 1]).cast(DType::F32), note })
    }
}

/// What a trainer's closure may use beside its model.
struct Surroundings {
    steps: AtomicU32,
    blend: Hyper,
    carried: Mutex<Tensor>,
}

#[test]
fn the_trainer_learns_as_it_does_eagerly_whatever_its_closure_reads() {
    type Loss = fn(&Tensor, &Noted, &Surroundings) -> Tensor;
    let losses: [(&str, Loss); 11] = [
        ("a number", |y, _, around| y.square().mean() * f64::from(around.steps.load(Relaxed)) / 10.0),
        ("a branch", |y, _, around| if around.steps.load(Relaxed) < 7 { y.square().mean() } else { y.abs().mean() }),
        ("what is detached", |y, _, around| {
            let other = if around.steps.load(Relaxed) < 7 { y.clone() } else { y.detach().with_grad() };
            (y * other).mean()
        }),
        ("a number in a derivative", |y, _, around| {
            let strength = f64::from(around.steps.load(Relaxed) / 7);
            let slope = move |at: &sintered::GradContext| vec![Some(at.grad(0) * strength)];
            sintered::custom_grad("scaled", &[y], |y| vec![y[0].clone()], slope)[0].square().mean()
        }),
        ("its own count", |y, _, around| y.square().mean() / f64::from(around.steps.fetch_add(1, Relaxed) + 1)),
        ("a hyper-parameter", |y, _, around| y.square().mean() * around.blend.get()),
        ("a value", |y, _, _| y.square().mean() / (1.0 + y.dropout(0.5).abs().max().item())),
        ("a mask", |y, batch, _| y.masked_select(&batch.x.gt(0.1)).square().sum()),
        ("a skipped field", |y, batch, _| y.square().mean() * batch.note.iter().sum::<f64>()),
        ("a host draw", |y, _, _| y.dropout(0.5).square().mean() * Generator::fork().uniform() + y.dropout(0.5).mean()),
        ("the last output", |y, _, around| {
            let last = std::mem::replace(&mut *around.carried.lock().unwrap(), y.detach());
            (y - last * 0.5).square().mean()
        }),
    ];
    for (reads, loss) in losses {
        let [compiled, eager] = [false, true].map(|eager| {
            manual_seed(0);
            let model = Linear::new(1, 2);
            let opt = Sgd::new(model.parameters(), 0.05);
            let around = Surroundings {
                steps: AtomicU32::new(0),
                blend: Hyper::new(0.0),
                carried: Mutex::new(Tensor::zeros([4, 2])),
            };
            let fit = Trainer::new(&model, &opt, |batch: &Noted| loss(&model.forward(&batch.x), batch, &around))
                .epochs(2)
                .quiet(true)
                .eager(eager)
                .on_step(|status| {
                    around.steps.fetch_add(1, Relaxed);
                    around.blend.set(status.step() as f64 / 10.0);
                    Ok(())
                })
                .fit(&DataLoader::new(Notes, 4))
                .unwrap();
            let reported = Tensor::new([fit.scores().get("loss").unwrap() as f32]);
            Tensor::cat(&[&model.weight().tensor().flatten(), &reported, &Tensor::rand([1])], 0)
        });
        println!("the closure reads {reads}");
        assert_near(&compiled, &values(&eager));
    }
}

/// Plain descent, at a rate that is no state.
#[derive(Stateful)]
struct Descent(Sgd, #[module(skip)] Mutex<f64>);

impl Optimizer for Descent {
    fn groups(&self) -> &sintered::optim::ParamGroups {
        self.0.groups()
    }

    fn step(&self) {
        for param in self.groups().iter().flat_map(|group| group.params()) {
            param.set(param.tensor() - param.grad().unwrap() * *self.1.lock().unwrap());
        }
    }
}

#[test]
fn the_trainer_follows_what_an_optimiser_of_your_own_reads() {
    let model = Linear::new(1, 1).without_bias().with_weight(Param::new(Tensor::zeros([1, 1])));
    let opt = Descent(Sgd::new(model.parameters(), 0.0), Mutex::new(1.0));
    let lower_rate = |status: &sintered::train::Status| {
        *opt.1.lock().unwrap() = if status.step() < 4 { 1.0 } else { 0.25 };
        Ok(())
    };
    let trainer = Trainer::new(&model, &opt, |_: &Noted| model.weight().tensor().sum());
    trainer.quiet(true).on_step(lower_rate).fit(&DataLoader::new(Notes, 4)).unwrap();
    assert_eq!(model.weight().tensor().item(), -4.5);
}
