//! Draws a run's settings from a seed, and compares the trainer with an eager loop written by hand.
//!
//! `SINTERED_RUNS=0..10000` runs those seeds in place of the usual few.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use fastrand::Rng;
use sintered::prelude::*;
use sintered::train::Ending;
use sintered::{Precision, with_precision};

use crate::checks::seeds_from;

/// What a callback does.
#[derive(Clone, Copy, Debug)]
enum Action {
    SetPenalty(f64),
    /// Changes a plain number that the loss reads. No checkpoint holds that, so a run that is restarted leaves it alone.
    SetGain(f64),
    SetRate(f64),
    Freeze,
    Unfreeze,
    Eval,
}

#[derive(Debug)]
struct Case {
    seed: u64,
    items: usize,
    batch_size: usize,
    accumulate: usize,
    epochs: usize,
    steps: Option<usize>,
    validate_every: Option<usize>,
    optimizer: u8,
    scheduled: bool,
    clip_value: Option<f64>,
    clip_norm: Option<f64>,
    ema: bool,
    precision: Precision,
    dropout: f64,
    batch_norm: bool,
    validation: Validation,
    plateau: bool,
    patience: Option<usize>,
    restore_best: bool,
    actions: Vec<(u64, Action)>,
    /// The steps after which the program is stopped, and started again.
    stops: Vec<u64>,
    eager: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Validation {
    None,
    HeldOut,
    TrainingLoader,
}

impl Case {
    fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let one_in = |rng: &mut Rng, count: u8| rng.u8(..count) == 0;
        let precision = [Precision::BF16, Precision::F16].get(rng.usize(..8)).copied().unwrap_or(Precision::F32);
        let eager = !one_in(rng, 3);
        // Mixed precision may round a plan otherwise than eager ops, which could turn a close comparison of scores.
        let scores_are_exact = eager || precision == Precision::F32;
        let (batch_size, batch_norm) = (rng.usize(4..7), one_in(rng, 2));
        // Batch norm magnifies rounding in a batch of very few items.
        let ragged = if one_in(rng, 3) { 0 } else { rng.usize(if batch_norm { 3 } else { 1 }..batch_size) };
        let action = |rng: &mut Rng| {
            let (penalty, rate) = (Action::SetPenalty(rng.f64()), Action::SetRate(0.1 * rng.f64()));
            let gain = Action::SetGain(rng.f64());
            (rng.u64(1..7), [penalty, rate, gain, Action::Freeze, Action::Unfreeze, Action::Eval][rng.usize(..6)])
        };
        Self {
            seed,
            items: batch_size * rng.usize(1..5) + ragged,
            batch_size,
            accumulate: if precision == Precision::F32 { rng.usize(1..4) } else { 1 },
            epochs: rng.usize(1..4),
            steps: one_in(rng, 3).then(|| rng.usize(1..9)),
            validate_every: one_in(rng, 3).then(|| rng.usize(1..5)),
            optimizer: rng.u8(..4),
            scheduled: one_in(rng, 2),
            clip_value: one_in(rng, 4).then_some(0.2),
            clip_norm: one_in(rng, 3).then_some(0.5),
            ema: one_in(rng, 3),
            precision,
            dropout: if one_in(rng, 2) { 0.25 } else { 0.0 },
            batch_norm,
            validation: [Validation::None, Validation::HeldOut, Validation::TrainingLoader][rng.usize(..3)],
            plateau: one_in(rng, 4) && scores_are_exact,
            patience: (one_in(rng, 3) && scores_are_exact).then(|| rng.usize(1..3)),
            restore_best: one_in(rng, 4) && scores_are_exact,
            actions: (0..rng.usize(..4)).map(|_| action(rng)).collect(),
            stops: (0..rng.usize(..5).saturating_sub(2)).map(|_| rng.u64(1..7)).collect(),
            eager,
        }
    }

    /// Without mixed precision the model is `f64`, so that the least difference in meaning shows.
    fn dtype(&self) -> DType {
        if self.precision == Precision::F32 { DType::F64 } else { DType::F32 }
    }

    fn tolerance(&self) -> f64 {
        match (self.precision, self.eager) {
            (Precision::F32, _) => 1e-8,
            (_, true) => 1e-5,
            (_, false) => 5e-2,
        }
    }

    fn schedule(&self) -> impl Schedule + use<> {
        CosineLr::new(0.1, 12).warmup(2)
    }
}

/// What the program builds each time that it starts.
struct Program {
    model: (Linear, Option<BatchNorm1d>, Dropout, Linear),
    optimizer: Box<dyn Optimizer>,
    ema: Option<Ema>,
    plateau: Option<ReduceOnPlateau>,
    penalty: Hyper,
    gain: Mutex<f64>,
    train: DataLoader<TensorDataset>,
    held_out: DataLoader<TensorDataset>,
}

impl Program {
    fn new(case: &Case, seed: u64) -> Self {
        manual_seed(case.seed);
        let data = |count| TensorDataset::new(Tensor::randn([count, 3]), Tensor::randn([count, 2])).unwrap();
        let (train, held_out) = (data(case.items), data(7));
        manual_seed(seed);
        let norm = case.batch_norm.then(|| BatchNorm1d::new(4));
        let model = (Linear::new(3, 4).without_bias(), norm, Dropout::new(case.dropout), Linear::new(4, 2));
        model.cast(case.dtype());
        // A large `eps` keeps Adam from magnifying the rounding of a gradient near zero.
        let adam = || AdamW::new(model.parameters(), 0.05).eps(1e-2);
        let optimizer: Box<dyn Optimizer> = match case.optimizer {
            0 => Box::new(Sgd::new(model.parameters(), 0.1)),
            1 => Box::new(Sgd::new(model.parameters(), 0.1).momentum(0.9).weight_decay(0.01)),
            2 => Box::new(adam()),
            _ => Box::new(Lookahead::new(adam()).period(3)),
        };
        Self {
            ema: case.ema.then(|| Ema::new(model.parameters(), 0.7)),
            plateau: case.plateau.then(|| ReduceOnPlateau::new(&optimizer).patience(0).threshold(0.2).factor(0.5)),
            penalty: Hyper::new(0.0),
            gain: Mutex::new(1.0),
            train: DataLoader::new(train, case.batch_size).shuffle(true).workers(0),
            held_out: DataLoader::new(held_out, 4).workers(0),
            model,
            optimizer,
        }
    }

    fn loss(&self, batch: &Batch) -> Tensor {
        let (first, norm, dropout, last) = &self.model;
        let dtype = first.weight().dtype();
        let hidden = first.forward(&batch.inputs.cast(dtype));
        let hidden = norm.iter().fold(hidden, |hidden, norm| norm.forward(&hidden));
        let outputs = last.forward(&dropout.forward(&hidden.tanh()));
        mse_loss(&outputs, &batch.targets.cast(dtype)) * *self.gain.lock().unwrap()
            + outputs.square().mean() * &self.penalty
    }

    fn validation(&self, case: &Case) -> Option<&DataLoader<TensorDataset>> {
        match case.validation {
            Validation::None => None,
            Validation::HeldOut => Some(&self.held_out),
            Validation::TrainingLoader => Some(&self.train),
        }
    }

    fn after_step(&self, case: &Case, step: u64) {
        for &(_, action) in case.actions.iter().filter(|(at, _)| *at == step) {
            match action {
                Action::SetPenalty(penalty) => self.penalty.set(penalty),
                Action::SetGain(_) if !case.stops.is_empty() => {}
                Action::SetGain(gain) => *self.gain.lock().unwrap() = gain,
                Action::SetRate(rate) => self.optimizer.set_lr(rate),
                Action::Freeze => self.model.0.freeze(),
                Action::Unfreeze => self.model.0.unfreeze(),
                Action::Eval => self.model.eval(),
            }
        }
    }

    fn after_validation(&self, score: f64) {
        self.plateau.iter().for_each(|plateau| _ = plateau.step(score));
    }

    /// The loss of the model as it is, on all the validation data at once.
    fn validate(&self, case: &Case) -> Option<f64> {
        let data = self.validation(case)?.dataset();
        let all = Batch { inputs: data.inputs().clone(), targets: data.targets().clone() };
        Some(evaluating(|| with_precision(case.precision, || self.loss(&all))).item())
    }

    fn averaged<R>(&self, f: impl Fn() -> R) -> R {
        self.ema.as_ref().map_or_else(&f, |ema| ema.averaged(&f))
    }
}

#[derive(Debug)]
struct Ended {
    /// Why, and after how many steps and epochs.
    ending: (Ending, u64, u64),
    /// The step and the watched score of each validation.
    validations: Vec<(u64, f64)>,
    val_loss: Option<f64>,
    model: BTreeMap<String, Tensor>,
}

/// One update from `batches`. It gives the sum of their items' losses, and the number of those.
fn step_by_hand(case: &Case, program: &Program, scaler: Option<&LossScaler>, batches: &[Batch]) -> [f64; 2] {
    let items = |batch: &Batch| batch.inputs.size(0) as f64;
    let (total, mut sum): (f64, _) = (batches.iter().map(items).sum(), 0.0);
    program.optimizer.zero_grad();
    for batch in batches {
        let loss = with_precision(case.precision, || program.loss(batch));
        sum += loss.item() * items(batch);
        let share = loss * (items(batch) / total);
        scaler.map_or(share.clone(), |scaler| scaler.scale(&share)).backward();
    }
    let update = || {
        case.clip_value.inspect(|&limit| clip_grad_value(program.model.parameters(), limit));
        case.clip_norm.inspect(|&limit| _ = clip_grad_norm(program.model.parameters(), limit));
        program.optimizer.step();
        program.ema.iter().for_each(Ema::update);
    };
    match scaler {
        Some(scaler) => _ = scaler.step_with(program.model.parameters(), update),
        None => update(),
    }
    [sum, total]
}

fn by_hand(case: &Case) -> Ended {
    let program = Program::new(case, case.seed + 1);
    let scheduler = case.scheduled.then(|| Scheduler::new(&program.optimizer, case.schedule()));
    let scaler = (case.precision == Precision::F16).then(LossScaler::new);
    let (mut step, mut epochs, mut sums, mut validations) = (0, 0, [0.0; 2], Vec::new());
    let (mut best, mut since_best) = ((f64::INFINITY, BTreeMap::new()), 0);
    let ending = 'run: loop {
        let batches: Vec<Batch> = program.train.iter().map(Result::unwrap).collect();
        for (index, group) in batches.chunks(case.accumulate).enumerate() {
            let [loss, items] = step_by_hand(case, &program, scaler.as_ref(), group);
            sums = [sums[0] + loss, sums[1] + items];
            let ends_epoch = (index + 1) * case.accumulate >= batches.len();
            (step, epochs) = (step + 1, epochs + usize::from(ends_epoch));
            scheduler.iter().for_each(Scheduler::step);
            program.after_step(case, step as u64);

            let finished = Some(step) == case.steps || epochs == case.epochs;
            if finished || case.validate_every.map_or(ends_epoch, |every| step % every == 0) {
                let [loss, items] = std::mem::take(&mut sums);
                let score = program.averaged(|| program.validate(case)).unwrap_or(loss / items);
                validations.push((step as u64, score));
                since_best += 1;
                if score < best.0 {
                    (best, since_best) = ((score, program.averaged(|| program.model.state_dict())), 0);
                }
                program.after_validation(score);
            }
            if finished || Some(since_best) == case.patience {
                break 'run if finished { Ending::Finished } else { Ending::StoppedEarly };
            }
        }
    };
    let mut val_loss = program.averaged(|| program.validate(case));
    if case.restore_best {
        program.model.load_state_dict(best.1).unwrap();
        val_loss = program.validate(case);
    }
    Ended { ending: (ending, step as u64, epochs as u64), validations, val_loss, model: program.model.state_dict() }
}

fn by_trainer(case: &Case, folder: Option<&Path>) -> sintered::Result<Ended> {
    let validations = RefCell::new(Vec::new());
    let mut seed = case.seed;
    loop {
        // Only the first seed may matter.
        seed += 1;
        let program = Program::new(case, seed);
        let mut trainer = (Trainer::new(&program.model, &program.optimizer, |batch| program.loss(batch)))
            .quiet(true)
            .eager(case.eager)
            .epochs(case.epochs)
            .accumulate(case.accumulate)
            .precision(case.precision)
            .restore_best(case.restore_best)
            .log_every(1 + case.seed as usize % 4)
            .state("penalty", &program.penalty)
            .state("plateau", &program.plateau)
            .on_step(|status| {
                program.after_step(case, status.step());
                super::when(case.stops.contains(&status.step()), || status.stop())
            })
            .on_review(|status| {
                let scores = status.scores().unwrap();
                let score = scores.get("val_loss").or(scores.get("loss")).unwrap();
                validations.borrow_mut().push((status.step(), score));
                program.after_validation(score);
                Ok(())
            });
        trainer = case.steps.into_iter().fold(trainer, Trainer::steps);
        trainer = case.validate_every.into_iter().fold(trainer, Trainer::review_every);
        trainer = case.patience.into_iter().fold(trainer, Trainer::patience);
        trainer = case.clip_value.into_iter().fold(trainer, Trainer::clip_grad_value);
        trainer = case.clip_norm.into_iter().fold(trainer, Trainer::clip_grad_norm);
        trainer = case.scheduled.then(|| case.schedule()).into_iter().fold(trainer, Trainer::schedule);
        trainer = program.ema.iter().fold(trainer, Trainer::ema);
        trainer = program.validation(case).into_iter().fold(trainer, |trainer, loader| trainer.validation(loader));
        let fit = folder.into_iter().fold(trainer, Trainer::folder).fit(&program.train)?;
        if fit.ending() != Ending::Interrupted {
            let (ending, val_loss) = ((fit.ending(), fit.steps(), fit.epochs()), fit.scores().get("val_loss"));
            return Ok(Ended { ending, validations: validations.take(), val_loss, model: program.model.state_dict() });
        }
    }
}

fn check(case: &Case) -> Result<(), String> {
    let folder = (case.restore_best || !case.stops.is_empty()).then(|| tempfile::tempdir().unwrap());
    let got = by_trainer(case, folder.as_ref().map(|folder| folder.path())).map_err(|error| error.to_string())?;
    let want = by_hand(case);
    let numbers = |ended: &Ended| -> Vec<f64> {
        let validations = ended.validations.iter().flat_map(|&(step, score)| [step as f64, score]);
        let weights = ended.model.values().flat_map(|value| value.cast(DType::F64).to_vec::<f64>());
        validations.chain(ended.val_loss).chain(weights).collect()
    };
    let near = |(got, want): (f64, f64)| (got - want).abs() <= case.tolerance() * want.abs().max(1.0);
    let same_course = got.ending == want.ending && got.validations.len() == want.validations.len();
    if same_course && numbers(&got).into_iter().zip(numbers(&want)).all(near) {
        return Ok(());
    }
    Err(format!("{:?} {:?} is not {:?} {:?}", got.ending, numbers(&got), want.ending, numbers(&want)))
}

#[test]
fn the_trainer_equals_a_loop_written_by_hand_on_random_settings() {
    let failure = |seed: u64| {
        let case = Case::draw(seed);
        let outcome = std::panic::catch_unwind(|| check(&case)).unwrap_or(Err("panicked".into()));
        outcome.err().map(|why| format!("{case:?}: {why}"))
    };
    let failures: Vec<String> = seeds_from("SINTERED_RUNS", 0..150).filter_map(failure).take(10).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}
