//! What a program does after Ctrl-C or SIGTERM. Each test raises the signal in a process of its own.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::raise;
use sintered::prelude::*;
use sintered::train::{Ending, Fit};

use super::{Net, assert_says, childs_folder, listing, points, rerun, when};

/// A run of 5 steps, which gets `signal` after step `at`.
fn run(folder: Option<&Path>, signal: i32, at: u64) -> sintered::Result<Fit> {
    let net = Net::new(0, 0.0);
    let opt = Sgd::new(net.parameters(), 0.1);
    let trainer = folder.into_iter().fold(net.trainer(&opt), Trainer::folder);
    trainer.on_step(|status| when(status.step() == at, || raise(signal).unwrap())).fit(&points(37, 8))
}

#[test]
fn after_a_signal_no_later_fit_trains() {
    if let Some(folder) = childs_folder() {
        let signal = std::env::var("SIGNAL").unwrap().parse().unwrap();
        assert_eq!(run(Some(&folder.join("first")), signal, 3).unwrap().ending(), Ending::Interrupted);
        assert_says(run(Some(&folder.join("second")), signal, 0), &["asked to stop"]);
        assert_says(run(None, signal, 0), &["asked to stop"]);
        StopSignal::reset();
        return assert_eq!(run(Some(&folder.join("first")), signal, 0).unwrap().ending(), Ending::Finished);
    }
    for signal in [SIGTERM, SIGINT] {
        let folder = tempfile::tempdir().unwrap();
        let child = rerun(folder.path(), "").env("SIGNAL", signal.to_string()).output().unwrap();
        assert!(child.status.success(), "{child:?}");
        assert_eq!(listing(&folder), ["first"]);
    }
}

#[test]
fn a_program_that_ignores_how_a_fit_ended_is_ended_by_the_signal() {
    if let Some(folder) = childs_folder() {
        run(Some(&folder.join("run")), SIGTERM, 3).unwrap();
        return std::fs::write(folder.join("finished"), "").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(rerun(folder.path(), "").output().unwrap().status.signal(), Some(SIGTERM));
    assert_eq!(listing(&folder), ["run"]);
    assert_eq!(listing(folder.path().join("run/checkpoints")), ["lock", "step-000000003.safetensors"]);
}
