//! The training loop, with its validation, checkpoints and exports.

use std::path::PathBuf;
use std::time::Instant;

use sintered::prelude::*;
use sintered::train::{Checkpoints, RunState, StopSignal};
use sintered::{Error, Result};

use super::fingerprints::Fingerprints;
use super::folders::{FINGERPRINTS, LOG, PLOT, VALIDATION_LOG, holds_another_export};
use super::history::{History, Point};
use super::progress::Screen;
use super::trainer::Length;
use super::{Output, Status, Trainer, plot};
use crate::data::{PositionLoader, resume_format_1};
use crate::error::ensure;
use crate::export::{Weights, state_files, write_folder};
use crate::{Data, Inputs, Loader, PositionBatch, draft};

/// The log has a line for this many batches, as bullet's does.
const LOG_EVERY: u64 = 32;
/// The version of [`Position`], and of the order of the data that it points into.
const VERSION: u32 = 1;

struct Run<'a, I: Inputs> {
    trainer: Trainer<'a, I>,
    files: Option<RunFiles>,
    screen: Screen,
    /// How many batches are done, counting those of the superbatches before the first.
    step: u64,
    /// The step of the last checkpoint, or the first step.
    saved: u64,
    loader: PositionLoader<I::Position>,
    /// The sums of the losses since the superbatch began, and since the log's last line.
    sums: [f64; 2],
    training: History,
    validation: History,
    progress: Status,
}

/// Where a run is saved.
struct RunFiles {
    output: Output,
    checkpoints: Checkpoints,
    fingerprints: Fingerprints,
}

/// What a checkpoint holds besides the network and the optimiser.
#[derive(Stateful)]
struct Position {
    place: Buffer,
    sums: Buffer,
}

pub(super) fn run<I: Inputs>(mut trainer: Trainer<'_, I>, data: &Data<I::Position>) -> Result<Status> {
    StopSignal::check()?;
    let Length { first, last, batches } = trainer.length;
    let (network, optimizer, batch_size) = (trainer.network, trainer.optimizer, trainer.batch_size);
    let loss = std::mem::replace(&mut trainer.loss, Box::new(|outputs, _| outputs.clone()));
    let mean_loss = |batch: &PositionBatch| {
        let losses = loss(&network.forward(batch), &batch.targets);
        match &batch.weights {
            Some(weights) => (losses.reshape(weights.shape()) * weights).mean(),
            None => losses.mean(),
        }
    };
    let measure = compile(|batch: &PositionBatch| evaluating(|| no_grad(|| mean_loss(batch))));
    let learn = compile(|batch: &PositionBatch| {
        let loss = mean_loss(batch);
        loss.backward();
        optimizer.step();
        optimizer.zero_grad();
        loss
    });
    optimizer.zero_grad();

    let step = (first - 1) * batches;
    let mut run = Run {
        files: open(&trainer, data)?,
        screen: Screen::new(last, batches, batch_size, trainer.quiet),
        step,
        saved: step,
        loader: loader(&trainer, data, step)?,
        sums: [0.0; 2],
        training: History::default(),
        validation: History::default(),
        progress: Status { superbatch: first, ..Status::default() },
        trainer,
    };
    let is_resumed = run.resume()?;
    let first_step = run.step;
    let mut loaded = run.loader.iter();
    let signal = run.files.is_some().then(StopSignal::catch).transpose()?;

    let (mut since, mut timed) = (Instant::now(), 0);
    while run.step < last * batches {
        let (lr, wdl) = run.trainer.rates(run.step)?;
        optimizer.set_lr(lr);
        let loss = match loaded.next().expect("the stream ends only after an error") {
            Ok(batch) => learn.try_call(&batch)?.try_item()?,
            Err(error) => return run.save(f64::NAN).and_then(|()| run.allow_mending(data, is_resumed)).and(Err(error)),
        };
        timed += batch_size;
        let positions_per_second = timed as f64 / since.elapsed().as_secs_f64();
        run.progress = Status { lr, wdl, positions_per_second, ..run.progress };
        run.record(loss)?;
        if run.step == first_step + 1 {
            run.make_room(is_resumed)?;
        }

        let stop = (run.trainer.on_batch)(&run.progress).is_break();
        if run.progress.batches == batches {
            run.end_superbatch(&measure)?;
            (since, timed) = (Instant::now(), 0);
        }
        if (stop || signal.as_ref().is_some_and(StopSignal::requested)) && !run.progress.finished {
            run.save(f64::NAN)?;
            let Status { superbatch, batches, .. } = run.progress;
            let advice = if run.files.is_some() { "; run it again to go on" } else { "" };
            run.screen.line(format!("stopped after batch {batches} of superbatch {superbatch}{advice}"));
            break;
        }
    }
    Ok(run.progress)
}

fn open<I: Inputs>(trainer: &Trainer<'_, I>, data: &Data<I::Position>) -> Result<Option<RunFiles>> {
    let Some(output) = &trainer.output else { return Ok(None) };
    // A mistake in the list should not wait for the first export to show.
    output.save_list.as_ref().map(|list| list.layout(&Weights::of(trainer.network))).transpose()?;
    let fingerprints = Fingerprints::of(trainer, data)?;
    if output.resumes() {
        fingerprints.check(&output.run_folder().join(FINGERPRINTS), trainer).map_err(with_advice)?;
    }
    let checkpoints = (output.open(trainer.length)?)
        .setting("the data", data.fingerprint())
        .setting("the seed", trainer.seed)
        .setting("the version of the run's format", VERSION)
        .setting("the batch size", trainer.batch_size)
        .setting("the batches in a superbatch", trainer.length.batches);
    Ok(Some(RunFiles { output: output.clone(), checkpoints, fingerprints }))
}

fn loader<I: Inputs>(
    trainer: &Trainer<'_, I>,
    data: &Data<I::Position>,
    step: u64,
) -> Result<PositionLoader<I::Position>> {
    let (wdl, length) = (trainer.wdl.clone(), trainer.length);
    let loader = Loader::new(data.clone(), trainer.encoder.clone(), trainer.batch_size)
        .blend(move |batch| wdl.at(length.time(batch)) as f32)
        .seed(trainer.seed)
        .first_batch(step)
        .device(crate::net::device_of(trainer.network));
    if let Some(workers) = trainer.workers { loader.workers(workers) } else { loader }.build()
}

fn with_advice(refusal: Error) -> Error {
    Error::other(format!("{refusal}\nRestart the run, or give this one another name."))
}

impl<I: Inputs> Run<'_, I> {
    fn position(&self) -> Position {
        let words = self.loader.state_dict()["position"].to_vec::<i64>();
        let place = words.get(4..).unwrap_or(&[0, 0]);
        Position {
            place: Buffer::resizable(Tensor::from_slice(place, [place.len() / 2, 2])),
            sums: Buffer::new(Tensor::new(self.sums)),
        }
    }

    /// Says whether there was a run to go on with.
    fn resume(&mut self) -> Result<bool> {
        let (position, Length { last, batches, .. }) = (self.position(), self.trainer.length);
        let resuming = self.files.as_mut().filter(|files| files.output.resumes());
        let Some(RunFiles { output, checkpoints, .. }) = resuming else { return Ok(false) };
        let Some(resumed) = checkpoints.resume(&state(&self.trainer, &position)).map_err(with_advice)? else {
            return Ok(false);
        };
        (self.step, self.saved) = (resumed.step(), resumed.step());
        resume_format_1(&self.loader, self.step, &position.place.tensor())?;
        self.sums.copy_from_slice(&position.sums.tensor().to_vec());

        let time = self.trainer.length.time(self.step.saturating_sub(1));
        let (superbatch, done, folder) = (time.superbatch, time.batch + 1, output.run_folder());
        self.training = History::read(&folder.join(LOG), (superbatch, done))?;
        self.validation = History::read(&folder.join(VALIDATION_LOG), (superbatch, done))?;
        let (loss, validation_loss) = (self.sums[0] / done as f64, self.validation.0.last().map(|point| point.loss));
        let finished = self.step >= last * batches;
        self.progress = Status { superbatch, batches: done, loss, validation_loss, finished, ..self.progress };

        self.screen.line(match finished {
            true => format!("{} has done its {last} superbatches; raise their number, or restart it", folder.display()),
            false => format!("resuming {} after batch {done} of superbatch {superbatch}", folder.display()),
        });
        // The run may have ended between a checkpoint and its export, as it does when that overflows.
        if done == batches {
            self.export()?;
        }
        Ok(true)
    }

    /// Moves aside what the run would write over or mix with. It waits for the first step, so that a run which cannot
    /// start changes nothing.
    fn make_room(&mut self, is_resumed: bool) -> Result<()> {
        let Some(RunFiles { output, .. }) = &self.files else { return Ok(()) };
        let exports = output.exports_from(self.progress.superbatch);
        if is_resumed {
            return self.move_aside(&exports);
        }
        self.move_aside(&[exports, output.run_files()].concat())?;
        // No checkpoint is left, so this only forgets them.
        self.files.as_mut().map_or(Ok(()), |files| files.checkpoints.clear())
    }

    fn move_aside(&mut self, paths: &[PathBuf]) -> Result<()> {
        let Some(RunFiles { output, .. }) = self.files.as_ref().filter(|_| !paths.is_empty()) else { return Ok(()) };
        let aside = output.move_aside(paths)?;
        self.screen.line(format!("moved earlier work of this name to {}", aside.display()));
        Ok(())
    }

    /// After the data has failed. If it was damaged from the start, it must change before the run can go on, so its
    /// checksums are dropped. If it was damaged meanwhile, putting it back restores them.
    fn allow_mending(&mut self, data: &Data<I::Position>, is_resumed: bool) -> Result<()> {
        let Length { first, batches, .. } = self.trainer.length;
        let has_checkpoint = is_resumed || self.step > (first - 1) * batches;
        let Some(RunFiles { output, fingerprints, .. }) = self.files.as_mut().filter(|_| has_checkpoint) else {
            return Ok(());
        };
        if data.checksums().is_ok_and(|checksums| checksums == fingerprints.data) {
            fingerprints.data.clear();
            fingerprints.write(&output.run_folder().join(FINGERPRINTS), self.trainer.length.time(self.step))?;
        }
        Ok(())
    }

    /// Counts a batch.
    fn record(&mut self, loss: f64) -> Result<()> {
        let time = self.trainer.length.time(self.step);
        let (superbatch, done) = (time.superbatch, time.batch + 1);
        ensure!(loss.is_finite(), "the loss is {loss} in batch {done} of superbatch {superbatch}");
        if time.batch == 0 {
            self.sums = [0.0; 2];
        }
        self.sums = self.sums.map(|sum| sum + loss);
        self.step += 1;
        if done.is_multiple_of(LOG_EVERY) || done == self.trainer.length.batches {
            let loss = std::mem::take(&mut self.sums[1]) / (time.batch % LOG_EVERY + 1) as f64;
            self.training.0.push(Point { superbatch, batch: done, loss });
        }
        self.progress = Status { superbatch, batches: done, loss: self.sums[0] / done as f64, ..self.progress };
        self.screen.batch(&self.progress);
        Ok(())
    }

    fn end_superbatch(&mut self, measure: &Compiled<'_, PositionBatch, Tensor>) -> Result<()> {
        let Status { superbatch, batches, .. } = self.progress;
        let validation_loss = self.validate(measure)?;
        self.validation.0.extend(validation_loss.map(|loss| Point { superbatch, batch: batches, loss }));
        self.progress = Status { validation_loss, finished: superbatch == self.trainer.length.last, ..self.progress };
        self.screen.superbatch(&self.progress);
        self.screen.aside(|| (self.trainer.on_superbatch)(&self.progress))?;
        self.save(validation_loss.unwrap_or(f64::NAN))?;
        self.export()
    }

    fn validate(&self, measure: &Compiled<'_, PositionBatch, Tensor>) -> Result<Option<f64>> {
        let Trainer { validation, encoder, length, .. } = &self.trainer;
        let ((_, wdl), mut sum) = (self.trainer.rates(length.last * length.batches - 1)?, 0.0);
        for positions in validation.chunks(self.trainer.batch_size) {
            let batch =
                encoder.batch(positions, wdl as f32)?.into_device(crate::net::device_of(self.trainer.network))?;
            sum += measure.try_call(&batch)?.try_item()? * positions.len() as f64;
        }
        Ok((!validation.is_empty()).then(|| sum / validation.len() as f64))
    }

    /// The logs go first, so that they are never behind a checkpoint.
    fn save(&mut self, score: f64) -> Result<()> {
        let position = self.position();
        let unsaved = self.files.as_mut().filter(|_| self.step > self.saved);
        let Some(RunFiles { output, checkpoints, fingerprints }) = unsaved else { return Ok(()) };
        let folder = output.run_folder();
        fingerprints.write(&folder.join(FINGERPRINTS), self.trainer.length.time(self.step))?;
        draft::replace(&folder.join(LOG), &self.training.to_bytes())?;
        draft::replace(&folder.join(VALIDATION_LOG), &self.validation.to_bytes())?;
        checkpoints.save_scored(self.step, &state(&self.trainer, &position), score)?;
        self.saved = self.step;
        let svg = plot::svg(&self.training, &self.validation, self.trainer.length.batches);
        draft::replace(&folder.join(PLOT), svg.map_err(|cause| Error::other(cause.to_string()))?.as_bytes())
    }

    /// Exports the superbatch that has just ended, if it is due.
    fn export(&mut self) -> Result<()> {
        let superbatch = self.progress.superbatch;
        let due = self.files.as_ref().filter(|files| files.output.is_due(superbatch, self.trainer.length.last));
        let Some(RunFiles { output, .. }) = due else { return Ok(()) };
        let mut files = state_files(self.trainer.network, self.trainer.optimizer);
        files.push((LOG, self.training.to_bytes()));
        if let Some(list) = &output.save_list {
            let saved =
                |cause| Error::other(format!("{cause}\nThe run is saved, and goes on from here once that is mended."));
            files.extend(list.files(&Weights::of(self.trainer.network)).map_err(saved)?);
        }
        let folder = output.export_folder(superbatch);
        if holds_another_export(&folder, &files) {
            self.move_aside(std::slice::from_ref(&folder))?;
        }
        files.retain(|(name, _)| !folder.join(name).exists());
        write_folder(&folder, &files)?;
        self.screen.line(format!("exported {}", folder.display()));
        self.screen.aside(|| (self.trainer.on_export)(&folder))
    }
}

fn state<'a, I: Inputs>(trainer: &Trainer<'a, I>, position: &'a Position) -> RunState<'a> {
    RunState::new().with("network", trainer.network).with("optimizer", trainer.optimizer).with("position", position)
}
