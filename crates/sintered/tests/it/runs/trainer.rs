//! The trainer against loops written by hand, and against itself when it is stopped.

use std::path::Path;

use sintered::prelude::*;
use sintered::train::{Checkpoint, Ending, Fit};

use super::{Net, assert_near, assert_says, bits, listing, logged, points, when};

#[test]
fn it_takes_the_steps_of_a_loop_written_by_hand() {
    let schedule = || ExponentialLr::new(0.3, 0.9);
    let (net, loader) = (Net::new(0, 0.2), points(37, 8));
    let opt = Sgd::new(net.parameters(), 0.0).momentum(0.9);
    let (scheduler, ema) = (Scheduler::new(&opt, schedule()), Ema::new(net.parameters(), 0.5));
    let mut last_epoch = Vec::new();
    for batch in loader.iter().chain(loader.iter()).map(Result::unwrap) {
        let loss = cross_entropy(&net.logits(&batch.inputs), &batch.targets);
        opt.zero_grad();
        loss.backward();
        clip_grad_value(net.parameters(), 0.1);
        clip_grad_norm(net.parameters(), 0.3);
        opt.step();
        ema.update();
        scheduler.step();
        last_epoch.push(loss.item() * batch.targets.numel() as f64 / 37.0);
    }
    let held_out = points(21, 8);
    let (x, y) = (held_out.dataset().inputs(), held_out.dataset().targets());
    let logits = ema.averaged(|| evaluating(|| net.logits(x)));
    let accuracy = logits.argmax(-1).eq(y).cast(DType::F32).mean();
    let want = [last_epoch[5..].iter().sum(), cross_entropy(&logits, y).item(), accuracy.item()];

    for eager in [false, true] {
        let trained = Net::new(0, 0.2);
        let (opt, ema) = (Sgd::new(trained.parameters(), 0.0).momentum(0.9), Ema::new(trained.parameters(), 0.5));
        let trainer = trained.trainer(&opt).epochs(2).schedule(schedule()).ema(&ema).validation(&held_out).eager(eager);
        let mut trainer = trainer.clip_grad_value(0.1).clip_grad_norm(0.3).log_every(3);
        let fit = trainer.fit(&points(37, 8)).unwrap();
        assert_eq!((fit.ending(), fit.steps(), fit.epochs()), (Ending::Finished, 10, 2));
        assert_near(&trained.weights(), &net.weights(), 1e-5);
        assert_near(&["loss", "val_loss", "val_accuracy"].map(|name| fit.scores().get(name).unwrap()), &want, 1e-5);
        assert_eq!(trainer.evaluate(&held_out).unwrap().get("loss"), fit.scores().get("val_loss"));
    }
}

#[test]
fn accumulated_batches_count_as_one() {
    let run = |batch_size, accumulate| {
        let net = Net::new(0, 0.0);
        let opt = Sgd::new(net.parameters(), 0.5);
        let fit = net.trainer(&opt).epochs(2).accumulate(accumulate).fit(&points(31, batch_size)).unwrap();
        assert_eq!(fit.steps(), 6);
        net.weights()
    };
    for (batch_size, accumulate) in [(4, 3), (6, 2), (1, 12)] {
        assert_near(&run(batch_size, accumulate), &run(12, 1), 1e-5);
    }
}

#[test]
fn half_precision_skips_the_steps_that_overflow() {
    let run = |precision| {
        let net = Net::new(0, 0.0);
        let opt = Adam::new(net.parameters(), 0.02);
        let steep = |batch: &Batch| cross_entropy(&net.logits(&batch.inputs), &batch.targets) * 1000.0;
        let mut trainer = Trainer::new(&net, &opt, steep).quiet(true).steps(150).accumulate(2).precision(precision);
        let loss = trainer.fit(&points(256, 16)).unwrap().scores().get("loss").unwrap();
        (loss / 1000.0, opt.state_dict()["groups.0.state.head.bias.step"].item())
    };
    let (full, half) = (run(Precision::F32), run(Precision::F16));
    assert!(full.1 == 150.0 && (135.0..150.0).contains(&half.1) && half.0 < full.0 + 0.05, "{full:?} {half:?}");
}

/// A run with all that has state. It stops after step `stop`, or at the validation of step `-stop`.
fn busy_run(folder: &Path, stop: i64) -> Fit {
    let (net, held_out) = (Net::new(0, 0.3), points(11, 4));
    let (opt, ema) = (Lookahead::new(Adam::new(net.parameters(), 0.05)).period(3), Ema::new(net.parameters(), 0.9));
    let plateau = ReduceOnPlateau::new(&opt).patience(0).threshold(0.5);
    let trainer = net.trainer(&opt).epochs(3).accumulate(2).ema(&ema).validation(&held_out).log_every(2);
    (trainer.metric(Confusion::new(0..3)).folder(folder).checkpoint_every(2).state("plateau", &plateau))
        .on_step(|status| when(status.step() as i64 == stop, || status.stop()))
        .on_review(|status| {
            plateau.step(status.scores().unwrap().get("val_loss").unwrap());
            when(status.step() as i64 == -stop, || status.stop())
        })
        .fit(&points(37, 8))
        .unwrap()
}

#[test]
fn a_run_stopped_at_any_step_ends_with_the_same_files() {
    let last = |folder: &Path| std::fs::read(folder.join("checkpoints/step-000000009.safetensors")).unwrap();
    let unbroken = tempfile::tempdir().unwrap();
    let fit = busy_run(unbroken.path(), 0);
    assert_eq!(busy_run(unbroken.path(), 0).scores(), fit.scores(), "a finished run is only scored again");
    for stop in (1..=9).chain([-3]) {
        let folder = tempfile::tempdir().unwrap();
        let stopped = busy_run(folder.path(), stop);
        assert_eq!((stopped.ending(), stopped.steps()), (Ending::Interrupted, stop.unsigned_abs()));
        assert_eq!(busy_run(folder.path(), 0).scores(), fit.scores());
        assert!(last(folder.path()) == last(unbroken.path()), "stopped at {stop}");
        assert_eq!(logged(&folder), logged(&unbroken));
    }
}

#[test]
fn patience_runs_out_and_the_best_model_comes_back() {
    let (folder, net, held_out) = (tempfile::tempdir().unwrap(), Net::new(0, 0.0), points(20, 20));
    let opt = Sgd::new(net.parameters(), 0.0);
    let mut validations = Vec::new();
    let fit = (net.trainer(&opt).steps(100).review_every(2).validation(&held_out).patience(3).restore_best(true))
        .schedule(|step| if step < 4 { 0.1 } else { 0.0 })
        .folder(folder.path())
        .keep_last(1)
        .on_step(|status| when(status.step() > 4, || net.head.weight().set(net.head.weight().tensor() * 9.0)))
        .on_review(|status| {
            validations.push((status.step(), status.scores().unwrap().clone(), bits(&net)));
            Ok(())
        })
        .fit(&points(37, 8))
        .unwrap();
    assert_eq!((fit.ending(), fit.steps(), validations.len()), (Ending::StoppedEarly, 10, 5));
    assert!((4, fit.scores().clone(), bits(&net)) == validations[1]);
    assert_eq!(
        listing(folder.path().join("checkpoints")),
        ["lock", "step-000000004.safetensors", "step-000000010.safetensors"]
    );
}

#[test]
fn a_loss_that_is_not_finite_ends_the_run_and_keeps_the_good_checkpoint() {
    let (folder, net, spike) = (tempfile::tempdir().unwrap(), Net::new(0, 0.0), Hyper::new(0.0));
    let opt = Sgd::new(net.parameters(), 0.1);
    let forward = |batch: &Batch| cross_entropy(&net.logits(&batch.inputs), &batch.targets) + &spike;
    let outcome =
        (Trainer::new(&net, &opt, forward).quiet(true).folder(folder.path()).checkpoint_every(2).keep_last(1))
            .on_step(|status| when(status.step() == 2, || spike.set(f64::INFINITY)))
            .fit(&points(37, 4));
    assert_says(outcome, &["the loss was inf in one of steps 1 to 4", "step-000000002.safetensors"]);
    assert_eq!(listing(folder.path().join("checkpoints")), ["lock", "step-000000002.safetensors"]);
    Checkpoint::read(folder.path().join("checkpoints/step-000000002.safetensors"))
        .unwrap()
        .load("model", &net)
        .unwrap();
    assert!(
        std::fs::read_to_string(folder.path().join("report.html"))
            .unwrap()
            .contains("failed: Trainer: the loss was inf")
    );
}

#[test]
#[cfg(unix)]
fn a_signal_saves_and_stops() {
    let run = |folder: &Path, signal_at: u64| {
        let net = Net::new(0, 0.0);
        let opt = Sgd::new(net.parameters(), 0.1);
        let terminate = || signal_hook::low_level::raise(signal_hook::consts::SIGTERM).unwrap();
        let trainer = net.trainer(&opt).folder(folder);
        let fit = trainer.on_step(|status| when(status.step() == signal_at, terminate)).fit(&points(37, 8));
        fit.map(|fit| (fit.ending(), fit.steps())).unwrap()
    };
    if let Some(folder) = super::childs_folder() {
        return assert_eq!(run(&folder, 3), (Ending::Interrupted, 3));
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(super::rerun(folder.path(), "").output().unwrap().status.success());
    assert_eq!(run(folder.path(), 1), (Ending::Finished, 5));
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let (folder, net, stray) = (tempfile::tempdir().unwrap(), Net::new(0, 0.0), Param::new(Tensor::zeros([1])));
    let (opt, loader, nothing) = (Sgd::new(net.parameters(), 0.1), points(9, 4), points(3, 4).drop_last(true));
    assert_says(
        net.trainer(&opt).maximize("val_accuracy").fit(&loader),
        &["no score \"val_accuracy\"", "\"accuracy\""],
    );
    assert_says(net.trainer(&opt).restore_best(true).fit(&loader), &["needs a `folder`"]);
    assert_says(net.trainer(&opt).steps(5).fit(&nothing), &["epoch 0 has no batches"]);
    assert_says(net.trainer(&opt).validation(&nothing).fit(&loader), &["has no batches"]);
    assert_says(net.trainer(&Sgd::new([&stray], 0.1)).fit(&loader), &["1 of the optimiser's parameters"]);

    net.trainer(&opt).folder(folder.path()).fit(&loader).unwrap();
    let before = logged(&folder);
    assert_says(net.trainer(&opt).folder(folder.path()).accumulate(2).fit(&loader), &["accumulate\" is 1, but 2"]);
    assert_eq!(logged(&folder), before);
    assert_eq!(net.trainer(&opt).folder(folder.path()).accumulate(2).resume(false).fit(&loader).unwrap().steps(), 2);
}

#[test]
fn the_restored_model_has_the_score_that_its_average_was_given() {
    for eager in [false, true] {
        let (folder, net, held_out) = (tempfile::tempdir().unwrap(), Net::new(0, 0.0), points(20, 20));
        // A parameter outside the model is restored with it.
        let gain = Param::new(Tensor::ones([1]));
        let all: Vec<Param> = net.parameters().into_iter().map(|(_, param)| param).chain([gain.clone()]).collect();
        let (opt, ema) = (Sgd::new(all.clone(), 0.0), Ema::new(all, 0.8));
        let loss = |batch: &Batch| cross_entropy(&(net.logits(&batch.inputs) * gain.tensor()), &batch.targets);
        let mut best = f64::INFINITY;
        let fit = (Trainer::new(&net, &opt, loss).quiet(true).eager(eager).epochs(3).state("gain", &gain))
            .schedule(|step| if step < 10 { 0.3 } else { 0.0 })
            .on_step(|status| when(status.step() == 11, || gain.set(gain.tensor() * -3.0)))
            .on_review(|status| when(true, || best = best.min(status.scores().unwrap().get("val_loss").unwrap())))
            .ema(&ema)
            .validation(&held_out)
            .restore_best(true)
            .folder(folder.path())
            .fit(&points(37, 8))
            .unwrap();
        let score = || loss(&held_out.iter().next().unwrap().unwrap()).item();
        assert_near(&[score(), ema.averaged(score), fit.scores().get("val_loss").unwrap()], &[best; 3], 1e-6);
    }
}

#[test]
fn a_loss_that_takes_gradients_is_validated_inside_enable_grad() {
    for eager in [true, false] {
        let (model, data) = (Linear::new(4, 1), points(16, 8));
        let opt = Sgd::new(model.parameters(), 0.1);
        let forward = |batch: &Batch| {
            sintered::enable_grad(|| {
                let x = batch.inputs.with_grad();
                let slopes = Backward::new(&model.forward(&x).sum()).create_graph(true).grad(&[&x]);
                Outcome::new(slopes[0].square().mean())
            })
        };
        let mean_square = || model.weight().tensor().square().mean().item();
        let before = mean_square();
        let fit = Trainer::new(&model, &opt, forward).eager(eager).quiet(true).validation(&data).fit(&data).unwrap();
        // Each of the two steps shrinks the weights by 5%, and validation takes none.
        let after = before * 0.95f64.powi(4);
        assert_near(&[fit.scores().get("val_loss").unwrap(), mean_square()], &[after; 2], 1e-6);
    }
}

#[test]
fn callbacks_come_in_the_order_of_the_loop_and_see_the_running_scores() {
    let (folder, events) = (tempfile::tempdir().unwrap(), std::cell::RefCell::new(Vec::new()));
    let note = |event: &str, status: &sintered::train::Status<'_>| {
        let scored = if status.scores().is_some() { " scored" } else { "" };
        events.borrow_mut().push(format!("{event} {}+{}{scored}", status.step(), status.steps_since_validation()));
        Ok(())
    };
    let (mut running, mut validated) = (Vec::new(), Vec::new());
    for steps in [3, 4] {
        let net = Net::new(0, 0.0);
        let opt = Sgd::new(net.parameters(), 0.1);
        (net.trainer(&opt).steps(steps).review_every(3).log_every(2).checkpoint_every(2).folder(folder.path()))
            .on_start(|status| note("start", status))
            .on_step(|status| note("step", status))
            .on_review(|status| note("validation", status))
            .on_checkpoint(|status| note("checkpoint", status))
            .on_step(|status| status.running_scores().map(|scores| running.push(scores)))
            .on_review(|status| when(true, || validated.push(status.scores().unwrap().clone())))
            .fit(&points(37, 8))
            .unwrap();
    }
    let first =
        "start 0+0, step 1+1, step 2+2 scored, checkpoint 2+2, step 3+3, validation 3+0 scored, checkpoint 3+0 scored";
    let second = "start 3+0, step 4+1 scored, checkpoint 4+1, validation 4+0 scored, checkpoint 4+0 scored";
    assert_eq!(events.take().join(", "), format!("{first}, {second}"));
    assert_eq!(running[2..], validated);
}
