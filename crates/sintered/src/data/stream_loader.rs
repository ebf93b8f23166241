//! The loader for streams: a thread reads each shard ahead, and their batches are taken in turn.
//!
//! Each batch travels with its reader's position after it, so the saved position is that of the batches handed over,
//! however far ahead the readers are.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use super::cursor::{Cursor, Pass};
use super::fingerprint::flattened;
use super::{BatchContext, Shard, Stream, StreamReader};
use crate::container::Flat;
use crate::module::{BatchSource, Detail, Visitor};
use crate::{Buffer, Device, Error, Generator, Hyper, Result, Stateful, Tensors};

type BatchOf<S> = <<S as Stream>::Reader as StreamReader>::Batch;

/// Reads a [`Stream`] on threads of its own, holding only a few batches at a time.
///
/// Each call of [`iter`](Self::iter) is the next epoch. The batches depend on the seed, the epoch and the number of
/// shards, never on timing. It is [`Stateful`] as a [`DataLoader`](super::DataLoader) is, and goes on from a loaded
/// position without reading what came before.
pub struct StreamLoader<S> {
    stream: Arc<S>,
    options: Options,
    generator: Generator,
    cursor: Cursor,
}

#[derive(Clone, Copy, Debug)]
struct Options {
    batch_size: usize,
    readers: usize,
    prefetch: usize,
    device: Option<Device>,
    shard: usize,
    shards: usize,
}

impl<S: Stream + 'static> StreamLoader<S> {
    /// A loader with one reader. Its seed comes from this thread's generator.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(stream: S, batch_size: usize) -> Self {
        assert!(batch_size > 0, "StreamLoader: the batch size must be at least 1");
        let options = Options { batch_size, readers: 1, prefetch: 2, device: None, shard: 0, shards: 1 };
        Self { stream: Arc::new(stream), options, generator: Generator::fork(), cursor: Cursor::new() }
    }

    /// How many threads read, each a shard of its own. Unlike a `DataLoader`'s workers, this changes the batches.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn readers(mut self, readers: usize) -> Self {
        assert!(readers > 0, "StreamLoader: there must be at least 1 reader");
        self.options.readers = readers;
        self
    }

    /// How many batches each reader keeps ready; 2 by default.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn prefetch(mut self, batches: usize) -> Self {
        assert!(batches > 0, "StreamLoader: prefetch must be at least 1");
        self.options.prefetch = batches;
        self
    }

    /// Moves every batch to `device`.
    #[must_use]
    pub fn device(mut self, device: Device) -> Self {
        self.options.device = Some(device);
        self
    }

    /// Gives the loader a seed of its own, in place of the one that follows [`manual_seed`](crate::manual_seed).
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { generator: Generator::new(seed), ..self }
    }

    /// Reads only part `index` of `count` of the stream. The batch size stays that of all `count` loaders together:
    /// this one's batches have their even part of it, and at least one item.
    ///
    /// The shards must agree on the order, so in a program that has set no seed they all have seed 0.
    ///
    /// # Panics
    /// Unless `index < count`.
    #[must_use]
    #[track_caller]
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        assert!(index < count, "StreamLoader: there is no shard {index} of {count}; they are counted from 0");
        (self.options.shard, self.options.shards) = (index, count);
        if count > 1 {
            self.generator = self.generator.or_common();
        }
        self
    }

    /// The index and the count that [`shard`](Self::shard) was given.
    pub(crate) fn sharding(&self) -> (usize, usize) {
        (self.options.shard, self.options.shards)
    }

    /// The stream.
    pub fn stream(&self) -> &S {
        &self.stream
    }

    /// The epoch, counted from 0, that the next [`iter`](Self::iter) gives or goes on with.
    pub fn next_epoch(&self) -> u64 {
        self.cursor.next_epoch()
    }

    /// Makes `epoch`, counted from 0, the one that the next [`iter`](Self::iter) gives, from its start.
    pub fn set_epoch(&self, epoch: u64) {
        self.cursor.set_epoch(epoch);
    }

    /// How many items the latest batch has. A compiled step can use it as a number.
    pub fn weight(&self) -> &Hyper {
        self.cursor.weight()
    }

    /// Starts the next epoch or, after a position from the middle of one has been loaded, goes on with that.
    pub fn iter(&self) -> StreamBatches<S> {
        self.iter_from(&self.cursor)
    }

    /// The batches of epoch 0, which leave the loader's position alone.
    pub(crate) fn first_epoch(&self) -> StreamBatches<S> {
        self.iter_from(&self.cursor.detached())
    }

    fn iter_from(&self, cursor: &Cursor) -> StreamBatches<S> {
        let (pass, within) = cursor.begin();
        let mut batches = StreamBatches { lanes: Vec::new(), turn: 0, threads: Vec::new(), failure: None, pass };
        batches.failure = self.start(&mut batches, &within).err();
        batches
    }

    fn start(&self, batches: &mut StreamBatches<S>, within: &[u64]) -> Result<()> {
        let Options { readers, prefetch, shard, shards, .. } = self.options;
        let unfit = || Error::invalid("StreamLoader", "the loaded position is not that of a stream with these readers");
        let (turn, places) = decode(within, readers).ok_or_else(unfit)?;
        let epoch = batches.pass.epoch();
        batches.turn = turn;
        for (reader, place) in places.into_iter().enumerate() {
            let shard = Shard::new(shard * readers + reader, shards * readers, epoch, self.generator.substream(epoch));
            let generator = self.generator.substream(epoch).substream(1).substream(shard.index() as u64);
            let job = Job { stream: Arc::clone(&self.stream), options: self.options, shard, generator };
            // A reader holds one more batch while it waits for room.
            let ((sender, receiver), from) = (sync_channel(prefetch - 1), place.clone());
            let work = move || _ = job.run(from, &sender).map_err(|error| sender.send(Err(error)));
            batches.threads.push(thread::Builder::new().name(format!("sintered-data-{reader}")).spawn(work)?);
            batches.lanes.push(Lane { queue: Some(receiver), place });
        }
        Ok(())
    }
}

/// Saves the `seed` and the `position`. A file with another `batch_size`, or other `readers` or `shards`, is refused.
/// [`Checkpoints`](crate::train::Checkpoints) also refuse a stream that starts with other contents.
impl<S: Stream> Stateful for StreamLoader<S> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        let Options { batch_size, readers, shards, .. } = self.options;
        visitor.child("seed", &self.generator);
        visitor.child("position", &self.cursor);
        for (name, value) in [("batch_size", batch_size), ("readers", readers), ("shards", shards)] {
            visitor.child(name, &Buffer::fixed(value));
        }
        visitor.show(Detail::Data { source: self, order_matters: true });
    }
}

impl<S: Stream> BatchSource for StreamLoader<S> {
    fn items(&self) -> Option<usize> {
        None
    }

    fn sample_batch_size(&self) -> usize {
        self.options.batch_size
    }

    fn is_in_memory(&self) -> bool {
        false
    }

    /// The start of the stream as one shard. Its end is an empty batch, so that another length shows.
    fn sample(&self, batch_size: usize, first: usize) -> Box<dyn Iterator<Item = Option<Flat>> + '_> {
        let mut context = BatchContext::new(0, Generator::new(0));
        let open = |_: &mut _| self.stream.open(&Shard::new(0, 1, 0, Generator::new(0)), None);
        let mut reader = context.run(Generator::new(0), "opening a sample", open).ok();
        let batches = (1..).map_while(move |number| {
            let mut open = reader.take()?;
            let read = context.run(Generator::new(number), "a sample", |context| open.read(batch_size, context));
            let Some((batch, _)) = read.ok()? else { return Some(Flat::default()) };
            reader = Some(open);
            Some(flattened(&batch))
        });
        Box::new(batches.map(Some).skip(first))
    }

    fn order(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }
}

impl<S: Stream + 'static> IntoIterator for &StreamLoader<S> {
    type Item = Result<BatchOf<S>>;
    type IntoIter = StreamBatches<S>;

    fn into_iter(self) -> StreamBatches<S> {
        self.iter()
    }
}

impl<S> fmt::Debug for StreamLoader<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamLoader").field("options", &self.options).finish_non_exhaustive()
    }
}

/// How many batches a reader has given, and if any, its position after the last.
#[derive(Clone, Default)]
struct Place {
    batches: u64,
    position: Vec<u64>,
}

/// Whose turn it is, and then for each reader its count of batches, the length of its position, and that position.
fn encode<'a>(turn: usize, places: impl Iterator<Item = &'a Place>) -> Vec<u64> {
    let words =
        |place: &'a Place| [place.batches, place.position.len() as u64].into_iter().chain(place.position.clone());
    [turn as u64].into_iter().chain(places.flat_map(words)).collect()
}

fn decode(words: &[u64], readers: usize) -> Option<(usize, Vec<Place>)> {
    let (&turn, mut rest) = match words {
        [] | [0] => return Some((0, vec![Place::default(); readers])),
        [turn, rest @ ..] => (turn, rest),
    };
    let place = |_| {
        let (batches, len) = (*rest.split_off_first()?, *rest.split_off_first()?);
        Some(Place { batches, position: rest.split_off(..len as usize)?.to_vec() })
    };
    let places = (0..readers).map(place).collect::<Option<_>>()?;
    (rest.is_empty() && turn < readers as u64).then_some((turn as usize, places))
}

/// A batch, how many items it has, and its reader's place after it.
type Made<S> = Result<(BatchOf<S>, usize, Place)>;

struct Job<S> {
    stream: Arc<S>,
    options: Options,
    shard: Shard,
    /// Each batch draws from the substream of its number within the shard.
    generator: Generator,
}

impl<S: Stream> Job<S> {
    /// Reads until the shard ends or nobody listens.
    fn run(&self, from: Place, sender: &SyncSender<Made<S>>) -> Result<()> {
        let Options { batch_size, device, shard, shards, .. } = self.options;
        let batch_size = super::order::share(0..batch_size, shard, shards).len().max(1);
        let (index, position) = (self.shard.index(), (from.batches > 0).then_some(from.position.as_slice()));
        let mut context = BatchContext::new(self.shard.epoch(), self.generator.clone());
        let open = |_: &mut _| self.stream.open(&self.shard, position);
        let mut reader = context.run(self.generator.clone(), format_args!("opening shard {index}"), open)?;
        for number in from.batches.. {
            let read = |context: &mut _| {
                let Some((batch, items)) = reader.read(batch_size, context)? else { return Ok(None) };
                let batch = device.into_iter().try_fold(batch, Tensors::into_device)?;
                Ok(Some((batch, items, Place { batches: number + 1, position: reader.position() })))
            };
            let what = format_args!("batch {number} of shard {index}");
            let made = context.run(self.generator.substream(number), what, read)?;
            if made.is_none_or(|made| sender.send(Ok(made)).is_err()) {
                break;
            }
        }
        Ok(())
    }
}

struct Lane<S: Stream> {
    /// `None` once the shard has ended.
    queue: Option<Receiver<Made<S>>>,
    place: Place,
}

/// The batches of one epoch, from [`StreamLoader::iter`].
///
/// If a reader fails or panics, an `Err` with the cause is the last item, and the position stays before it. Dropping
/// this stops the readers as soon as they have finished the batches that they are making.
pub struct StreamBatches<S: Stream> {
    lanes: Vec<Lane<S>>,
    turn: usize,
    threads: Vec<JoinHandle<()>>,
    /// Why the readers could not start.
    failure: Option<Error>,
    pass: Pass,
}

impl<S: Stream> StreamBatches<S> {
    fn take(&mut self) -> Result<Option<BatchOf<S>>> {
        self.failure.take().map_or(Ok(()), Err)?;
        let count = self.lanes.len();
        for _ in 0..count {
            let lane = &mut self.lanes[self.turn];
            self.turn = (self.turn + 1) % count;
            let Some(made) = lane.queue.as_ref().and_then(|queue| queue.recv().ok()) else {
                lane.queue = None;
                continue;
            };
            let (batch, items, place) = made?;
            lane.place = place;
            self.pass.advance(&encode(self.turn, self.lanes.iter().map(|lane| &lane.place)), items);
            return Ok(Some(batch));
        }
        if count > 0 {
            self.pass.finish();
        }
        Ok(None)
    }
}

impl<S: Stream> Iterator for StreamBatches<S> {
    type Item = Result<BatchOf<S>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.take().inspect_err(|_| self.lanes.clear()).transpose()
    }
}

impl<S: Stream> FusedIterator for StreamBatches<S> {}

impl<S: Stream> Drop for StreamBatches<S> {
    fn drop(&mut self) {
        self.lanes.clear();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl<S: Stream> fmt::Debug for StreamBatches<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamBatches").field("epoch", &self.pass.epoch()).finish_non_exhaustive()
    }
}
