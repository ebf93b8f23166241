//! One epoch of a stream. A thread reads each shard ahead, and the shards' batches are taken in turn.
//!
//! ```text
//! without workers:  reader, which also collates ───────────────▶ queue ─▶ iterator
//! with workers:     reader ─▶ queue ─▶ workers, which collate ─▶ queue ─▶ iterator
//! ```
//!
//! Each batch travels with its reader's position after it, so the saved position is that of the batches handed over,
//! however far ahead the readers are.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::options::LoaderOptions;
use super::position::{EpochProgress, EpochStart};
use super::prefetch::{PrefetchQueue, Prefetcher};
use super::untyped::{BoxedBatch, CollatedStream, RawBatch};
use crate::data::{BatchContext, Shard};
use crate::{Error, Generator, Result};

/// The batches of one epoch. After a failure, an `Err` is the last item, and the position stays before it.
pub(super) struct StreamEpoch {
    /// The threads of each reader, or why they could not start. It is `None` once the epoch has ended or failed.
    pipelines: Option<Result<Pipelines>>,
    position: StreamPosition,
    progress: EpochProgress,
}

impl StreamEpoch {
    pub fn start(
        stream: &CollatedStream,
        options: &LoaderOptions,
        start: &EpochStart,
        progress: EpochProgress,
    ) -> Self {
        let Some(position) = StreamPosition::from_words(&start.within_epoch, options.readers) else {
            let unfit =
                Error::invalid("StreamLoader", "the loaded position is not that of a stream with these readers");
            return Self { pipelines: Some(Err(unfit)), position: StreamPosition::at_start(0), progress };
        };
        Self { pipelines: Some(Pipelines::start(stream, options, start.epoch, &position)), position, progress }
    }

    /// Takes a batch from the next reader in turn whose shard has not ended.
    fn take(&mut self, pipelines: &Pipelines) -> Result<Option<BoxedBatch>> {
        let reader_count = pipelines.outputs.len();
        for _ in 0..reader_count {
            let reader = self.position.turn;
            self.position.turn = (reader + 1) % reader_count;
            let batches_given = self.position.readers[reader].batches_given;
            let Some(taken) = pipelines.outputs[reader].take(batches_given) else { continue };

            let ShardBatch { batch, items, position_after, .. } = taken?;
            self.position.readers[reader] = ReaderPosition { batches_given: batches_given + 1, words: position_after };
            self.progress.advance(&self.position.to_words(), items);
            return Ok(Some(batch));
        }
        self.progress.finish();
        Ok(None)
    }
}

impl Iterator for StreamEpoch {
    type Item = Result<BoxedBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let pipelines = match self.pipelines.take()? {
            Ok(pipelines) => pipelines,
            Err(error) => return Some(Err(error)),
        };
        let next = self.take(&pipelines).transpose();
        if matches!(next, Some(Ok(_))) {
            self.pipelines = Some(Ok(pipelines));
        }
        next
    }
}

/// Where a stream loader is within an epoch.
pub(super) struct StreamPosition {
    /// The reader that gives the next batch.
    pub turn: usize,
    pub readers: Vec<ReaderPosition>,
}

#[derive(Clone, Default)]
pub(super) struct ReaderPosition {
    pub batches_given: u64,
    /// What [`StreamReader::position`](crate::data::StreamReader::position) gave after the last of them.
    pub words: Vec<u64>,
}

impl StreamPosition {
    fn at_start(reader_count: usize) -> Self {
        Self { turn: 0, readers: vec![ReaderPosition::default(); reader_count] }
    }

    /// The saved form: the turn, and then for each reader its count of batches, its count of words, and its words.
    pub fn to_words(&self) -> Vec<u64> {
        let mut words = vec![self.turn as u64];
        for reader in &self.readers {
            words.extend([reader.batches_given, reader.words.len() as u64]);
            words.extend(&reader.words);
        }
        words
    }

    /// `None` unless the words describe exactly `reader_count` readers.
    fn from_words(mut words: &[u64], reader_count: usize) -> Option<Self> {
        if matches!(words, [] | [0]) {
            return Some(Self::at_start(reader_count));
        }
        let turn = usize::try_from(*words.split_off_first()?).ok()?;
        let mut readers = Vec::new();
        for _ in 0..reader_count {
            let batches_given = *words.split_off_first()?;
            let word_count = *words.split_off_first()? as usize;
            readers.push(ReaderPosition { batches_given, words: words.split_off(..word_count)?.to_vec() });
        }
        (words.is_empty() && turn < reader_count).then_some(Self { turn, readers })
    }
}

/// A batch on its way from a reader to the iterator.
struct ShardBatch<B> {
    batch: B,
    items: usize,
    position_after: Vec<u64>,
    /// Collating goes on drawing where reading stopped, so it draws the same numbers on any thread.
    generator: Generator,
}

/// The running threads of all the readers.
struct Pipelines {
    outputs: Vec<Prefetcher<Result<ShardBatch<BoxedBatch>>>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Pipelines {
    fn start(stream: &CollatedStream, options: &LoaderOptions, epoch: u64, position: &StreamPosition) -> Result<Self> {
        let mut pipelines = Self { outputs: Vec::new(), is_cancelled: Arc::default() };
        let shard_count = options.shard_count * options.readers;
        for (reader, from) in position.readers.iter().enumerate() {
            let shard_index = options.shard_index * options.readers + reader;
            let pipeline = ShardPipeline {
                source: stream.clone(),
                options: options.clone(),
                shard: Shard::new(shard_index, shard_count, epoch, options.seed.substream(epoch)),
                from: from.clone(),
                generator: options.batch_generator(epoch).substream(shard_index as u64),
                is_cancelled: Arc::clone(&pipelines.is_cancelled),
            };
            pipelines.outputs.push(Arc::new(pipeline).start()?);
        }
        Ok(pipelines)
    }
}

impl Drop for Pipelines {
    /// This comes before the prefetchers wait for their threads, so that a reader can give up a long read.
    fn drop(&mut self) {
        self.is_cancelled.store(true, Relaxed);
    }
}

/// All that the threads of one shard need.
struct ShardPipeline {
    source: CollatedStream,
    options: LoaderOptions,
    shard: Shard,
    from: ReaderPosition,
    /// Each batch draws from the substream of its number within the shard.
    generator: Generator,
    is_cancelled: Arc<AtomicBool>,
}

/// What a reader's thread does with a batch before it puts it in its queue.
type Finish<B> = fn(&ShardPipeline, u64, ShardBatch<RawBatch>, &mut BatchContext) -> Result<ShardBatch<B>>;

impl ShardPipeline {
    fn start(self: Arc<Self>) -> Result<Prefetcher<Result<ShardBatch<BoxedBatch>>>> {
        if self.options.workers == 0 {
            return self.start_reader(Self::collate);
        }
        let raw_batches = Arc::clone(&self).start_reader(|_, _, raw, _| Ok(raw))?;
        let (first_number, workers) = (self.from.batches_given, self.options.workers);
        let capacity = self.options.workers_capacity();
        let work = move |queue: &PrefetchQueue<_>| {
            let mut context = self.new_context();
            while let Some(number) = queue.claim()
                && let Some(raw) = raw_batches.take(number)
            {
                queue.put(number, raw.and_then(|raw| self.collate(number, raw, &mut context)));
            }
        };
        Ok(Prefetcher::start(first_number, workers, capacity, work)?)
    }

    fn start_reader<B: Send + 'static>(
        self: Arc<Self>,
        finish: Finish<B>,
    ) -> Result<Prefetcher<Result<ShardBatch<B>>>> {
        let (first_number, capacity) = (self.from.batches_given, self.options.prefetch);
        Ok(Prefetcher::start(first_number, 1, capacity, move |queue| self.read(queue, finish))?)
    }

    fn new_context(&self) -> BatchContext {
        BatchContext::new(self.shard.epoch(), self.generator.clone()).cancelled_by(&self.is_cancelled)
    }

    /// The reader's loop. It ends with the shard, after a failure, or when the batches are no longer wanted.
    fn read<B>(&self, queue: &PrefetchQueue<Result<ShardBatch<B>>>, finish: Finish<B>) {
        let mut context = self.new_context();
        let position = (self.from.batches_given > 0).then_some(self.from.words.as_slice());
        let opened = context.run(&format_args!("opening shard {}", self.shard.index()), |_| {
            self.source.stream.open_boxed(&self.shard, position)
        });
        let mut reader = match opened {
            Ok(reader) => reader,
            Err(error) => {
                if let Some(number) = queue.claim() {
                    queue.put(number, Err(error));
                }
                return;
            }
        };

        let batch_size = self.options.shard_part(0..self.options.batch_size).len().max(1);
        while let Some(number) = queue.claim().filter(|_| !context.is_cancelled()) {
            let raw = self.run_for_batch(number, self.generator.substream(number), &mut context, |context| {
                let Some((batch, items)) = reader.read(batch_size, context)? else { return Ok(None) };
                queue.set_capacity(self.options.prefetch.saturating_add(reader.read_ahead()));
                let generator = context.generator().clone();
                Ok(Some(ShardBatch { batch, items, position_after: reader.position(), generator }))
            });
            let Some(raw) = raw.transpose() else { return };
            let finished = raw.and_then(|raw| finish(self, number, raw, &mut context));
            let has_failed = finished.is_err();
            queue.put(number, finished);
            if has_failed {
                return;
            }
        }
    }

    /// Makes tensors of what the reader gave, on the loader's device.
    fn collate(
        &self,
        number: u64,
        raw: ShardBatch<RawBatch>,
        context: &mut BatchContext,
    ) -> Result<ShardBatch<BoxedBatch>> {
        let ShardBatch { batch, items, position_after, generator } = raw;
        let batch = self.run_for_batch(number, generator.clone(), context, |context| {
            (self.source.collate)(batch, context)?.moved_to(self.options.device)
        })?;
        Ok(ShardBatch { batch, items, position_after, generator })
    }

    fn run_for_batch<R>(
        &self,
        number: u64,
        generator: Generator,
        context: &mut BatchContext,
        work: impl FnOnce(&mut BatchContext) -> Result<R>,
    ) -> Result<R> {
        context.begin_batch(number, generator);
        context.run(&format_args!("batch {number} of shard {}", self.shard.index()), work)
    }
}
