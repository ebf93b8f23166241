//! What long runs cost: the trainer beside a bare loop, several ranks beside one, and memory over many steps.
//!
//! The two sides of a comparison take turns step by step, so that a machine whose speed drifts favours neither.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::json;
use sintered::data::{Shard, Stream, StreamLoader, StreamReader};
use sintered::distributed::{DataParallel, Group};
use sintered::prelude::*;
use sintered::{Error, Result};

use crate::case::{AnyCase, Case};
use crate::timing::peak_rss_mb;

/// Steps before any is timed.
const WARM_UP: u64 = 5;

fn read(path: &Path) -> Result<Case<Tensor>> {
    match AnyCase::read(path).map_err(|cause| Error::other(cause.to_string()))? {
        AnyCase::Dense(case) => Ok(case),
        _ => Err(Error::other("this needs a case with one dense input")),
    }
}

fn step<'a>(case: &'a Case<Tensor>, parallel: Option<&'a DataParallel>) -> Compiled<'a, Batch, Tensor> {
    compile(move |batch: &Batch| {
        let loss = case.model.loss(batch);
        loss.backward();
        parallel.inspect(|parallel| parallel.average_gradients(1));
        case.optimizer.step();
        case.optimizer.zero_grad();
        loss
    })
}

/// The case's batch, for an epoch longer than any timing.
struct Repeated(Batch);

impl Dataset for Repeated {
    type Batch = Batch;

    fn len(&self) -> usize {
        1 << 40
    }

    fn batch(&self, _: &[usize], _: &mut BatchContext) -> Result<Batch> {
        Ok(self.0.clone())
    }
}

/// The mean step of the trainer, with its progress, logs and report, and that of a compiled loop with no loader.
pub fn trainer(path: &Path, time: Duration) -> Result<()> {
    let (ours, bare, folder) = (read(path)?, read(path)?, tempfile::tempdir()?);
    let (bare_step, size) = (step(&bare, None), ours.batches[0].inputs.size(0));
    let (mut totals, mut steps, mut last) = ([Duration::ZERO; 2], 0, Instant::now());
    (Trainer::new(&*ours.model, &ours.optimizer, |batch| ours.model.loss(batch)).folder(folder.path()))
        .on_step(|status| {
            let turn = Instant::now();
            bare_step.call(&bare.batches[0]).item();
            if status.step() > WARM_UP {
                (totals, steps) = ([totals[0] + (turn - last), totals[1] + turn.elapsed()], steps + 1);
            }
            (totals[0] + totals[1] >= time).then(|| status.stop());
            last = Instant::now();
            Ok(())
        })
        .fit(&DataLoader::new(Repeated(ours.batches[0].clone()), size))?;
    let [trainer, bare] = totals.map(|total| 1e3 * total.as_secs_f64() / f64::from(steps));
    let percent = 100.0 * (trainer / bare - 1.0);
    println!("{}", json!({ "steps": steps, "trainer_ms": trainer, "bare_ms": bare, "overhead_percent": percent }));
    Ok(())
}

/// The median step of rank 0 alone; of all ranks at once with no exchange, which is the machine's limit; and of all
/// with their gradients averaged. Every rank has the case's whole batch.
pub fn ranks(group: &Group, path: &Path, time: Duration) -> Result<()> {
    let (own, shared) = (read(path)?, read(path)?);
    let parallel = DataParallel::new(group, &*shared.model)?;
    let (apart, together) = (step(&own, None), step(&shared, Some(&parallel)));
    let (mut times, began, mut over) = ([const { Vec::new() }; 3], Instant::now(), [0.0]);
    while over == [0.0] || times[0].len() < 4 {
        for (turn, step) in [&apart, &apart, &together].into_iter().enumerate() {
            group.barrier()?;
            let start = Instant::now();
            if turn > 0 || group.rank() == 0 {
                step.try_call(&own.batches[0])?.item();
            }
            if turn == 1 {
                group.barrier()?;
            }
            times[turn].push(start.elapsed().as_secs_f64());
        }
        over = [(began.elapsed() >= time).into()];
        group.sum(&mut over)?;
    }
    let rounds = times[0].len() - 1;
    let [alone, apart, together] = times.map(|mut times| {
        times[1..].sort_by(f64::total_cmp);
        1e3 * times[1 + rounds / 2]
    });
    let (ranks, gain) = (group.size(), |ms: f64| group.size() as f64 * alone / ms);
    let figures = json!({
        "ranks": ranks, "rounds": rounds, "alone_ms": alone, "apart_ms": apart, "together_ms": together,
        "limit": gain(apart), "speed_up": gain(together),
    });
    (group.rank() == 0).then(|| println!("{figures}"));
    Ok(())
}

/// An image of MNIST's size and its label.
const RECORD: usize = 28 * 28 + 1;
/// Ten times as many as MNIST has, in batches that make 100,000 steps of them.
const RECORDS: u64 = 600_000;
const RECORDS_A_BATCH: usize = 6;

struct Records(PathBuf);
struct RecordReader(BufReader<File>, Range<u64>);

impl Stream for Records {
    type Reader = RecordReader;

    fn open(&self, shard: &Shard, position: Option<&[u64]>) -> Result<RecordReader> {
        let (mut file, part) = (File::open(&self.0)?, shard.part_of(RECORDS));
        let first = position.map_or(part.start, |position| position[0]);
        file.seek(SeekFrom::Start(first * RECORD as u64))?;
        Ok(RecordReader(BufReader::new(file), first..part.end))
    }
}

impl StreamReader for RecordReader {
    type Batch = Tensor;

    fn read(&mut self, batch_size: usize, _: &mut BatchContext) -> Result<Option<(Tensor, usize)>> {
        let count = self.1.by_ref().take(batch_size).count();
        let records = Tensor::from_fill([count, RECORD], |bytes: &mut [u8]| Ok(self.0.read_exact(bytes)?))?;
        Ok((count > 0).then_some((records, count)))
    }

    fn position(&self) -> Vec<u64> {
        vec![self.1.start]
    }
}

/// Peak memory as the trainer streams a large file, with metrics, logs and checkpoints.
pub fn memory() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("records");
    let mut file = BufWriter::new(File::create(&path)?);
    let record = |index: u64| std::array::from_fn::<u8, RECORD, _>(|place| ((index + place as u64) % 10) as u8);
    (0..RECORDS).try_for_each(|index| file.write_all(&record(index))).and_then(|()| file.flush())?;

    let model = Sequential::new().then(Linear::new(RECORD - 1, 32)).then(Relu).then(Linear::new(32, 10));
    let opt = Adam::new(model.parameters(), 1e-4);
    let forward = |records: &Tensor| {
        let logits = model.forward(&(records.narrow(1, 1, RECORD - 1).cast(DType::F32) / 10.0));
        let labels = records.select(1, 0).cast(DType::I64);
        Outcome::new(cross_entropy(&logits, &labels)).predictions(&logits, &labels)
    };
    (Trainer::new(&model, &opt, forward).metric(Accuracy::new()).folder(folder.path()).quiet(true))
        .on_step(|status| {
            if status.step().is_multiple_of(10_000) {
                println!("{}", json!({ "step": status.step(), "peak_rss_mb": peak_rss_mb() }));
            }
            Ok(())
        })
        .fit(&StreamLoader::new(Records(path), RECORDS_A_BATCH))
        .map(drop)
}
