//! Setting up Sintered's stream loader for positions.

use std::fmt;
use std::sync::Arc;

use sintered::data::{BatchContext, Batches, StreamLoader, StreamSource};
use sintered::{DType, Device, Error, Generator, Result, Tensor, with_generator};

use super::shuffle_buffer::{BufferOffset, PositionStream};
use super::{Data, Encoder, PositionBatch};
use crate::error::ensure;
use crate::{Inputs, Sample};

const MAX_BATCH: usize = 1 << 24;
const MAX_WORKERS: usize = 256;

/// Its first epoch never ends. Its saved position counts the batches, so the blend follows a resumed run too.
pub(crate) type PositionLoader<P> = StreamLoader<PositionStream<P>, PositionBatch>;

/// An endless series of shuffled batches, made on other threads. [`Trainer`](crate::Trainer) uses one, and so can a
/// loop of your own.
///
/// ```
/// use sintered_nnue::SelfPlay;
/// use sintered_nnue::chess::Chess768;
/// use sintered_nnue::{Data, Encoder, Loader};
///
/// let data = Data::from(SelfPlay::new(2, 0).positions(&Default::default())?);
/// let mut loader = Loader::new(data, Encoder::new(Chess768), 64).blend(|_batch| 0.75);
/// assert_eq!(loader.next_batch()?.mover.shape(), [64, 768]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub struct Loader<I: Inputs> {
    data: Data<I::Position>,
    encoder: Encoder<I>,
    batch_size: usize,
    blend: Arc<dyn Fn(u64) -> f32 + Send + Sync>,
    seed: u64,
    workers: Option<usize>,
    device: Device,
    rank: usize,
    rank_count: usize,
    first_batch: u64,
    /// These three serve `next_batch`, which starts the threads and lends out the latest batch.
    batches: Option<Batches<StreamSource<PositionStream<I::Position>, PositionBatch>>>,
    latest: Option<PositionBatch>,
    failure: Option<String>,
}

impl<I: Inputs> Loader<I> {
    /// With a seed and a blend of 0. Nothing is read until the first batch is asked for.
    pub fn new(data: Data<I::Position>, encoder: Encoder<I>, batch_size: usize) -> Self {
        Self {
            data,
            encoder,
            batch_size,
            blend: Arc::new(|_| 0.0),
            seed: 0,
            workers: None,
            device: Device::cpu(),
            rank: 0,
            rank_count: 1,
            first_batch: 0,
            batches: None,
            latest: None,
            failure: None,
        }
    }

    /// The outcome's share of the targets, for each batch, counted from 0.
    #[must_use]
    pub fn blend(self, blend: impl Fn(u64) -> f32 + Send + Sync + 'static) -> Self {
        Self { blend: Arc::new(blend), ..self }
    }

    /// Seeds the shuffling.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many threads encode, up to 256. By default one for every eight cores or, to feed a GPU, up to four.
    #[must_use]
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Has the workers move each batch to `device`, while the one before is trained on.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Gives only part `index` of `count` of each batch, so that `count` loaders with one seed together see what one
    /// would. The batch size stays that of the whole batch. Each loader reads all the data, and encodes only its part.
    #[must_use]
    pub fn shard(self, index: usize, count: usize) -> Self {
        Self { rank: index, rank_count: count, ..self }
    }

    /// Starts at the batch with this number. Files of fixed records are entered about where the batches before it would
    /// have left them, and others at their start.
    pub(crate) fn first_batch(self, number: u64) -> Self {
        Self { first_batch: number, ..self }
    }

    /// The next batch.
    ///
    /// # Errors
    /// If a setting is out of range, a file is corrupt, no position passes the filters, or encoding fails or panics.
    /// Later calls fail too.
    pub fn next_batch(&mut self) -> Result<&PositionBatch> {
        // The workers can use its memory again.
        self.latest = None;
        if let Some(cause) = &self.failure {
            return Err(Error::other(cause.clone()));
        }
        let batches = match &mut self.batches {
            Some(batches) => batches,
            None => self.batches.insert(self.build()?.iter()),
        };
        let batch = batches.next().expect("the stream ends only after an error");
        Ok(self.latest.insert(batch.inspect_err(|error| self.failure = Some(error.to_string()))?))
    }

    /// A stream loader with these settings, for Sintered's trainer.
    pub(crate) fn build(&self) -> Result<PositionLoader<I::Position>> {
        let Self { batch_size, seed, rank, rank_count, .. } = *self;
        let workers = self.workers.unwrap_or_else(|| default_workers(self.device));
        ensure!((1..=MAX_BATCH).contains(&batch_size), "a batch has 1 to {MAX_BATCH} positions, not {batch_size}");
        ensure!((1..=MAX_WORKERS).contains(&workers), "a loader has 1 to {MAX_WORKERS} workers, not {workers}");
        ensure!(rank < rank_count, "there is no shard {rank} of {rank_count}; they are counted from 0");
        ensure!(batch_size >= rank_count, "{rank_count} ranks cannot share a batch of {batch_size} positions");
        self.data.check()?;

        let stream = PositionStream { data: self.data.clone(), batch_size, seed };
        let (encoder, blend) = (self.encoder.clone(), Arc::clone(&self.blend));
        let encode = move |positions: Vec<I::Position>, context: &mut BatchContext| {
            encoder.batch(&positions, blend(context.batch_number()))
        };
        // A new loader draws its seed, which must not disturb the caller's random numbers.
        let loader = with_generator(&Generator::new(seed), || StreamLoader::with_collate(stream, batch_size, encode));
        // A sample of the batches would fill the shuffle buffer several times, so runs compare the files' checksums.
        let loader = loader.workers(workers).device(self.device).shard(rank, rank_count).without_fingerprint();

        if self.first_batch > 0 {
            let skipped = u128::from(self.first_batch) * batch_size as u128;
            let block_start = self.data.cursors_after(skipped);
            // Any number would do that the blocks of the batches before cannot have had.
            let offset = BufferOffset { block_number: skipped as u64, used: 0, block_start };
            loader.seek(self.first_batch, offset.to_words());
        }
        Ok(loader)
    }
}

fn default_workers(device: Device) -> usize {
    let cores = sintered::num_threads();
    if device.is_cpu() { cores.div_ceil(8) } else { cores.min(4) }
}

impl<I: Inputs> fmt::Debug for Loader<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("data", &self.data).field("batch_size", &self.batch_size).finish_non_exhaustive()
    }
}

/// Puts `loader` where a run of format 1 was after `batches_done` batches, as if that position had been loaded.
///
/// `place` is that run's tensor `position.place`, which has the words of a [`BufferOffset`] in rows of two.
pub(crate) fn resume_format_1<P: Sample>(loader: &PositionLoader<P>, batches_done: u64, place: &Tensor) -> Result<()> {
    ensure!(place.dtype() == DType::I64, "the saved position is {}, not i64", place.dtype());
    let words = place.try_to_vec::<i64>()?.into_iter().map(i64::cast_unsigned).collect::<Vec<_>>();
    let offset = BufferOffset::from_words(&words, loader.stream().data.parts.len())?;
    loader.seek(batches_done, offset.to_words());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use sintered::Stateful;
    use sintered::io::TensorFile;

    use super::*;
    use crate::SelfPlay;
    use crate::chess::{Chess768, Position};

    /// The blend shows each batch's number in its targets.
    fn loader(data: &Data<Position>, batch_size: usize) -> Loader<Chess768> {
        Loader::new(data.clone(), Encoder::new(Chess768), batch_size).blend(|batch| batch as f32 / 1000.0)
    }

    fn targets(loader: &PositionLoader<Position>, batches: usize) -> Vec<Vec<f32>> {
        loader.iter().take(batches).map(|batch| batch.unwrap().targets.to_vec()).collect()
    }

    fn games() -> Data<Position> {
        SelfPlay::new(8, 0).positions(&Default::default()).unwrap().into()
    }

    #[test]
    fn a_position_of_format_1_goes_on_with_the_batches_of_an_unbroken_run() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
        let data = Data::chess([fixture.join("games.vf")]).unwrap();
        let checkpoint = TensorFile::read(fixture.join("net/step-000000050.safetensors")).unwrap();
        let [unbroken, stopped, migrated] = [(); 3].map(|()| loader(&data, 16).build().unwrap());
        resume_format_1(&migrated, 50, &checkpoint.tensors["position.place"]).unwrap();

        targets(&stopped, 50);
        let position = |loader: &PositionLoader<_>| loader.state_dict()["position"].to_vec::<i64>();
        assert_eq!(position(&migrated), position(&stopped));
        assert_eq!(targets(&migrated, 30), targets(&unbroken, 80)[50..]);

        let of_two_files = Tensor::new([[0i64; 2]; 3]);
        assert!(resume_format_1(&migrated, 50, &of_two_files).unwrap_err().to_string().contains("not one in 1 files"));
    }

    #[test]
    fn a_saved_position_goes_on_from_any_batch() {
        // Blocks end inside batches and between them, and the data is passed over several times.
        let data = games().shuffle_buffer(200);
        let build = || loader(&data, 96).workers(2).build().unwrap();
        let unbroken = targets(&build(), 30);
        for taken in 0..25 {
            let (stopped, resumed) = (build(), build());
            targets(&stopped, taken);
            resumed.load_state_dict(stopped.state_dict()).unwrap();
            assert_eq!(targets(&resumed, 5), unbroken[taken..][..5], "after {taken} batches");
        }
    }

    #[test]
    fn a_later_first_batch_skips_records_and_keeps_its_number() {
        let data = games().shuffle_buffer(0);
        let later = loader(&data, 10).first_batch(7).build().unwrap();
        assert_eq!(targets(&later, 3), targets(&loader(&data, 10).build().unwrap(), 10)[7..]);
    }
}
