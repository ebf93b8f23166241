//! Checkpoints in a loop of the user's own.

use std::fs;
use std::path::Path;

use sintered::io::TensorFile;
use sintered::prelude::*;
use sintered::train::Checkpoint;

use super::{assert_says, bits, childs_folder, listing, rerun};

type Bytes = Vec<u8>;

fn file(step: u64) -> String {
    format!("step-{step:09}.safetensors")
}

fn filled(value: f32) -> Param {
    Param::new(Tensor::full([5000], value))
}

#[test]
#[cfg(unix)]
fn a_new_process_goes_on_with_moments_counts_and_schedule() {
    let run = |folder: &Path, expected: [f64; 3]| {
        let w = Param::new(Tensor::ones([1]));
        let opt = AdamW::new([&w], 0.1).weight_decay(0.01);
        let scheduler = Scheduler::new(&opt, |step| 0.1 * 0.5f64.powi(step as i32 / 2));
        let state = RunState::new().with("w", &w).with("opt", &opt).with("scheduler", &scheduler);
        let mut checkpoints = Checkpoints::open(folder).unwrap();
        let done = checkpoints.resume(&state).unwrap().map_or(0, |resumed| resumed.step());
        for want in expected {
            opt.zero_grad();
            w.tensor().square().sum().backward();
            opt.step();
            scheduler.step();
            assert!((w.tensor().item() - want).abs() < 1e-5, "{} is not {want}", w.tensor());
        }
        checkpoints.save(done + 3, &state).unwrap();
    };
    if let Some(folder) = childs_folder() {
        return run(&folder, [0.699288, 0.674785, 0.650459]);
    }
    let folder = tempfile::tempdir().unwrap();
    run(folder.path(), [0.899000, 0.798519, 0.748715]);
    assert!(rerun(folder.path(), "").output().unwrap().status.success());
    assert_eq!(listing(&folder), ["lock".into(), file(3), file(6)]);
}

/// Trains from whatever the folder holds up to step `until`, and gives each batch's targets and the last state.
fn noisy_run(folder: &Path, seed: u64, until: u64, compiled: bool) -> (Vec<Bytes>, Vec<(String, Bytes)>) {
    let data = with_generator(&Generator::new(9), || TensorDataset::new(Tensor::randn([37, 4]), Tensor::rand([37, 2])));
    manual_seed(seed);
    let loader = DataLoader::new(data.unwrap(), 8).shuffle(true).workers(2);
    let model = (Linear::new(4, 16), BatchNorm1d::new(16), Dropout::new(0.3), Linear::new(16, 1));
    let opt = Lookahead::new(AdamW::new(model.parameters(), 0.01)).period(3);
    let (ema, scheduler) = (Ema::new(model.parameters(), 0.9), Scheduler::new(&opt, ExponentialLr::new(0.01, 0.9)));
    let (blend, noise, losses) = (Hyper::new(1.0), Generator::fork(), Buffer::resizable(Tensor::zeros([0])));
    let state = (&model, &opt, &ema, &scheduler, &loader, &blend, &noise, &losses);
    let eager = |Batch { inputs, targets }: &Batch| {
        let x = inputs + with_generator(&noise, || Tensor::randn(inputs.shape()));
        let guess = model.3.forward(&model.2.forward(&model.1.forward(&model.0.forward(&x))));
        let (score, result) = (targets.narrow(1, 0, 1), targets.narrow(1, 1, 1));
        let loss = mse_loss(&guess, &(&result + (score - &result) * &blend));
        opt.zero_grad();
        loss.backward();
        opt.step();
        ema.update();
        loss
    };
    let fused = compile(eager);

    let mut checkpoints = Checkpoints::open(folder).unwrap();
    let mut step = checkpoints.resume(&state).unwrap().map_or(0, |resumed| resumed.step());
    let mut seen = Vec::new();
    for batch in (0..).flat_map(|_| loader.iter()).take((until - step) as usize).map(Result::unwrap) {
        let loss = if compiled { fused.call(&batch) } else { eager(&batch) };
        losses.set(Tensor::cat(&[&losses.tensor(), &loss.detach().reshape([1])], 0));
        scheduler.step();
        blend.set(blend.get() * 0.9);
        seen.push(batch.targets.to_bytes());
        step += 1;
    }
    checkpoints.save(step, &state).unwrap();
    (seen, bits(&state))
}

#[test]
fn a_run_stopped_anywhere_ends_with_the_bits_of_an_unbroken_one() {
    for compiled in [false, true] {
        let unbroken = noisy_run(tempfile::tempdir().unwrap().path(), 0, 13, compiled);
        for stop in [0, 4, 5, 7] {
            let folder = tempfile::tempdir().unwrap();
            let (before, _) = noisy_run(folder.path(), 0, stop, compiled);
            let (after, state) = noisy_run(folder.path(), 1, 13, compiled);
            assert!(([before, after].concat(), state) == unbroken, "stopped after {stop}, compiled: {compiled}");
        }
    }
}

#[test]
#[cfg(unix)]
fn a_save_that_fails_half_way_reports_it_and_loses_nothing() {
    if let Some(folder) = childs_folder() {
        let (mut checkpoints, state) = (Checkpoints::open(folder).unwrap().keep_last(1), (filled(0.0), filled(0.0)));
        checkpoints.resume(&state).unwrap();
        for step in [1, 2] {
            assert_says(checkpoints.save(step, &(filled(3.0), filled(4.0))), &[&file(step), "too large"]);
        }
        return;
    }
    let (folder, first) = (tempfile::tempdir().unwrap(), (filled(1.0), filled(2.0)));
    Checkpoints::open(&folder).unwrap().save(1, &first).unwrap();
    let child = rerun(folder.path(), "trap '' XFSZ; ulimit -f 30").output().unwrap();
    assert!(child.status.success(), "{child:?}");
    assert_eq!(listing(&folder), ["lock".into(), file(1)]);
    let loaded = (filled(0.0), filled(0.0));
    Checkpoints::open(&folder).unwrap().resume(&loaded).unwrap();
    assert_eq!(bits(&loaded), bits(&first));
}

#[test]
fn any_damage_is_reported_and_the_checkpoint_before_is_used() {
    let (folder, w) = (tempfile::tempdir().unwrap(), Param::new(Tensor::ones([2])));
    let mut checkpoints = Checkpoints::open(&folder).unwrap().setting("name", "x");
    checkpoints.save(1, &w).unwrap();
    w.set(Tensor::zeros([2]));
    let path = checkpoints.save_scored(2, &w, 0.5).unwrap();
    drop(checkpoints);
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 2;
        for bytes in [&flipped, &whole[..at]] {
            fs::write(&path, bytes).unwrap();
            assert!(Checkpoint::read(&path).is_err(), "byte {at}");
        }
    }
    let resumed = Checkpoints::open(&folder).unwrap().setting("name", "x").resume(&w).unwrap().unwrap();
    assert_eq!((resumed.step(), w.tensor().sum().item()), (1, 2.0));
    assert!(matches!(resumed.damaged(), [error] if error.to_string().contains(&file(2))));
    assert_eq!(listing(&folder), ["lock".into(), file(1), file(2) + ".damaged"]);
}

#[test]
fn a_lone_checkpoint_cut_in_half_is_an_error_that_changes_nothing() {
    let (folder, model) = (tempfile::tempdir().unwrap(), filled(7.0));
    let path = Checkpoints::open(&folder).unwrap().save(1, &filled(1.0)).unwrap();
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    assert_says(Checkpoints::open(&folder).unwrap().resume(&model), &["every checkpoint is damaged", "cut short"]);
    assert_eq!((bits(&model), listing(&folder)), (bits(&filled(7.0)), vec!["lock".into(), file(1)]));
}

#[test]
fn another_run_is_refused_with_the_differences() {
    let folder = tempfile::tempdir().unwrap();
    let open = |epochs: u32| Checkpoints::open(&folder).unwrap().setting("epochs", epochs);
    let loader = |size| DataLoader::new(TensorDataset::new(Tensor::zeros([9]), Tensor::zeros([9])).unwrap(), size);
    open(3).save(5, &(Linear::new(2, 3), loader(4))).unwrap();

    let differences =
        ["\"0.weight\" has shape [3, 2], but [4, 2]", "\"0.bias\" is extra", "epochs was \"3\", but is now"];
    assert_says(open(4).resume(&(Linear::new(2, 4).without_bias(), loader(4))), &differences);
    let other = (Linear::new(2, 3), loader(2));
    let before = bits(&other);
    assert_says(open(3).resume(&other), &["\"1.batch_size\" is 4, but 2 is needed"]);
    assert_eq!(bits(&other), before);

    let mut checkpoints = open(3);
    assert_says(checkpoints.save(9, &other), &["holds another run"]);
    checkpoints.clear().unwrap();
    checkpoints.save(1, &other).unwrap();
    assert_says(checkpoints.save(0, &other), &["after step 1"]);
    assert_eq!(listing(&folder), ["lock".into(), file(1)]);
}

#[test]
fn the_best_is_found_in_a_folder_that_is_opened_again() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Linear::new(2, 1));
    let mut checkpoints = Checkpoints::open(&folder).unwrap();
    let paths = [(1, 0.1), (2, 0.5)].map(|(step, loss)| checkpoints.save_scored(step, &model, loss).unwrap());
    drop(checkpoints);
    assert_eq!(Checkpoints::open(&folder).unwrap().best().as_ref(), Some(&paths[0]));
}

#[test]
fn the_last_few_and_the_best_stay() {
    let (folder, w) = (tempfile::tempdir().unwrap(), filled(0.0));
    for (step, score) in (1..).zip([f64::NAN, 0.5, 0.9, 0.9, 0.1, 0.2, 0.3]) {
        fs::write(folder.path().join(".sintered-left-by-a-kill"), "").unwrap();
        let mut checkpoints = Checkpoints::open(&folder).unwrap().keep_last(2).maximize();
        checkpoints.resume(&w).unwrap();
        checkpoints.save_scored(step, &w, score).unwrap();
        let best = checkpoints.best().map(|path| Checkpoint::read(path).unwrap().step());
        assert_eq!(best, (step > 1).then_some(step.min(3)));
    }
    assert_eq!(listing(&folder), ["lock".into(), file(3), file(6), file(7)]);
}

#[test]
fn saving_a_step_again_never_replaces_the_best_weights_with_worse() {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoints = Checkpoints::open(&folder).unwrap();
    let state = |weight, count| (filled(weight), Hyper::new(count));
    let best = || {
        let found = filled(0.0);
        Checkpoint::read_best(&folder).unwrap().load("0", &found).unwrap();
        bits(&found)
    };
    checkpoints.save_scored(5, &state(1.0, 0.0), 1.0).unwrap();
    for score in [3.0, 1.0, f64::NAN] {
        assert_says(checkpoints.save_scored(5, &state(2.0, 0.0), score), &["best checkpoint", "a later step"]);
    }
    checkpoints.save(5, &state(1.0, 1.0)).unwrap();
    assert_eq!(best(), bits(&filled(1.0)));

    checkpoints.save_scored(5, &state(3.0, 0.0), 0.5).unwrap();
    checkpoints.save_scored(6, &state(4.0, 0.0), 2.0).unwrap();
    checkpoints.save_scored(6, &state(5.0, 0.0), 3.0).unwrap();
    assert_eq!(best(), bits(&filled(3.0)));

    let without_parameters = |value| Buffer::new(Tensor::full([1], value));
    checkpoints.save_scored(7, &without_parameters(1.0), 0.1).unwrap();
    assert_says(checkpoints.save_scored(7, &without_parameters(2.0), 0.2), &["best checkpoint"]);
}

#[test]
fn weights_that_are_not_finite_replace_no_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoints = Checkpoints::open(&folder).unwrap().keep_last(1);
    checkpoints.save(1, &(filled(1.0), filled(1.0))).unwrap();
    assert_says(checkpoints.save(2, &(filled(1.0), filled(f32::NAN))), &["\"1\" is not finite after step 2"]);
    assert_eq!(listing(&folder), ["lock".into(), file(1)]);
}

#[test]
fn a_folder_serves_one_run_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let [mut first, mut second] = [(); 2].map(|()| Checkpoints::open(&folder).unwrap());
    first.resume(&()).unwrap();
    assert_says(second.resume(&()), &["another run is using this folder"]);
    assert_says(second.save(1, &()), &["another run is using this folder"]);
    assert_says(second.clear(), &["another run is using this folder"]);
    first.save(1, &()).unwrap();
    drop(first);
    assert_says(second.save(2, &()), &["holds another run"]);
}

#[test]
fn the_first_format_still_loads() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-1.safetensors");
    let folder = tempfile::tempdir().unwrap();
    let w = Param::new(Tensor::zeros([2]));
    let loader = DataLoader::new(TensorDataset::new(Tensor::zeros([5]), Tensor::arange(5)).unwrap(), 2);
    let state = RunState::new().with("w", &w).with("loader", &loader);
    let open = || Checkpoints::open(&folder).unwrap().setting("epochs", 3);
    fs::copy(&path, folder.path().join(file(12))).unwrap();
    let mut checkpoints = open();
    assert_eq!(checkpoints.resume(&state).unwrap().unwrap().step(), 12);
    assert_eq!((w.tensor().to_vec::<f32>(), checkpoints.best()), (vec![1.5, -2.0], checkpoints.latest()));
    assert_eq!(loader.iter().next().unwrap().unwrap().targets.to_vec::<i64>(), [2, 3]);
    assert_eq!(Generator::fork().next_u64(), with_generator(&Generator::new(4), Generator::fork).next_u64());
    assert_eq!(TensorFile::read(path).unwrap().metadata["sintered_checkpoint"], "1");
}

#[test]
#[cfg(unix)]
fn a_signal_asks_to_stop_only_while_someone_listens() {
    use std::os::unix::process::ExitStatusExt;

    use signal_hook::consts::{SIGINT, SIGTERM};
    use signal_hook::low_level::raise;

    if let Some(folder) = childs_folder() {
        let stop = StopSignal::catch().unwrap();
        assert!(!stop.requested());
        [SIGTERM, SIGTERM].into_iter().try_for_each(raise).unwrap();
        assert!(stop.requested());
        drop(stop);
        let stop = StopSignal::catch().unwrap();
        assert!(!stop.requested());
        raise(SIGINT).unwrap();
        fs::write(folder.join("requested"), stop.requested().to_string()).unwrap();
        if std::env::var_os("TWICE").is_some() {
            raise(SIGINT).unwrap();
        }
        drop(stop);
        return raise(SIGTERM).unwrap();
    }
    for (shell, signal) in [("", SIGTERM), ("export TWICE=1", SIGINT)] {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(rerun(folder.path(), shell).output().unwrap().status.signal(), Some(signal));
        assert_eq!(fs::read_to_string(folder.path().join("requested")).unwrap(), "true");
    }
}
