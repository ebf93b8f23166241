//! Saved positions, shards, weights, orders and streams.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier};

use sintered::data::{Shard, Stream, StreamLoader, StreamReader};
use sintered::prelude::*;

use super::assert_says;

fn numbers(count: usize, batch_size: usize) -> DataLoader<TensorDataset> {
    DataLoader::new(TensorDataset::new(Tensor::zeros([count]), Tensor::arange(count)).unwrap(), batch_size).seed(1)
}

fn targets(batches: impl Iterator<Item = sintered::Result<Batch>>) -> Vec<Vec<i64>> {
    batches.map(|batch| batch.unwrap().targets.to_vec()).collect()
}

#[test]
fn an_abandoned_epoch_is_over_unless_its_position_is_loaded() {
    let loader = numbers(10, 3).shuffle(true);
    let epochs = [targets(loader.iter()), targets(loader.iter())];
    assert_eq!(loader.next_epoch(), 2);
    for taken in 0..=4 {
        loader.set_epoch(0);
        loader.iter().take(taken).for_each(drop);
        let saved = loader.state_dict();
        assert_eq!(targets(loader.iter()), epochs[1]);
        loader.load_state_dict(saved).unwrap();
        assert_eq!((loader.next_epoch(), targets(loader.iter())), (0, epochs[0][taken..].to_vec()));
        assert_eq!(targets(loader.iter()), epochs[1]);
    }
}

#[test]
fn shards_together_give_the_batches_of_one_loader() {
    for (count, shards) in [(17, 1), (17, 2), (17, 3), (18, 5), (3, 9)] {
        let whole = targets(numbers(count, 8).shuffle(true).iter());
        let mut joined = vec![Vec::<i64>::new(); whole.len()];
        for shard in 0..shards {
            let loader = numbers(count, 8).shuffle(true).shard(shard, shards);
            assert_eq!(loader.len(), whole.len());
            for (batch, joined) in loader.iter().zip(&mut joined) {
                let (part, weight) = (batch.unwrap().targets.to_vec::<i64>(), loader.weight().get() as usize);
                assert_eq!(part.len(), weight.max(1));
                joined.extend(&part[..weight]);
            }
        }
        assert_eq!(joined, whole);
    }
}

#[test]
fn items_are_drawn_in_proportion_to_their_weights() {
    let loader = numbers(4000, 100).weighted((0..4000).map(|item| f64::from(item % 4 % 3))).unwrap();
    let drawn = targets(loader.iter()).concat();
    let [none, once, twice, never] = [0, 1, 2, 3].map(|kind| drawn.iter().filter(|&item| item % 4 == kind).count());
    assert_eq!((none, never, once + twice), (0, 0, 4000));
    assert!(once.abs_diff(1333) < 120, "{once}");
    assert_ne!(targets(loader.iter()).concat(), drawn);

    assert_says(numbers(2, 1).weighted([1.0]), &["1 weights for 2 items"]);
    assert_says(numbers(2, 1).weighted(std::iter::repeat(1.0)), &["more weights"]);
    assert_says(numbers(2, 1).weighted([1.0, -1.0]), &["weight 1 is -1"]);
    assert_says(numbers(2, 1).weighted([0.0, 0.0]), &["add up to 0"]);
}

#[test]
fn an_order_cuts_the_shuffled_items_and_can_be_resumed() {
    let growing =
        |items: Vec<usize>, _, _: &Generator| [0..1, 1..1, 1..3, 3..6].map(|cut| items[cut].to_vec()).to_vec();
    let loader = || numbers(6, 2).shuffle(true).order(growing);
    let batches = targets(loader().iter());
    assert_eq!(batches.concat(), targets(numbers(6, 2).shuffle(true).iter()).concat());
    assert_eq!((loader().len(), targets(loader().drop_last(true).iter())), (3, batches[1..].to_vec()));

    let (stopped, resumed) = (loader(), loader().seed(2));
    stopped.iter().next();
    resumed.load_state_dict(stopped.state_dict()).unwrap();
    assert_eq!(targets(resumed.iter()), batches[1..]);
}

/// The numbers below 50 as targets, with random inputs. It counts the items read, and fails at `torn`.
#[derive(Default)]
pub(super) struct Count {
    read: Arc<AtomicU64>,
    torn: Option<i64>,
}

pub(super) struct Counter(Range<u64>, Count);

impl Stream for Count {
    type Reader = Counter;

    fn open(&self, shard: &Shard, position: Option<&[u64]>) -> sintered::Result<Counter> {
        let part = shard.part_of(50);
        let rest = position.map_or(part.start, |position| position[0])..part.end;
        Ok(Counter(rest, Count { read: self.read.clone(), torn: self.torn }))
    }
}

impl StreamReader for Counter {
    type Batch = Batch;

    fn read(&mut self, batch_size: usize, _: &mut BatchContext) -> sintered::Result<Option<(Batch, usize)>> {
        let items: Vec<i64> = self.0.by_ref().take(batch_size).map(|item| item as i64).collect();
        assert!(self.1.torn.is_none_or(|torn| !items.contains(&torn)), "torn");
        self.1.read.fetch_add(items.len() as u64, Relaxed);
        let batch = Batch { inputs: Tensor::rand([items.len()]), targets: Tensor::from_slice(&items, items.len()) };
        Ok((!items.is_empty()).then_some((batch, items.len())))
    }

    fn position(&self) -> Vec<u64> {
        vec![self.0.start]
    }
}

#[test]
fn a_stream_resumes_anywhere_without_reading_again() {
    let loader = |seed| StreamLoader::new(Count::default(), 4).readers(3).seed(seed);
    let epoch = |loader: &StreamLoader<Count>| -> Vec<(Vec<f32>, Vec<i64>)> {
        loader.iter().map(Result::unwrap).map(|batch| (batch.inputs.to_vec(), batch.targets.to_vec())).collect()
    };
    let unbroken = loader(1);
    let epochs = [epoch(&unbroken), epoch(&unbroken)];
    assert_ne!(epochs[0], epochs[1]);
    for taken in 0..=epochs[0].len() {
        let (stopped, resumed) = (loader(1), loader(2));
        stopped.iter().take(taken).for_each(drop);
        resumed.load_state_dict(stopped.state_dict()).unwrap();
        assert_eq!(epoch(&resumed), epochs[0][taken..]);
        let left: usize = epochs[0][taken..].iter().map(|batch| batch.1.len()).sum();
        assert_eq!(resumed.stream().read.load(Relaxed), left as u64);
        assert_eq!(epoch(&resumed), epochs[1]);
    }
    assert_says(loader(1).readers(2).load_state_dict(unbroken.state_dict()), &["\"readers\" is 3, but 2"]);
}

#[test]
fn the_shards_of_a_stream_hold_each_item_once() {
    let shard = |index| targets(StreamLoader::new(Count::default(), 7).readers(2).shard(index, 3).iter());
    assert_eq!([0, 1, 2].map(|index| shard(index)[0].len()), [3, 2, 2]);
    let mut items = [0, 1, 2].map(shard).concat().concat();
    items.sort_unstable();
    assert_eq!(items, Vec::from_iter(0..50));
}

#[test]
fn a_failing_reader_ends_the_epoch_with_its_cause() {
    let loader = StreamLoader::new(Count { torn: Some(37), ..Count::default() }, 10).readers(2);
    let mut batches: Vec<_> = loader.iter().collect();
    assert_says(batches.pop().unwrap(), &["batch 1 of shard 1 of epoch 0 panicked: torn"]);
    assert_eq!(targets(batches.into_iter()).len(), 3);
}

/// The batches of `Count`, with more randomness added on the workers, and the batch's number added to the targets.
fn collated(count: Count, workers: usize) -> StreamLoader<Count> {
    let collate = |batch: Batch, context: &mut BatchContext| {
        assert!(!batch.targets.to_vec::<i64>().contains(&45), "cannot collate 45");
        let targets = batch.targets + 100 * context.batch_number() as i64;
        Ok(Batch { inputs: batch.inputs + Tensor::rand([1]), targets })
    };
    StreamLoader::with_collate(count, 4, collate).readers(2).workers(workers).seed(1)
}

#[test]
fn collated_batches_and_their_positions_do_not_depend_on_the_workers() {
    let contents = |batch: Batch| (batch.inputs.to_vec::<f32>(), batch.targets.to_vec::<i64>());
    let until_failure = |loader: &StreamLoader<Count>| Vec::from_iter(loader.iter().flatten().map(contents));
    let serial = until_failure(&collated(Count::default(), 0));
    assert_eq!((serial.len(), &serial[3].1), (11, &vec![129, 130, 131, 132]));
    for workers in [0, 1, 3, 20] {
        let (stopped, resumed) = (collated(Count::default(), workers), collated(Count::default(), 2));
        assert_eq!(Vec::from_iter(stopped.iter().take(5).flatten().map(contents)), serial[..5]);
        resumed.load_state_dict(stopped.state_dict()).unwrap();
        assert_eq!(until_failure(&resumed), serial[5..]);

        // The position stays before the batch that failed.
        stopped.load_state_dict(resumed.state_dict()).unwrap();
        let mut rest = stopped.iter();
        assert_says(rest.next().unwrap(), &["batch 5 of shard 1 of epoch 0 panicked: cannot collate 45"]);
        assert!(rest.next().is_none());
    }
}

/// It asks for five more batches to be kept ready, and its eighth read lasts until it is cancelled.
struct Stalling(Arc<Barrier>);

impl Stream for Stalling {
    type Reader = Self;

    fn open(&self, _: &Shard, _: Option<&[u64]>) -> sintered::Result<Self> {
        Ok(Self(self.0.clone()))
    }
}

impl StreamReader for Stalling {
    type Batch = ();

    fn read(&mut self, _: usize, context: &mut BatchContext) -> sintered::Result<Option<((), usize)>> {
        if context.batch_number() == 7 {
            self.0.wait();
            while !context.is_cancelled() {
                std::thread::yield_now();
            }
        }
        Ok(Some(((), 1)))
    }

    fn position(&self) -> Vec<u64> {
        Vec::new()
    }

    fn read_ahead(&self) -> usize {
        5
    }
}

#[test]
fn a_reader_can_run_further_ahead_and_learns_that_its_iterator_is_dropped() {
    for workers in [0, 2] {
        let eighth_read = Arc::new(Barrier::new(2));
        let loader = StreamLoader::new(Stalling(eighth_read.clone()), 1).workers(workers);
        let mut batches = loader.iter();
        batches.next().unwrap().unwrap();
        eighth_read.wait();
        drop((batches, loader));
        assert_eq!(Arc::strong_count(&eighth_read), 1, "no thread still holds the stream");
    }
}

#[test]
fn shuffled_shards_hold_each_item_once_without_a_seed() {
    let items_of = |shard: usize| {
        let data = TensorDataset::new(Tensor::zeros([40]), Tensor::arange(40)).unwrap();
        let loader = DataLoader::new(data, 4).shuffle(true).shard(shard, 2);
        loader.iter().flat_map(|batch| batch.unwrap().targets.to_vec::<i64>()).collect::<Vec<_>>()
    };
    // A new thread has not been seeded.
    let mut items = [0, 1].map(|shard| std::thread::spawn(move || items_of(shard)).join().unwrap()).concat();
    assert!(!items[..20].is_sorted());
    items.sort_unstable();
    assert_eq!(items, Tensor::arange(40).to_vec::<i64>());
}
