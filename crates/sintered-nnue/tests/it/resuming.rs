//! A run resumes only with the data, the schedules and the targets that it had, and runs of every format resume.

use std::fs;
use std::path::{Path, PathBuf};

use sintered::train::Checkpoint;
use sintered_nnue::chess::{KingBuckets, Position};
use sintered_nnue::formats::Format;
use sintered_nnue::{Architecture, BulletOptimizer, Curve, Data, Encoder, Output, Status, Target, Trainer};
use tempfile::TempDir;

use crate::support::{CONFIG, POSITIONS, assert_fails, assert_near, assert_refused_cleanly};
use crate::support::{floats, games, logged_losses, project, read, run, tree};

#[test]
fn a_file_that_was_reshuffled_in_place_is_refused() {
    let folder = project("");
    let path = games(&folder, Format::Bullet, 20, 0);
    let config = CONFIG.replace("games0.binpack", "games0.bulletformat");
    fs::write(folder.path().join("net.toml"), &config).unwrap();
    run(&folder, "train net.toml");
    fs::write(folder.path().join("net.toml"), config.replace("superbatches = 2", "superbatches = 3")).unwrap();

    let original = fs::read(&path).unwrap();
    run(&folder, "data shuffle games0.bulletformat -o shuffled.bf");
    let mut last_two_swapped = original.clone();
    last_two_swapped[original.len() - 64..].rotate_left(32);
    for changed in [read(&folder, "shuffled.bf"), last_two_swapped] {
        fs::write(&path, changed).unwrap();
        assert_refused_cleanly(&folder, "train net.toml", "the contents of games0.bulletformat have changed");
    }
    fs::write(&path, original).unwrap();
    assert!(run(&folder, "train net.toml").contains("superbatch 3/3"));
}

/// What the library's trainer is given.
#[derive(Clone)]
struct Recipe {
    data: Data<Position>,
    validation: Vec<Position>,
    superbatches: u64,
    lr: Curve,
    wdl: Curve,
    encoder: Encoder<KingBuckets>,
    network: &'static str,
}

impl Recipe {
    fn usual() -> Self {
        Self {
            data: POSITIONS.clone().into(),
            validation: POSITIONS[..16].to_vec(),
            superbatches: 2,
            lr: Curve::cosine(0.001, 0.0001),
            wdl: Curve::ramp(0.2, 0.4),
            encoder: Architecture::default().encoder().unwrap(),
            network: "hidden = 4",
        }
    }

    fn fit(self, folder: &Path) -> sintered::Result<Status> {
        let net = toml::from_str::<Architecture>(self.network).unwrap().build()?;
        Trainer::new(&net, &BulletOptimizer::adamw(&net), self.encoder)
            .superbatches(self.superbatches)
            .batches_per_superbatch(4)
            .batch_size(8)
            .lr(self.lr)
            .wdl(self.wdl)
            .validation(self.validation)
            .output(Output::new(folder, "net"))
            .quiet(true)
            .fit(&self.data)
    }
}

#[test]
fn the_librarys_trainer_names_what_differs_from_the_saved_run() {
    let (folder, usual) = (tempfile::tempdir().unwrap(), Recipe::usual);
    usual().fit(folder.path()).unwrap();
    let (before, reversed) = (tree(&folder), Vec::from_iter(POSITIONS.iter().rev().copied()));
    let cases = [
        (Recipe { data: reversed.into(), ..usual() }, "the contents of positions in memory have changed"),
        (Recipe { validation: POSITIONS[16..32].to_vec(), ..usual() }, "the validation positions have changed"),
        (Recipe { lr: Curve::cosine(0.05, 0.005), ..usual() }, "the learning rate at step 0 was"),
        (Recipe { lr: usual().lr.warmup(3), ..usual() }, "the learning rate at step 0 was"),
        (Recipe { wdl: Curve::ramp(0.2, 0.9), ..usual() }, "the wdl blend at step 4 was 0.4, but is now 0.9"),
        (Recipe { encoder: usual().encoder.target(Target::Sigmoid { scale: 200.0 }), ..usual() }, "the target was"),
        (Recipe { network: "hidden = 4\nactivation = 'crelu'", ..usual() }, "network.activation was \"screlu\""),
        (Recipe { superbatches: 1, ..usual() }, "it has come to step 8, which is more than the 4 asked for"),
    ];
    for (recipe, cause) in cases {
        assert_fails(recipe.fit(folder.path()), cause);
        assert!(tree(&folder) == before, "{cause}");
    }
    assert_eq!(Recipe { superbatches: 3, ..usual() }.fit(folder.path()).unwrap().superbatch, 3);
}

#[test]
fn the_first_format_of_the_fingerprints_is_still_read() {
    let (fixtures, folder) = first_release_run();
    fs::copy(fixtures.join("fingerprints-1.json"), folder.path().join("net/fingerprints.json")).unwrap();
    let games = read(&folder, "games.vf");
    change_a_score(&folder);
    assert_refused_cleanly(&folder, "train net.toml", "the contents of games.vf have changed");
    fs::write(folder.path().join("games.vf"), games).unwrap();
    assert!(run(&folder, "train net.toml").contains("superbatch 2/2"));
}

#[test]
fn a_run_without_fingerprints_resumes_and_gains_them() {
    let (_, folder) = first_release_run();
    assert!(run(&folder, "train net.toml").contains("superbatch 2/2"));
    change_a_score(&folder);
    assert_refused_cleanly(&folder, "train net.toml", "the contents of games.vf have changed");
}

/// A copy of a fixture whose run was stopped in the second of its three superbatches.
fn stopped_run(fixture: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("net")).unwrap();
    for (path, bytes) in tree(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture)) {
        if !path.starts_with("finished") && path != Path::new("net") {
            fs::write(folder.path().join(path), bytes).unwrap();
        }
    }
    folder
}

#[test]
fn a_stopped_run_of_each_format_ends_as_the_first_release_ended_it() {
    let finished = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1-stopped/finished");
    let cases = [("format-1-stopped", "cpu"), ("format-1-stopped", "cpu,cpu"), ("format-2-stopped", "cpu")];
    for (fixture, devices) in cases {
        let folder = stopped_run(fixture);
        let history = read(&folder, "net/log.txt");
        let printed = run(&folder, &format!("train net.toml --device {devices}"));
        assert!(printed.contains("resuming ./net after batch ") && printed.contains("2/3  loss 0.0493"), "{printed}");

        // Another instruction set rounds differently. A lost moment, rate or position would move weights by far more.
        assert_near(&floats(&read(&folder, "net-3/raw.bin")), &floats(&read(&finished, "raw.bin")), 1e-6);
        assert!(read(&folder, "net/log.txt").starts_with(&history));
        for log in ["log.txt", "validation.txt"] {
            let (got, want) = (logged_losses(folder.path().join("net").join(log)), logged_losses(finished.join(log)));
            assert_eq!(got.0, want.0);
            assert_near(&got.1, &want.1, 1e-6);
        }
        let scores = String::from_utf8(read(&folder, "net/log.csv")).unwrap();
        assert_eq!((scores.matches(",loss,").count(), scores.matches(",val_loss,").count()), (12, 3));
        assert_eq!(Checkpoint::read_best(folder.path().join("net")).unwrap().step(), 100);
        assert!(run(&folder, "train net.toml").contains("has done its 3 superbatches"));
    }
}

#[test]
fn a_run_resumes_with_another_number_of_ranks() {
    let folder = stopped_run("format-2-stopped");
    run(&folder, "train net.toml --device cpu,cpu,cpu");
    let finished = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1-stopped/finished");
    assert_near(&floats(&read(&folder, "net-3/raw.bin")), &floats(&read(&finished, "raw.bin")), 1e-6);
}

#[test]
fn a_run_of_format_1_is_still_refused_with_other_settings() {
    let folder = stopped_run("format-1-stopped");
    let config = fs::read_to_string(folder.path().join("net.toml")).unwrap();
    let cases = [
        ("start = 0.002", "start = 0.003", "the learning rate of batch 1 of superbatch 1 was"),
        ("batch_size = 512", "batch_size = 256", "the batch size was \"512\""),
        ("hidden = 2", "hidden = 4", "network.hidden was \"2\""),
        ("[\"games.vf\"]", "[\"games.vf\", \"games.vf\"]", "the data was"),
    ];
    for (old, new, cause) in cases {
        fs::write(folder.path().join("net.toml"), config.replace(old, new)).unwrap();
        assert_refused_cleanly(&folder, "train net.toml", cause);
    }
}

/// The fixtures' folder, and a copy of the run of format 1 with a second superbatch to do.
fn first_release_run() -> (PathBuf, TempDir) {
    let (fixtures, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), tempfile::tempdir().unwrap());
    fs::create_dir(folder.path().join("net")).unwrap();
    fs::write(folder.path().join("net/lock"), "").unwrap();
    for file in ["games.vf", "net/step-000000050.safetensors"] {
        fs::copy(fixtures.join("format-1").join(file), folder.path().join(file)).unwrap();
    }
    let config = fs::read_to_string(fixtures.join("format-1/net.toml")).unwrap();
    fs::write(folder.path().join("net.toml"), config.replace("superbatches = 1", "superbatches = 2")).unwrap();
    (fixtures, folder)
}

fn change_a_score(folder: &TempDir) {
    const FIRST_SCORE: usize = 34;
    let mut games = read(folder, "games.vf");
    games[FIRST_SCORE] ^= 1;
    fs::write(folder.path().join("games.vf"), games).unwrap();
}
