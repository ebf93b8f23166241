//! A folder that holds an earlier run, and one that is only read.

use std::fs;
use std::path::Path;

use sintered::prelude::*;
use sintered::train::{Checkpoint, Fit, RunLog};
use sintered::{Error, Result};

use super::{Net, assert_says, contents, listing, logged, points, when};

/// A run of 5 steps, unless it fails after step `fails_at`.
fn run(folder: &Path, rate: f64, resume: bool, fails_at: u64) -> Result<Fit> {
    let net = Net::new(0, 0.0);
    let opt = Sgd::new(net.parameters(), rate);
    (net.trainer(&opt).folder(folder).resume(resume).log_every(2))
        .on_step(|status| if status.step() == fails_at { Err(Error::other("no more")) } else { Ok(()) })
        .fit(&points(37, 8))
}

#[test]
fn a_new_run_that_fails_at_once_leaves_the_earlier_one_in_place() {
    let folder = tempfile::tempdir().unwrap();
    run(folder.path(), 0.1, true, 0).unwrap();
    let earlier = contents(&folder);
    assert_says(run(folder.path(), 0.2, false, 1), &["no more"]);
    assert!(contents(&folder) == earlier);
}

#[test]
fn a_new_run_moves_each_earlier_one_aside_whole() {
    let folder = tempfile::tempdir().unwrap();
    run(folder.path(), 0.1, true, 0).unwrap();
    let mut first = contents(&folder);
    first.retain(|path, _| !path.ends_with("lock"));
    run(folder.path(), 0.2, false, 0).unwrap();
    let second = logged(&folder);
    assert_says(run(folder.path(), 0.3, false, 3), &["no more"]);

    assert!(contents(folder.path().join("earlier-1")) == first);
    assert_eq!(logged(folder.path().join("earlier-2")), second);
    assert_eq!(run(&folder.path().join("earlier-2"), 0.2, true, 1).unwrap().steps(), 5, "it is a finished run");
}

#[test]
fn a_log_without_a_checkpoint_is_moved_aside() {
    let folder = tempfile::tempdir().unwrap();
    assert_says(run(folder.path(), 0.1, true, 3), &["no more"]);
    let first = logged(&folder);
    run(folder.path(), 0.2, true, 0).unwrap();
    let second = logged(&folder);
    RunLog::open(&folder, 0).unwrap();
    RunLog::open(&folder, 0).unwrap();
    assert_eq!([logged(folder.path().join("earlier-1")), logged(folder.path().join("earlier-2"))], [first, second]);
    assert!(!folder.path().join("earlier-3").exists(), "a log without rows is not worth keeping");
}

#[test]
fn cleared_checkpoints_stay_until_the_new_run_has_one() {
    let (folder, w) = (tempfile::tempdir().unwrap(), Param::new(Tensor::ones([1])));
    let earlier = fs::read(Checkpoints::open(&folder).unwrap().save(7, &w).unwrap()).unwrap();
    let mut checkpoints = Checkpoints::open(&folder).unwrap();
    checkpoints.clear().unwrap();
    assert!(contents(&folder).values().any(|bytes| *bytes == earlier));
    checkpoints.save(1, &w).unwrap();
    assert_eq!(listing(&folder), ["lock", "step-000000001.safetensors"]);
}

#[test]
fn checkpoints_that_are_set_aside_stay() {
    let (folder, w) = (tempfile::tempdir().unwrap(), Param::new(Tensor::ones([1])));
    for step in [7, 5, 3] {
        let mut checkpoints = Checkpoints::open(&folder).unwrap();
        checkpoints.set_aside().unwrap();
        checkpoints.save_scored(step, &w, 0.5).unwrap();
    }
    let steps =
        ["earlier-1", "earlier-2", ""].map(|name| Checkpoint::read_best(folder.path().join(name)).unwrap().step());
    assert_eq!(steps, [7, 5, 3]);
}

#[test]
fn reading_the_best_says_why_there_is_none() {
    let folder = tempfile::tempdir().unwrap();
    assert_says(Checkpoint::read_best(folder.path().join("mistyped")), &["mistyped: it does not exist"]);
    assert_says(Checkpoint::read_best(&folder), &["holds no checkpoint"]);
    assert!(listing(&folder).is_empty());
    Checkpoints::open(folder.path().join("unscored")).unwrap().save(1, &()).unwrap();
    assert_says(Checkpoint::read_best(folder.path().join("unscored")), &["with a score"]);
    run(folder.path(), 0.1, true, 0).unwrap();
    assert_eq!(Checkpoint::read_best(&folder).unwrap().step(), 5);
}

#[test]
fn a_best_checkpoint_that_has_gone_is_not_passed_over() {
    let (folder, net) = (tempfile::tempdir().unwrap(), Net::new(0, 0.0));
    let opt = Sgd::new(net.parameters(), 0.1);
    let fit =
        || net.trainer(&opt).epochs(2).maximize("loss").restore_best(true).folder(folder.path()).fit(&points(37, 8));
    fit().unwrap();
    fs::remove_file(folder.path().join("checkpoints/step-000000005.safetensors")).unwrap();
    assert_says(fit(), &["best checkpoint has been removed"]);
}

fn best_step(folder: &Path) -> Option<u64> {
    let best = Checkpoints::open(folder.join("checkpoints")).unwrap().best();
    best.map(|path| Checkpoint::read(path).unwrap().step())
}

#[test]
fn the_best_is_found_during_training() {
    let (folder, net, mut found) = (tempfile::tempdir().unwrap(), Net::new(0, 0.0), Vec::new());
    let opt = Sgd::new(net.parameters(), 0.1);
    (net.trainer(&opt).epochs(2).folder(folder.path()))
        .on_step(|status| when(status.step() % 4 == 0, || found.push(best_step(folder.path()))))
        .fit(&points(37, 8))
        .unwrap();
    assert_eq!(found, [None, Some(5)]);
}

#[test]
fn looking_for_the_best_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(best_step(&folder.path().join("mistyped")), None);
    assert!(listing(&folder).is_empty());

    run(folder.path(), 0.1, true, 0).unwrap();
    let checkpoints = folder.path().join("checkpoints");
    fs::remove_file(checkpoints.join("lock")).unwrap();
    let (before, writable) = (contents(&folder), fs::metadata(&checkpoints).unwrap().permissions());
    let mut read_only = writable.clone();
    read_only.set_readonly(true);
    fs::set_permissions(&checkpoints, read_only).unwrap();
    assert_eq!(best_step(folder.path()), Some(5));
    fs::set_permissions(&checkpoints, writable).unwrap();
    assert!(contents(&folder) == before);
}
