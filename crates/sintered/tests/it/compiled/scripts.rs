//! Random scripts of what users do round compiled functions, against the same scripts run eagerly.
//!
//! `SINTERED_SCRIPTS=0..10000` runs more of them.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use fastrand::Rng;
use sintered::prelude::*;
use sintered::{detect_anomaly, enable_grad};

use crate::checks::{assert_close, seeded, seeds_from, values};

const WIDTH: usize = 3;

/// One op of a random function. It reads the values before it, which start as the argument and the parameters.
#[derive(Clone, Copy, Debug)]
struct Line {
    op: usize,
    operands: [usize; 2],
}

#[derive(Module)]
struct Model {
    params: Vec<Param>,
    layer: Linear,
}

/// A model, and all that a script can change about it. The eager run and the compiled run each have one.
struct World {
    dtype: DType,
    lines: Vec<Line>,
    results: Vec<usize>,
    model: Model,
    dropout: Dropout,
    calls: Buffer,
    blend: Hyper,
    opt: Box<dyn Optimizer>,
    scaler: LossScaler,
    /// What no guard can see.
    captured: Mutex<(f64, Tensor, bool)>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        manual_seed(seed);
        let dtype = if rng.bool() { DType::F32 } else { DType::F64 };
        let params: Vec<Param> = (0..2).map(|index| Param::new(seeded(&[WIDTH], seed + index).cast(dtype))).collect();
        let layer = Linear::new(WIDTH, WIDTH);
        layer.cast(dtype);
        let model = Model { params, layer };
        let count = rng.usize(3..8);
        let line = |before: usize| Line { op: rng.usize(..13), operands: [rng.usize(..before), rng.usize(..before)] };
        let lines = (3..3 + count).map(line).collect();
        let results = (0..rng.usize(1..4)).map(|_| rng.usize(..3 + count).max(rng.usize(..3 + count))).collect();
        // Adam divides by the gradient, so it would magnify the rounding of `f32`.
        let opt: Box<dyn Optimizer> = match dtype {
            DType::F64 => Box::new(Adam::new(model.parameters(), 0.01).eps(1e-3)),
            _ => Box::new(Sgd::new(model.parameters(), 0.01).momentum(0.5)),
        };
        Self {
            dtype,
            lines,
            results,
            model,
            dropout: Dropout::new(0.3),
            calls: Buffer::new(Tensor::new(0i64)),
            blend: Hyper::new(0.5),
            opt,
            scaler: LossScaler::new().initial_scale(4.0),
            captured: Mutex::new((1.0, Tensor::ones([WIDTH]).cast(dtype), false)),
        }
    }

    fn parameters(&self) -> Vec<Param> {
        self.model.named_parameters().into_iter().map(|(_, param)| param).collect()
    }

    fn state(&self) -> RunState<'_> {
        let model = RunState::new().with("model", &self.model).with("calls", &self.calls);
        model.with("opt", &*self.opt).with("scaler", &self.scaler)
    }

    /// Several results, and last a root whose slope is infinite: a backward pass that is not asked for must skip it.
    fn forward(&self, x: &Tensor, reads_captured: bool) -> Vec<Tensor> {
        let mut known = vec![x.clone(), self.model.params[0].tensor(), self.model.params[1].tensor()];
        for Line { op, operands } in &self.lines {
            let [a, b] = operands.map(|operand| &known[operand]);
            known.push(match op {
                0 => a + b,
                1 => (a * b).tanh(),
                2 => self.model.layer.forward(a),
                3 => self.dropout.forward(a),
                4 => a * &self.blend - b,
                5 => a.softmax(-1),
                6 => checkpoint(|| (a * b).sin().cos()),
                7 => a.detach() * b.sigmoid(),
                8 => a.with_grad(),
                9 => enable_grad(|| a * self.model.params[1].tensor().cos()),
                10 if a.requires_grad() && b.requires_grad() && sintered::is_grad_enabled() => {
                    Backward::new(&(a * b).sin().sum()).retain_graph(true).grad(&[b]).remove(0).tanh()
                }
                11 => a.roll(1, -1),
                _ => a.unsqueeze(0).squeeze(0),
            });
        }
        let mut results: Vec<Tensor> = self.results.iter().map(|&result| known[result].clone()).collect();
        if reads_captured {
            let (number, tensor, branch) = self.captured.lock().unwrap().clone();
            let last = known[known.len() - 1].cos() + 2.0;
            results.push(if branch { last.sqrt() } else { last } * number * tensor);
        }
        results.push((&known[1] * 0.0).sqrt());
        results
    }

    fn loss(&self, x: &Tensor, reads_captured: bool) -> Tensor {
        let results = self.forward(x, reads_captured);
        let terms = results[..results.len() - 1].iter().map(|y| y.sin().mean());
        terms.fold(self.model.params[1].tensor().cos().mean(), |sum, term| sum + term)
    }

    /// Everything that the two runs must agree on.
    fn observe(&self) -> Vec<Option<Tensor>> {
        let state = self.state().state_dict().into_values().map(Some);
        state.chain(self.parameters().iter().map(Param::grad)).collect()
    }
}

type Function<'w, I, O> = Box<dyn Fn(&I) -> sintered::Result<O> + Sync + 'w>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Eager,
    Compiled,
    TracedEveryCall,
}

impl Way {
    fn wrap<'w, I: Tensors + 'w, O: Tensors + 'w>(self, f: impl Fn(&I) -> O + Send + Sync + 'w) -> Function<'w, I, O> {
        if self == Self::Eager {
            return Box::new(move |input| Ok(f(input)));
        }
        let compiled = compile(f).trace_every_call(self == Self::TracedEveryCall);
        Box::new(move |input| compiled.try_call(input))
    }
}

/// One of the two runs of a script.
struct Run<'w> {
    world: &'w World,
    forward: Function<'w, Tensor, Vec<Tensor>>,
    /// The flag says whether it clears the gradients first and steps afterwards.
    train: Function<'w, (Tensor, bool), Tensor>,
    update: Function<'w, (), ()>,
    saved: BTreeMap<String, Tensor>,
}

impl<'w> Run<'w> {
    /// A stale training step cannot be taken back, so it reads what is captured only if it is `always_checked`.
    fn new(world: &'w World, way: Way, always_checked: bool) -> Self {
        let train = move |(x, steps): &(Tensor, bool)| {
            steps.then(|| world.opt.zero_grad());
            let loss = world.loss(x, always_checked);
            loss.backward();
            steps.then(|| world.opt.step());
            loss
        };
        let update = |(): &()| {
            world.opt.step();
            world.calls.set(world.calls.tensor() + 1);
        };
        let (forward, saved) = (way.wrap(|x: &Tensor| world.forward(x, true)), world.state().state_dict());
        Self { world, forward, train: way.wrap(train), update: way.wrap(update), saved }
    }

    /// Calls the forward function in a random scope. A stale plan must be refused in time, and be right afterwards.
    fn call_forward(&self, x: &Tensor, rng: &mut Rng) -> Vec<Tensor> {
        let (scope, seed) = (rng.usize(..12), rng.u64(..));
        let within = |f: &(dyn Fn() -> sintered::Result<Vec<Tensor>> + Sync)| {
            let seeded = || with_generator(&Generator::new(seed), f);
            match scope {
                0 => no_grad(seeded),
                1 => evaluating(seeded),
                2 => checkpoint(seeded),
                3 => detect_anomaly(seeded),
                4 => std::thread::scope(|threads| threads.spawn(seeded).join().unwrap()),
                _ => seeded(),
            }
        };
        let fresh = within(&|| Ok(self.world.forward(x, true))).unwrap();
        let captured = fresh.len() - 2;
        let is_stale = |results: &[Tensor]| (&results[captured] - &fresh[captured]).abs().max().item() > 1e-3;
        let mut was_stale = false;
        for _ in 0..=256 {
            match within(&|| (self.forward)(x)) {
                Ok(results) if is_stale(&results) => was_stale = true,
                Ok(results) => {
                    assert!(!was_stale, "a stale result went unreported");
                    return results;
                }
                Err(refusal) => {
                    assert!(refusal.to_string().contains("captures"), "{refusal}");
                    was_stale = false;
                }
            }
        }
        panic!("a plan stayed stale")
    }

    /// Differentiates some of the forward function's results, in one of several ways.
    fn differentiate(&self, x: &Tensor, rng: &mut Rng) -> Vec<Option<Tensor>> {
        let x = match rng.usize(..3) {
            0 => x.with_grad(),
            1 => x * self.world.model.params[0].tensor(),
            _ => x.clone(),
        };
        let results = self.call_forward(&x, rng);
        let mut seen: Vec<_> = results.iter().map(|y| y.requires_grad().then(|| Tensor::new(1.0))).collect();
        let used = results[..results.len() - 1].iter().filter(|_| rng.bool());
        let loss = used.fold(x.zeros_like().sum(), |sum, y| sum + y.sin().sum());
        let tracked = results.iter().chain([&x]).filter(|y| y.requires_grad());
        let wanted: Vec<&Tensor> = tracked.filter(|_| rng.bool()).collect();
        if loss.requires_grad() {
            if !wanted.is_empty() {
                seen.extend(Backward::new(&loss).retain_graph(true).grad(&wanted).into_iter().map(Some));
            }
            loss.backward();
        }
        seen.into_iter().chain(results.into_iter().map(Some)).collect()
    }

    /// Takes one random action, and gives what it saw.
    fn act(&mut self, rng: &mut Rng) -> Vec<Option<Tensor>> {
        let world = self.world;
        let x = seeded(&[rng.usize(1..3), WIDTH], rng.u64(..)).cast(world.dtype);
        let param = world.parameters().swap_remove(rng.usize(..4));
        match rng.usize(..20) {
            0..=5 => return self.differentiate(&x, rng),
            6..=8 => {
                let loss = (self.train)(&(x, rng.bool())).unwrap();
                return vec![loss.requires_grad().then(|| Tensor::new(1.0)), Some(loss), Some(Tensor::rand([1]))];
            }
            9 | 10 => {
                let overflows = rng.bool();
                overflows.then(|| param.set_grad(param.tensor() * f64::NAN));
                let stepped = world.scaler.step_with(world.parameters(), || (self.update)(&()).unwrap());
                world.opt.zero_grad();
                return vec![Some(stepped)];
            }
            11 => (self.update)(&()).unwrap(),
            12 if param.is_frozen() => param.unfreeze(),
            12 => param.freeze(),
            13 => (if rng.bool() { Module::train } else { Module::eval })(&world.dropout),
            14 => {
                world.blend.set(rng.f64());
                world.opt.set_lr(rng.f64() * 0.02);
            }
            15 if rng.bool() => self.saved = world.state().state_dict(),
            15 => world.state().load_state_dict(self.saved.clone()).unwrap(),
            16 => param.set(param.tensor() * 0.5),
            17 | 18 => {
                let (number, tensor, branch) = &mut *world.captured.lock().unwrap();
                match rng.usize(..3) {
                    0 => *number *= 1.1,
                    1 => *tensor = &*tensor + (Tensor::arange(3.0) * 0.1).cast(world.dtype),
                    _ => *branch = !*branch,
                }
            }
            _ => {
                let accumulate = || (0..2).for_each(|_| _ = evaluating(|| (self.train)(&(x.clone(), false))).unwrap());
                let outcomes =
                    std::thread::scope(|threads| [0; 2].map(|_| threads.spawn(accumulate)).map(|t| t.join()));
                outcomes.into_iter().for_each(|outcome| outcome.unwrap_or_else(|why| std::panic::resume_unwind(why)));
            }
        }
        Vec::new()
    }
}

#[test]
fn random_scripts_do_what_they_do_eagerly() {
    for seed in seeds_from("SINTERED_SCRIPTS", 0..100) {
        let worlds = [0; 2].map(|_| World::new(seed));
        let way = if seed % 3 == 0 { Way::TracedEveryCall } else { Way::Compiled };
        let always_checked = way == Way::TracedEveryCall;
        let mut runs = [Run::new(&worlds[0], Way::Eager, always_checked), Run::new(&worlds[1], way, always_checked)];
        let tolerance = if worlds[0].dtype == DType::F32 { 1e-3 } else { 1e-9 };

        for action in 0..14 {
            let [eager, compiled] = runs.each_mut().map(|run| {
                manual_seed(action);
                let seen = catch_unwind(AssertUnwindSafe(|| run.act(&mut Rng::with_seed(seed << 8 | action))));
                let message =
                    |why: Box<dyn std::any::Any + Send>| why.downcast::<String>().map_or("?".into(), |text| *text);
                seen.map(|seen| [seen, run.world.observe()].concat()).map_err(message)
            });
            let case = format!("script {seed}, action {action}");
            match (eager, compiled) {
                (Ok(eager), Ok(compiled)) => {
                    let present = |seen: &[Option<Tensor>]| seen.iter().map(Option::is_some).collect::<Vec<_>>();
                    assert_eq!(present(&compiled), present(&eager), "{case}");
                    for (index, (got, want)) in compiled.iter().flatten().zip(eager.iter().flatten()).enumerate() {
                        assert_close(got, &values(want), tolerance, (&case, index));
                    }
                }
                // With every parameter frozen there is nothing to train.
                (Err(eager), Err(compiled)) if eager == compiled && eager.contains("frozen parameters") => {
                    worlds.iter().for_each(|world| world.opt.zero_grad());
                }
                (eager, compiled) => panic!("{case}: eagerly {:?}, and compiled {:?}", eager.err(), compiled.err()),
            }
        }
    }
}
