//! No command or call destroys earlier exports, runs or data unless it is told to.

use std::fs;
use std::path::Path;

use sintered::prelude::*;
use sintered_nnue::export::{Quantisation, Weights};
use sintered_nnue::formats::{Format, Mixer, Writer};
use sintered_nnue::{Architecture, Output, Trainer};
use tempfile::TempDir;

use crate::support::{CONFIG, POSITIONS, assert_fails, assert_refused, assert_refused_cleanly};
use crate::support::{games, listing, positions, project, read, run, tree};

/// A project whose run has exported `net-1` and `net-2`.
fn trained() -> TempDir {
    let folder = project("export.every = 1");
    run(&folder, "train net.toml");
    folder
}

fn configure(folder: &TempDir, training: &str, more: &str) {
    let config = CONFIG.replace("superbatches = 2,", training);
    fs::write(folder.path().join("net.toml"), format!("{config}{more}")).unwrap();
}

#[test]
fn a_new_run_is_refused_where_it_would_overwrite_exports() {
    let folder = trained();
    fs::remove_dir_all(folder.path().join("checkpoints/net")).unwrap();
    configure(&folder, "superbatches = 2,", "seed = 1");
    assert_refused_cleanly(&folder, "train net.toml", "net-1: it is of an earlier run");
    assert_refused_cleanly(&folder, "train net.toml", "--restart");
}

#[test]
fn a_run_cannot_start_from_an_export_that_it_would_replace() {
    let folder = trained();
    for from in ["net-2", "net-2/raw.bin", "../checkpoints/net-1/optimiser_state", "net/step-000000080.safetensors"] {
        configure(&folder, &format!("superbatches = 2, start_from = 'checkpoints/{from}',"), "");
        assert_refused_cleanly(&folder, "train net.toml --restart", "`start_from` names this run's own");
    }
    fs::remove_dir_all(folder.path().join("checkpoints/net")).unwrap();
    configure(&folder, "superbatches = 2, start_from = 'checkpoints/net-2',", "");
    assert_refused_cleanly(&folder, "train net.toml", "`start_from` names this run's own");
}

#[test]
fn a_run_goes_on_from_its_last_export_and_then_needs_it_no_more() {
    let folder = trained();
    fs::remove_dir_all(folder.path().join("checkpoints/net")).unwrap();
    configure(&folder, "superbatches = 3, first_superbatch = 3, start_from = 'checkpoints/net-2',", "");
    run(&folder, "train net.toml");
    assert_eq!(listing(folder.path().join("checkpoints")), ["net", "net-1", "net-2", "net-3"]);

    fs::remove_dir_all(folder.path().join("checkpoints/net-2")).unwrap();
    configure(&folder, "superbatches = 4, first_superbatch = 3, start_from = 'checkpoints/net-2',", "");
    assert!(run(&folder, "train net.toml").contains("resuming"));
}

#[test]
fn restarting_moves_the_earlier_run_and_its_exports_aside() {
    let folder = trained();
    let home = folder.path().join("checkpoints");
    let mut before = tree(&home);
    before.remove(Path::new("net/lock"));
    configure(&folder, "superbatches = 1,", "seed = 1");
    let log = run(&folder, "train net.toml --restart");
    assert_eq!(listing(&home), ["net", "net-1", "net.old-1"]);
    assert!(tree(home.join("net.old-1")) == before && log.contains("net.old-1"), "{log}");

    run(&folder, "train net.toml --restart");
    assert_eq!(listing(&home), ["net", "net-1", "net.old-1", "net.old-2"]);
}

#[test]
fn a_restart_that_cannot_take_a_step_moves_nothing() {
    let folder = trained();
    configure(&folder, "superbatches = 2,", "data.workers = 0");
    assert_refused_cleanly(&folder, "train net.toml --restart", "a loader has 1 to");
}

#[test]
fn a_resumed_run_keeps_the_exports_that_it_replaces() {
    let folder = trained();
    let home = folder.path().join("checkpoints");
    let (before, second) = (tree(&home), tree(home.join("net-2")));
    run(&folder, "train net.toml");
    assert!(tree(&home) == before);

    configure(&folder, "superbatches = 2,", "export.qa = 127");
    run(&folder, "train net.toml");
    assert!(tree(home.join("net.old-1/net-2")) == second && tree(home.join("net-2")) != second);

    for foreign in ["net-3", "net-70"] {
        fs::create_dir(home.join(foreign)).unwrap();
        fs::write(home.join(foreign).join("quantised.bin"), foreign).unwrap();
    }
    configure(&folder, "superbatches = 3,", "export.qa = 127");
    run(&folder, "train net.toml");
    assert_eq!(read(&home, "net.old-2/net-3/quantised.bin"), b"net-3");
    assert_eq!(read(&home, "net.old-2/net-70/quantised.bin"), b"net-70");
}

#[test]
fn logs_without_a_checkpoint_are_kept() {
    let folder = project("");
    fs::create_dir_all(folder.path().join("checkpoints/net")).unwrap();
    fs::write(folder.path().join("checkpoints/net/log.txt"), "1,32,0.5\n").unwrap();
    run(&folder, "train net.toml");
    assert_eq!(read(&folder, "checkpoints/net.old-1/net/log.txt"), b"1,32,0.5\n");
}

#[test]
fn a_run_and_an_export_never_share_a_folder() {
    let folder = trained();
    configure(&folder, "superbatches = 2,", "name = 'net-2'");
    assert_refused_cleanly(&folder, "train net.toml --restart", "net-2: it is an export");

    configure(&folder, "superbatches = 1,", "name = 'net-3'");
    run(&folder, "train net.toml");
    let other = tree(folder.path().join("checkpoints/net-3"));
    configure(&folder, "superbatches = 3,", "");
    assert_refused_cleanly(&folder, "train net.toml", "net-3: it is the folder of another run");
    configure(&folder, "superbatches = 4,", "");
    run(&folder, "train net.toml --restart");
    assert!(tree(folder.path().join("checkpoints/net-3")) == other);
}

#[test]
fn an_output_that_exists_is_replaced_only_with_force() {
    let folder = project("");
    let old = read(&folder, "games0.binpack");
    games(&folder, Format::Binpack, 2, 1);
    let copies = ["convert", "shuffle", "interleave"].map(|verb| format!("{verb} games1.binpack -o"));
    for words in copies.into_iter().chain(["generate --games 1".into()]) {
        fs::write(folder.path().join("old.binpack"), &old).unwrap();
        assert_refused_cleanly(&folder, &format!("data {words} old.binpack"), "old.binpack: it already exists");
        assert_refused(&folder, &format!("data {words} old.binpack"), "--force");
        run(&folder, &format!("data {words} old.binpack --force"));
        assert!(read(&folder, "old.binpack") != old && !positions(folder.path().join("old.binpack")).is_empty());
    }
}

#[test]
fn an_export_replaces_another_network_only_with_force() {
    let folder = trained();
    for output in ["", "-o checkpoints/net-2"] {
        run(&folder, &format!("export net.toml {output}"));
        run(&folder, &format!("export net.toml {output}"));
        assert_refused_cleanly(&folder, &format!("export net.toml --from checkpoints/net-1 {output}"), "--force");
    }
    run(&folder, "export net.toml --from checkpoints/net-1 --force");
    assert!(read(&folder, "checkpoints/net-export/raw.bin") == read(&folder, "checkpoints/net-1/raw.bin"));
}

#[test]
fn the_librarys_writers_keep_what_exists() {
    let folder = tempfile::tempdir().unwrap();
    let [input, old] = [0, 1].map(|seed| games(&folder, Format::Viri, 2, seed));
    let architecture = Architecture::default();
    let list = Quantisation::default().save_list(&architecture);
    let export = || list.write(&Weights::of(&architecture.build()?), &folder);
    export().unwrap();

    let (before, mixer) = (tree(&folder), || Mixer::open(&[&input], Format::Viri, 0).unwrap());
    assert_fails(Writer::create(&old, Format::Viri).and_then(Writer::finish), "it already exists");
    assert_fails(mixer().shuffle(&old, 1 << 20), "it already exists");
    assert_fails(mixer().interleave(&old), "it already exists");
    assert_fails(export(), "it holds another network");
    assert!(tree(&folder) == before);

    let late = folder.path().join("late.vf");
    let writer = Writer::create(&late, Format::Viri).unwrap();
    fs::write(&late, "written meanwhile").unwrap();
    assert_fails(writer.finish(), "it already exists");
}

#[test]
fn the_librarys_trainer_keeps_earlier_exports() {
    let (folder, architecture) = (tempfile::tempdir().unwrap(), Architecture::default());
    let fit = |restart: bool| {
        let net = architecture.build()?;
        let output = Output::new(&folder, "net").restart(restart);
        let optimizer = Sgd::new(net.parameters(), 0.0);
        let trainer = Trainer::new(&net, &optimizer, architecture.encoder()?).quiet(true).output(output);
        trainer.superbatches(1).batches_per_superbatch(2).batch_size(8).fit(&POSITIONS.clone().into())
    };
    fit(false).unwrap();
    fs::remove_dir_all(folder.path().join("net")).unwrap();
    let before = tree(&folder);
    assert_fails(fit(false), "it is of an earlier run");
    assert!(tree(&folder) == before);
    fit(true).unwrap();
    assert!(tree(folder.path().join("net.old-1")) == before);
}
