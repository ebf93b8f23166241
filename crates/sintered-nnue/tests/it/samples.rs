//! Checks on real files that cannot be shipped. `SINTERED_NNUE_SAMPLES` names their folder, and they need Python.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sintered::prelude::*;
use sintered_nnue::chess::{Chess768, Position};
use sintered_nnue::export::IntegerNetwork;
use sintered_nnue::formats::{FileEntry, Format, Reader};
use sintered_nnue::{Data, Encoder, GameResult, Sample};

use crate::loading::features;
use crate::support::{command, output, positions, run};

fn folder() -> PathBuf {
    Path::new(&std::env::var_os("SINTERED_NNUE_SAMPLES").expect("SINTERED_NNUE_SAMPLES is set")).canonicalize().unwrap()
}

#[track_caller]
fn assert_stats(file: &str, expected: &[&str]) {
    let stats = run(folder(), &format!("data stats {file}"));
    for line in expected {
        assert!(
            stats.lines().any(|found| found == *line || found.starts_with(&format!("{line} ("))),
            "{line}: {stats}"
        );
    }
}

/// The board and the side to move, the move, the score, the ply and the outcome.
fn first_entry(file: &str) -> (String, String, i16, u32, GameResult) {
    let mut first = None;
    let describe = |entry: &FileEntry<'_>| {
        let board = entry.board().to_string().split(' ').take(2).collect::<Vec<_>>().join(" ");
        first.get_or_insert((
            board,
            entry.played_move().unwrap().to_string(),
            entry.score(),
            entry.ply().unwrap(),
            entry.outcome(),
        ));
    };
    Reader::open(folder().join(file), Format::Binpack).unwrap().read(describe).unwrap();
    first.unwrap()
}

#[test]
#[ignore = "needs the sample files"]
fn bullets_positions_have_their_known_values() {
    let outcomes = ["losses for the mover: 5188", "draws for the mover: 6005", "wins for the mover: 5080"];
    let buckets = "material buckets: 2045, 2745, 2368, 1996, 1813, 2009, 1997, 1300";
    assert_stats(
        "chess-positions.bf",
        &[&outcomes[..], &["positions: 16273", "scores: -2000 to 2000", "in check: 1088", buckets]].concat(),
    );

    let all = positions(folder().join("chess-positions.bf"));
    assert!(all.iter().all(|position| position.spare() == [0; 3]));
    assert_eq!(all[0].to_string(), "r1bq1rk1/pp2bppp/2n2n2/2pp2B1/Q7/6P1/PPPNPPBP/R3K1NR w - - 0 1 | -343 | 0.0");
    let pairs = features(&Chess768, &all[0]);
    assert_eq!((all[0].kings(), pairs.len(), &pairs[..3]), ([4, 6], 30, &[(192, 632), (324, 764), (70, 510)][..]));
    assert_eq!(pairs.iter().fold((0, 0), |sum, pair| (sum.0 + pair.0, sum.1 + pair.1)), (9404, 9388));
}

#[test]
#[ignore = "needs the sample files"]
fn stockfishs_games_have_their_known_values_and_are_written_again_byte_for_byte() {
    let outcomes = ["losses for the mover: 133642", "draws for the mover: 167663", "wins for the mover: 133616"];
    let scores = ["positions: 434921", "sum of scores: 413711924", "without a score (32002): 10200"];
    assert_stats("stockfish-small.binpack", &[outcomes, scores].concat());
    let board = "2kr3q/1ppn4/p2p1b1n/P2P1pNB/7P/4RP2/1PP3P1/1KB4Q b";
    assert_eq!(first_entry("stockfish-small.binpack"), (board.into(), "f5f4".into(), -655, 33, GameResult::Loss));

    assert_stats("stockfish-tiny.binpack", &["positions: 3", "sum of scores: -167"]);
    let board = "1q5b/1r5k/4p2p/1b2P1pN/3p4/6PP/1nP3B1/1Q2B1K1 w";
    assert_eq!(first_entry("stockfish-tiny.binpack"), (board.into(), "c2c4".into(), -201, 68, GameResult::Draw));

    let scratch = tempfile::tempdir().unwrap();
    for file in ["stockfish-small.binpack", "stockfish-tiny.binpack"].map(|file| folder().join(file)) {
        output(command(&scratch, "data convert --force -o copy.binpack").arg(&file), "");
        assert!(fs::read(scratch.path().join("copy.binpack")).unwrap() == fs::read(&file).unwrap(), "{file:?}");
    }
}

const HELD_OUT: usize = 30_000;

/// The least loss that piece values and a bonus for the mover reach on these very positions.
fn material_loss(positions: &[Position]) -> f64 {
    let balance = |position: &Position| {
        let mut balance = [0.0f32; 6];
        position
            .pieces()
            .for_each(|piece| balance[piece.kind() as usize] += if piece.is_opponents() { -1.0 } else { 1.0 });
        balance
    };
    let inputs = Tensor::from_vec(positions.iter().flat_map(balance).collect(), [positions.len(), 6]);
    let (targets, model) = (Encoder::new(Chess768).batch(positions, 0.0).unwrap().targets, sintered_nnue::dense(6, 1));
    let optimizer = Adam::new(model.parameters(), 0.05);
    let step = |_| {
        let loss = mse_loss(&model.forward(&inputs).sigmoid(), &targets);
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        loss.item()
    };
    let losses: Vec<f64> = (0..800).map(step).collect();
    assert!((losses[700] - losses[799]).abs() < 1e-4 * losses[799], "the fit has settled");
    losses[799]
}

/// Trains on Stockfish's games, and checks `eval` against the Python script, which takes `arguments`.
fn train_and_compare(keys: &str, arguments: &[usize]) -> IntegerNetwork {
    let (scratch, games) = (tempfile::tempdir().unwrap(), folder().join("stockfish-small.binpack"));
    let config = format!("data.files = [{games:?}]\nvalidation.positions = {HELD_OUT}\nwdl = 0\n{keys}");
    fs::write(scratch.path().join("net.toml"), config).unwrap();
    print!("{}", run(&scratch, "train net.toml"));

    let text = run(folder(), "data head -n 30000 stockfish-small.binpack");
    let fens: String = text.lines().step_by(100).map(|line| format!("{line}\n")).collect();
    let (net, mut script) = (scratch.path().join("checkpoints/net-6/quantised.bin"), Command::new("python3"));
    script.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/evaluate.py")).arg(&net);
    let ours = output(&mut command(&scratch, "eval checkpoints/net-6 -"), &fens);
    assert_eq!(ours, output(script.args(arguments.iter().map(usize::to_string)), &fens));
    assert!(ours.lines().collect::<HashSet<_>>().len() > 200, "the scores are varied");
    IntegerNetwork::load(net).unwrap()
}

#[test]
#[ignore = "needs the sample files"]
fn a_plain_network_beats_material_and_an_independent_script_gets_its_integers() {
    // The file has only 4,304 games, which the usual weight decay lets a network learn by heart.
    let keys = "network.hidden = 128
        lr = { schedule = 'cosine', start = 0.001, end = 0.00002, straight_warmup = 100 }
        training = { superbatches = 6, batches_per_superbatch = 400, batch_size = 1024 }
        optimizer.tensors = { l0w.decay = 6, l1w.lr_scale = 5 }";
    let integers = train_and_compare(keys, &[128]);

    manual_seed(0);
    let held_out = Data::chess([folder().join("stockfish-small.binpack")]).unwrap().first(HELD_OUT).unwrap();
    let points = |score: f64| 1.0 / (1.0 + (-score / 400.0).exp());
    let error = |position| points(integers.evaluate(position).unwrap().into()) - points(position.score().into());
    let loss = held_out.iter().map(|position| error(position).powi(2)).sum::<f64>() / HELD_OUT as f64;
    let material = material_loss(&held_out);
    println!("held-out loss of the quantised network: {loss:.5}; of material alone: {material:.5}");
    assert!(loss < material);
}

#[test]
#[ignore = "needs the sample files"]
fn the_script_agrees_with_mirrored_king_buckets_a_factoriser_and_output_buckets() {
    let kings = Vec::from_iter((0..32).map(|square| if square < 4 { square / 2 } else { (1 + square / 4).min(3) }));
    let keys = format!(
        "training = {{ superbatches = 6, batches_per_superbatch = 50, batch_size = 1024 }}
        [network]\nhidden = 128\nmirrored = true\nfactoriser = true\noutput_buckets = 8\nking_buckets = {kings:?}"
    );
    train_and_compare(&keys, &[vec![128, 8], kings].concat());
}
