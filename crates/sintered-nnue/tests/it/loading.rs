//! Features, targets, and the loader.

use std::fs;

use sintered_nnue::chess::{Chess768, KingBuckets, MaterialBuckets, Position};
use sintered_nnue::formats::{Filter, Format};
use sintered_nnue::{Data, Encoder, GameResult, Inputs, Loader, OutputBuckets, Sample, Target};

use crate::support::{FORMATS, assert_fails, games, positions, sorted};

pub fn features<I: Inputs>(inputs: &I, position: &I::Position) -> Vec<(usize, usize)> {
    let mut pairs = Vec::new();
    inputs.for_each(position, |mover, opponent| pairs.push((mover, opponent)));
    pairs
}

#[test]
fn features_are_numbered_as_bullet_numbers_them() {
    // Turned for Black, its king is on g1, and White has a pawn on e7 and a king on b8.
    let position: Position = "6k1/8/8/8/8/8/4P3/1K6 b | 0 | 0.5".parse().unwrap();
    assert_eq!(features(&Chess768, &position), [(326, 766), (436, 12), (761, 321)]);
    let plain = KingBuckets::new(&Vec::from_iter(0..64)).unwrap();
    assert_eq!(features(&plain, &position)[1], (768 * 6 + 436, 768 + 12));
    let mirrored = KingBuckets::mirrored(&Vec::from_iter((0..32).rev())).unwrap();
    assert_eq!(features(&mirrored, &position)[1], (768 * 30 + 435, 768 * 30 + 12));
    assert_eq!((mirrored.features(), mirrored.buckets(&position)), (768 * 32, [30, 30]));

    let start: Position = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w | 0 | 0.5".parse().unwrap();
    assert_eq!([8, 3, 32].map(|count| MaterialBuckets::new(count).unwrap().bucket(&start)), [7, 2, 30]);
    assert_fails(KingBuckets::mirrored(&[0; 64]), "need 32 entries");
}

#[test]
fn targets_follow_their_formulas() {
    let won: Position = "6k1/8/8/8/8/8/4P3/1K6 w | 200 | 1-0".parse().unwrap();
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let targets = |target| Encoder::new(Chess768).target(target).batch(&[won], 0.25).unwrap().targets;
    assert!((targets(Target::Sigmoid { scale: 400.0 }).item() - (0.25 + 0.75 * sigmoid(0.5))).abs() < 1e-6);
    let rate = (1.0 + sigmoid(-70.0 / 380.0) - sigmoid(-470.0 / 380.0)) / 2.0;
    assert!((targets(Target::WinRate { offset: 270.0, scale: 380.0 }).item() - (0.25 + 0.75 * rate)).abs() < 1e-6);
    assert_eq!(targets(Target::GameResult).to_vec::<f32>(), [0.0, 0.0, 1.0]);
}

/// A game whose positions are numbers, which show in a batch as its weights.
#[derive(Clone, Copy)]
struct Numbered(u32);

impl Sample for Numbered {
    fn score(&self) -> f32 {
        0.0
    }

    fn outcome(&self) -> GameResult {
        GameResult::Win
    }
}

/// Ten features, which are whatever the function gives.
struct Given(fn(u32) -> Vec<usize>);

impl Inputs for Given {
    type Position = Numbered;

    fn features(&self) -> usize {
        10
    }

    fn max_active(&self) -> usize {
        2
    }

    fn for_each(&self, position: &Numbered, mut feature: impl FnMut(usize, usize)) {
        self.0(position.0).into_iter().for_each(|index| feature(0, index));
    }
}

fn loader(data: Data<Numbered>, features: fn(u32) -> Vec<usize>) -> Loader<Given> {
    Loader::new(data, Encoder::new(Given(features)).weight(|position| position.0 as f32), 100)
}

fn numbers(mut loader: Loader<Given>, batches: usize) -> Vec<u32> {
    let weights = (0..batches).flat_map(|_| loader.next_batch().unwrap().weights.as_ref().unwrap().to_vec::<f32>());
    weights.map(|weight| weight as u32).collect()
}

fn counting(range: std::ops::Range<u32>) -> Data<Numbered> {
    range.map(Numbered).collect::<Vec<_>>().into()
}

#[test]
fn a_pass_has_each_position_once_from_files_side_by_side_whatever_the_workers() {
    let folder = tempfile::tempdir().unwrap();
    let (records, text) = (folder.path().join("records"), folder.path().join("text"));
    fs::write(&records, Vec::from_iter((0..15_000).flat_map(u32::to_le_bytes))).unwrap();
    fs::write(&text, String::from_iter((15_000..20_000).map(|number| format!("{number}\r\n")))).unwrap();
    let data = Data::records(records, |&bytes| Ok(Numbered(u32::from_le_bytes(bytes)))).unwrap();
    let data = data.and(Data::lines(text, |line| Ok(Numbered(line.parse().unwrap()))).unwrap()).shuffle_buffer(3000);
    let read = |workers, seed| numbers(loader(data.clone(), |_| vec![1]).workers(workers).seed(seed), 400);

    let all = read(1, 0);
    assert!(all == read(3, 0) && all != read(1, 1) && all[..20_000] != all[20_000..]);
    for some in all.chunks(1000) {
        assert!((120..380).contains(&some.iter().filter(|&&number| number >= 15_000).count()));
    }
    for pass in all.chunks(20_000) {
        let mut pass = pass.to_vec();
        pass.sort_unstable();
        assert!(pass.into_iter().eq(0..20_000));
    }
}

/// A saved position points into this order, so a run could not resume with another.
#[test]
fn the_order_for_a_seed_is_that_of_the_first_release() {
    let order = numbers(loader(counting(0..1000).shuffle_buffer(300), |_| vec![]).seed(7), 12);
    assert_eq!([0, 1, 511, 512, 999, 1000].map(|index| order[index]), [360, 452, 23, 555, 876, 345]);
}

#[test]
fn shards_together_give_each_batch_of_one_loader() {
    let shard = |index, count| loader(counting(0..1050).shuffle_buffer(300), |_| vec![]).shard(index, count);
    let whole = numbers(shard(0, 1), 25);
    let parts = [(0, 34), (1, 33), (2, 33)].map(|(index, size)| (numbers(shard(index, 3), 25), size));
    for (number, batch) in whole.chunks(100).enumerate() {
        let mut joined = Vec::from_iter(parts.iter().flat_map(|(part, size)| &part[number * size..][..*size]));
        let mut batch = Vec::from_iter(batch);
        joined.sort_unstable();
        batch.sort_unstable();
        assert_eq!(joined, batch);
    }
    assert_fails(shard(0, 101).next_batch(), "101 ranks cannot share a batch of 100");
    assert_fails(shard(2, 2).next_batch(), "no shard 2 of 2");
}

#[test]
fn without_a_buffer_the_order_is_kept_and_data_smaller_than_a_batch_repeats() {
    let odd = counting(0..6).filter(|position| position.0 % 2 == 1).shuffle_buffer(0);
    assert!(numbers(loader(odd, |_| vec![]), 3).into_iter().eq([1, 3, 5].into_iter().cycle().take(300)));
}

#[test]
fn held_out_positions_are_not_trained_on_in_any_format() {
    let folder = tempfile::tempdir().unwrap();
    for format in FORMATS {
        let path = games(&folder, format, 12, 0);
        let mut data = Data::chess_file(&path, format, |entry| Filter::default().keeps(entry)).unwrap();
        let (held, all) = (data.hold_out(300).unwrap(), positions(&path));
        let rest = data.first(usize::MAX).unwrap();
        assert!(
            held == all[..300] && all.ends_with(&rest) && (300..900).contains(&(all.len() - rest.len())),
            "{format}"
        );
    }
    let path = games(&folder, Format::Binpack, 12, 0);
    let usual = sintered_nnue::SelfPlay::new(12, 0).positions(&Filter::usual(Format::Binpack)).unwrap();
    assert_eq!(sorted(&Data::chess([path]).unwrap().first(usize::MAX).unwrap()), sorted(&usual));
}

#[test]
fn a_fault_in_a_worker_reaches_the_caller_with_its_cause() {
    type Case = (fn(u32) -> Vec<usize>, &'static str);
    let cases: [Case; 4] = [
        (|number| vec![if number == 237 { 10 } else { 0 }], "sample 37 has feature 10, but the input has 10 features"),
        (|number| vec![if number == 237 { usize::MAX } else { 0 }], "sample 37 has feature 18446744073709551615"),
        (|number| vec![0; if number == 237 { 3 } else { 1 }], "sample 37 has 3 active features"),
        (|number| if number == 237 { panic!("no features for {number}") } else { vec![] }, "no features for 237"),
    ];
    for (features, cause) in cases {
        let mut loader = loader(counting(0..1000).shuffle_buffer(0), features).workers(2);
        (0..2).for_each(|_| _ = loader.next_batch().unwrap());
        (0..2).for_each(|_| assert_fails(loader.next_batch(), cause));
    }
    assert_fails(
        loader(counting(0..1000).filter(|_| false), |_| vec![]).next_batch(),
        "no position is left to train on",
    );
    assert_fails(loader(counting(0..0), |_| vec![]).next_batch(), "no position is left to train on");
    assert_fails(loader(counting(0..9).filter(|_| panic!("a bad filter")), |_| vec![]).next_batch(), "a bad filter");
}
