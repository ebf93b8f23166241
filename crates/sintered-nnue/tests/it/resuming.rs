//! A run resumes only with the data, the schedules and the targets that it had.

use std::fs;
use std::path::{Path, PathBuf};

use sintered_nnue::chess::{KingBuckets, Position};
use sintered_nnue::formats::Format;
use sintered_nnue::{Architecture, BulletOptimizer, Curve, Data, Encoder, Output, Status, Target, Trainer};
use tempfile::TempDir;

use crate::support::{CONFIG, POSITIONS, assert_fails, assert_refused_cleanly, games, project, read, run, tree};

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
        (Recipe { lr: Curve::cosine(0.05, 0.005), ..usual() }, "the learning rate of batch 1 of superbatch 1 was"),
        (Recipe { lr: usual().lr.warmup(3), ..usual() }, "the learning rate of batch 1 of superbatch 1 was"),
        (Recipe { wdl: Curve::ramp(0.2, 0.9), ..usual() }, "blend of batch 1 of superbatch 2 was 0.4, but is now 0.9"),
        (Recipe { encoder: usual().encoder.target(Target::Sigmoid { scale: 200.0 }), ..usual() }, "the target was"),
        (Recipe { network: "hidden = 4\nactivation = 'crelu'", ..usual() }, "network.activation = screlu"),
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

/// The fixtures' folder, and a copy of the run of format 1 with a second superbatch to do.
fn first_release_run() -> (PathBuf, TempDir) {
    let (fixtures, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), tempfile::tempdir().unwrap());
    fs::create_dir(folder.path().join("net")).unwrap();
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
