//! What may differ when a run is resumed, and what is refused.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use sintered::data::{Shard, Stream, StreamLoader, StreamReader};
use sintered::prelude::*;
use sintered::train::{Ending, Fit, Loader};
use sintered::{Precision, Result};

use super::{Net, assert_near, assert_says, bits, contents, points, when};

/// A program of 2 epochs of 5 steps, with the one thing that `change` names done differently.
fn run(folder: &Path, change: &str, stop: u64) -> Result<Fit> {
    let pick = |name: &str, usual: f64, other: f64| if change == name { other } else { usual };
    let net = Net::new(pick("seed", 0.0, 1.0) as u64, pick("dropout", 0.1, 0.5));
    (change == "frozen").then(|| net.conv.freeze());
    (change == "eval").then(|| net.eval());
    let (rate, decay) = (pick("rate", 0.01, 0.5), pick("decay", 0.01, 0.1));
    let opt: Box<dyn Optimizer> = match change {
        "optimiser" => Box::new(Adam::new(net.parameters(), rate).weight_decay(decay)),
        _ => Box::new(AdamW::new(net.parameters(), rate).weight_decay(decay)),
    };
    let (ema, blend) = (Ema::new(net.parameters(), pick("ema", 0.9, 0.5)), Hyper::new(pick("blend", 1.0, 2.0)));
    let plateau = ReduceOnPlateau::new(&opt).patience(0).threshold(0.9).factor(pick("plateau", 0.5, 0.1));

    let data = points(37, 8).dataset().clone();
    let one_cell = Tensor::arange(37 * 4).reshape([37, 4]).eq(77).cast(DType::F32);
    let inputs = data.inputs() * pick("rounding", 1.0, 1.0 + 2e-7) + one_cell * pick("input", 0.0, 0.01);
    let targets =
        (data.targets() + Tensor::arange(37).eq(20).cast(DType::I64) * i64::from(change == "label")).remainder(3);
    let train = DataLoader::new(TensorDataset::new(inputs, targets)?, pick("batch", 8.0, 9.0) as usize);
    let train = train.shuffle(change != "shuffle").drop_last(change == "drop_last");
    let train = train.workers(pick("workers", 1.0, 3.0) as usize);
    let train = if change == "weights" { train.weighted((0..37).map(f64::from))? } else { train };
    let held_out = points(pick("held out", 11.0, 12.0) as usize, pick("held-out batch", 4.0, 11.0) as usize);

    let epochs = pick("more epochs", 2.0, 3.0) as usize;
    let trainer = net.trainer(&opt).epochs(epochs).validation(&held_out).ema(&ema).eager(change != "compiled");
    let trainer = trainer.clip_grad_norm(pick("clip", 1.0, 0.1)).log_every(pick("log", 10.0, 1.0) as usize);
    let mut trainer = match change {
        "schedule" => trainer.schedule(ConstantLr::new(0.01)),
        "precision" => trainer.precision(Precision::BF16),
        "fewer steps" => trainer.steps(6),
        _ => trainer,
    };
    trainer = trainer.folder(folder).state("plateau", &plateau).state("blend", &blend);
    trainer =
        trainer.on_review(|status| when(true, || _ = plateau.step(status.scores().unwrap().get("loss").unwrap())));
    trainer.on_step(|status| when(status.step() == stop, || status.stop())).fit(&train)
}

#[test]
fn a_run_with_other_settings_or_data_is_refused_and_nothing_changes() {
    let refusals = [
        ("rate", "optimizer.lr was 0.01, but is now 0.5"),
        ("decay", "weight_decay was 0.01, but is now 0.1"),
        ("optimiser", "optimizer.decoupled was true"),
        ("schedule", "scheduler"),
        ("clip", "clip_grad_norm was 1, but is now 0.1"),
        ("precision", "precision was F32"),
        ("ema", "ema.decay was 0.9"),
        ("plateau", "state.plateau.factor was 0.5"),
        ("blend", "state.blend was 1"),
        ("dropout", "model.dropout"),
        ("frozen", "model.conv.weight was trainable, but is now frozen"),
        ("eval", "was training, but is now evaluating"),
        ("input", "the data of loader"),
        ("label", "the data of loader"),
        ("held out", "the data of validation"),
        ("batch", "batch_size"),
        ("shuffle", "loader.shuffle was true"),
        ("drop_last", "loader.drop_last was false"),
        ("weights", "loader.weights"),
        ("fewer steps", "more than the 6"),
    ];
    for stop in [7, 0] {
        let folder = tempfile::tempdir().unwrap();
        run(folder.path(), "", stop).unwrap();
        let before = contents(&folder);
        for (change, message) in refusals {
            assert_says(run(folder.path(), change, 0), &[message, "resume(false)"]);
            assert!(contents(&folder) == before, "{change}");
        }
    }
}

#[test]
fn what_does_not_change_the_result_may_differ() {
    let loss = |fit: Fit| [fit.scores().get("val_loss").unwrap()];
    let unbroken = loss(run(tempfile::tempdir().unwrap().path(), "", 0).unwrap());
    for change in ["seed", "workers", "held-out batch", "compiled", "log", "rounding"] {
        let folder = tempfile::tempdir().unwrap();
        run(folder.path(), "", 7).unwrap();
        assert_near(&loss(run(folder.path(), change, 0).unwrap()), &unbroken, 1e-5);
    }
    let [extended, long] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    run(extended.path(), "", 0).unwrap();
    let [extended, long] = [extended, long].map(|folder| run(folder.path(), "more epochs", 0).unwrap());
    assert_eq!((extended.steps(), extended.scores()), (15, long.scores()));
}

fn scheduled(folder: &Path, steps: usize, schedule: impl Schedule + 'static) -> Result<Vec<f64>> {
    let net = Net::new(0, 0.0);
    let opt = Sgd::new(net.parameters(), 0.0);
    net.trainer(&opt).eager(true).steps(steps).schedule(schedule).folder(folder).fit(&points(37, 8))?;
    Ok(net.weights())
}

#[test]
fn a_schedule_may_differ_only_in_the_steps_to_come() {
    let (folder, unbroken) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let cosine = |rate, steps| CosineLr::new(rate, steps);
    scheduled(folder.path(), 40, cosine(0.01, 40)).unwrap();
    assert_says(scheduled(folder.path(), 40, cosine(0.5, 40)), &["schedule's rate at step 0 was 0.01, but is now 0.5"]);
    assert_says(scheduled(folder.path(), 50, cosine(0.01, 50)), &["schedule"]);
    let spike = move |step| if step == 17 { 0.1 } else { cosine(0.01, 40).lr(step) };
    assert_says(scheduled(folder.path(), 40, spike), &["schedule"]);

    let longer = |folder: &Path| scheduled(folder, 45, cosine(0.01, 40).then(40, ConstantLr::new(0.1))).unwrap();
    assert_eq!(longer(folder.path()), longer(unbroken.path()));
}

#[test]
fn what_callbacks_have_changed_is_no_difference_and_is_resumed() {
    let run = |folder: &Path, stop: u64, calls: usize| {
        let (net, cut_from) = (Net::new(0, 0.3), Hyper::new(f64::INFINITY));
        let (opt, from) = (Sgd::new(net.parameters(), 0.0), cut_from.clone());
        let trainer = net.trainer(&opt).epochs(2).folder(folder).state("cut_from", &cut_from);
        let mut trainer = (trainer.schedule(move |step| if step as f64 >= from.get() { 0.01 } else { 0.1 }))
            .on_step(|status| when(status.step() == stop, || status.stop()))
            .on_step(|status| {
                when(status.step() == 2, || {
                    cut_from.set(4.0);
                    net.conv.freeze();
                    net.dropout.eval();
                })
            });
        (0..calls).for_each(|_| drop(trainer.fit(&points(37, 8)).unwrap()));
        net.weights()
    };
    let [unbroken, restarted, called_again] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let unbroken = run(unbroken.path(), 0, 1);
    run(restarted.path(), 7, 1);
    assert_eq!(run(restarted.path(), 0, 1), unbroken);
    assert_eq!(run(called_again.path(), 7, 2), unbroken);
}

#[test]
fn a_model_that_was_left_in_evaluation_mode_is_told_to_train() {
    let (folder, net) = (tempfile::tempdir().unwrap(), Net::new(0, 0.3));
    let opt = Sgd::new(net.parameters(), 0.1);
    let fit = |epochs| net.trainer(&opt).eager(true).epochs(epochs).folder(folder.path()).fit(&points(16, 8));
    fit(2).unwrap();
    assert!(!fit(1).unwrap_err().to_string().contains("model.train()"));
    net.eval();
    assert_says(fit(3), &["call `model.train()`"]);
    net.train();
    assert_eq!(fit(3).unwrap().steps(), 6);
}

/// Items of 4 numbers that follow from `salt`, with noise from the loader's generator and, if `wild`, from elsewhere.
#[derive(Default)]
struct Noisy {
    len: usize,
    salt: usize,
    wild: bool,
    read: AtomicUsize,
}

impl Dataset for Noisy {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.len
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Batch> {
        let calls = self.read.fetch_add(indices.len(), Relaxed);
        let drift = if self.wild { (calls + std::ptr::from_ref(self).addr()) % 101 } else { 0 };
        let classes = indices.iter().map(|index| ((index + self.salt) % 3) as i64).collect();
        let inputs = Tensor::rand([indices.len(), 4]) + drift as f64 / 101.0;
        Ok(Batch { inputs, targets: Tensor::from_vec(classes, indices.len()) })
    }
}

impl Stream for Noisy {
    type Reader = NoisyReader;

    fn open(&self, _: &Shard, position: Option<&[u64]>) -> Result<NoisyReader> {
        let next = position.map_or(0, |position| position[0] as usize);
        Ok(NoisyReader(Self { read: self.read.fetch_add(1, Relaxed).into(), ..*self }, next))
    }
}

struct NoisyReader(Noisy, usize);

impl StreamReader for NoisyReader {
    type Batch = Batch;

    fn read(&mut self, batch_size: usize, context: &mut BatchContext) -> Result<Option<(Batch, usize)>> {
        let indices: Vec<_> = (self.1..self.0.len).take(batch_size).collect();
        self.1 += indices.len();
        (!indices.is_empty()).then(|| Ok((self.0.batch(&indices, context)?, indices.len()))).transpose()
    }

    fn position(&self) -> Vec<u64> {
        vec![self.1 as u64]
    }
}

#[test]
fn any_data_is_recognised_from_a_few_batches_whatever_its_augmentation() {
    let run = |folder: &Path, steps: usize, loader: &dyn Loader<Batch>| {
        let net = Net::new(0, 0.0);
        let opt = Sgd::new(net.parameters(), 0.1);
        net.trainer(&opt).eager(true).steps(steps).folder(folder).fit(loader).map(|fit| fit.steps())
    };
    for (len, wild) in [(40, false), (40, true), (1 << 40, false), (1 << 40, true)] {
        let data = |salt| Noisy { len, salt, wild, ..Noisy::default() };
        let (indexed, streamed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for steps in [2, 4] {
            let loader = DataLoader::new(data(0), 32).seed(steps as u64);
            assert_eq!(run(indexed.path(), steps, &loader).unwrap(), steps as u64);
            assert!(loader.dataset().read.load(Relaxed) < 5000);
            assert_eq!(run(streamed.path(), steps, &StreamLoader::new(data(0), 32)).unwrap(), steps as u64);
        }
        assert_says(run(indexed.path(), 4, &DataLoader::new(data(1), 32)), &["the data of loader"]);
        assert_says(run(streamed.path(), 4, &StreamLoader::new(data(1), 32)), &["the data of loader"]);
    }
}

#[test]
fn a_large_set_of_tensors_is_recognised_in_every_part() {
    let folder = tempfile::tempdir().unwrap();
    let inputs = with_generator(&Generator::new(0), || Tensor::randn([20_000, 50]));
    // One column is far larger than the others.
    let inputs = inputs * (Tensor::arange(50).eq(0).cast(DType::F32) * 1e9 + 1.0);
    let loader = |inputs: Tensor| DataLoader::new(TensorDataset::new(inputs, ()).unwrap(), 8);
    let resume = |inputs| Checkpoints::open(&folder).unwrap().resume(&loader(inputs));
    Checkpoints::open(&folder).unwrap().save(1, &loader(inputs.clone())).unwrap();
    assert!(resume(&inputs * 3.0 / 3.0).is_ok());
    for place in [1, 333_333, 999_999] {
        let change = Tensor::arange(1_000_000).eq(place).cast(DType::F32).reshape([20_000, 50]);
        assert_says(resume(&inputs + change), &["the data of the loader has other contents"]);
    }
    let swapped: Vec<usize> = [1, 0].into_iter().chain(2..20_000).collect();
    assert_says(resume(inputs.index_select(0, &swapped[..])), &["other contents"]);
}

#[test]
fn a_loop_of_your_own_is_refused_other_data_of_the_same_length() {
    let folder = tempfile::tempdir().unwrap();
    let state = |odd_one: i64| {
        let targets = Tensor::arange(60_000).eq(odd_one);
        (DataLoader::new(TensorDataset::new(Tensor::ones([60_000, 4]), targets).unwrap(), 8),)
    };
    Checkpoints::open(&folder).unwrap().save(1, &state(31_234)).unwrap();
    let other = state(31_235);
    let before = bits(&other);
    assert_says(Checkpoints::open(&folder).unwrap().resume(&other), &["the data of 0"]);
    assert_eq!(bits(&other), before);
    assert!(Checkpoints::open(&folder).unwrap().resume(&state(31_234)).unwrap().is_some());
}

/// The program that wrote the fixtures `run-N`, when it was stopped after step 4 of 9. It gives its last state.
fn fixtures_run(folder: &Path, rate: f64, stop: u64) -> Result<Vec<f64>> {
    manual_seed(stop);
    let model = (Linear::new(2, 2).without_bias(), BatchNorm1d::new(2), Dropout::new(0.25));
    model.0.weight().set(Tensor::new([[0.5f32, -1.0], [0.25, 2.0]]));
    let x = (Tensor::arange(24).cast(DType::F32) * 0.7).sin().reshape([12, 2]);
    let loader = || Ok::<_, sintered::Error>(DataLoader::new(TensorDataset::new(x.clone(), x.square())?, 4).seed(1));
    let (opt, ema, held_out) = (AdamW::new(model.parameters(), 0.0), Ema::new(model.parameters(), 0.5), loader()?);
    let forward =
        |batch: &Batch| mse_loss(&model.2.forward(&model.1.forward(&model.0.forward(&batch.inputs))), &batch.targets);
    let trainer = Trainer::new(&model, &opt, forward).quiet(true).epochs(3).ema(&ema).validation(&held_out);
    let fit = (trainer.schedule(CosineLr::new(rate, 9)).folder(folder))
        .on_step(|status| when(status.step() == stop, || status.stop()))
        .fit(&loader()?.shuffle(true))?;
    assert_eq!(fit.ending(), if stop == 0 { Ending::Finished } else { Ending::Interrupted });
    let weights = model.0.weight().tensor().cast(DType::F64).to_vec::<f64>();
    Ok(weights.into_iter().chain(fit.scores().get("val_loss")).collect())
}

fn copy_of_fixture(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("checkpoints")).unwrap();
    for (path, bytes) in contents(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)) {
        fs::write(folder.path().join(path), bytes).unwrap();
    }
    folder
}

/// What the first release ended with.
const FIXTURES_END: [f64; 5] = [0.672407, -0.861134, 0.650948, 1.611653, 0.342676];

#[test]
fn a_run_of_the_first_release_resumes_without_a_fingerprint_and_gains_one() {
    let folder = copy_of_fixture("run-1");
    assert_near(&fixtures_run(folder.path(), 0.1, 0).unwrap(), &FIXTURES_END, 1e-5);
    assert_eq!(super::logged(&folder)[0][0], "3");
    assert_says(fixtures_run(folder.path(), 5.0, 0), &["schedule"]);
}

#[test]
fn a_run_of_the_second_format_is_recognised_by_its_fingerprint() {
    let folder = copy_of_fixture("run-2");
    assert_says(fixtures_run(folder.path(), 5.0, 0), &["schedule"]);
    assert_near(&fixtures_run(folder.path(), 0.1, 0).unwrap(), &FIXTURES_END, 1e-5);
}
