//! The trainer's loop. All that decides what it does next is in the checkpoints, so it can be resumed after any step.

use std::cell::Cell;
use std::sync::Arc;

use sintered_core::internal::require;

use super::data_fingerprint::DataOnly;
use super::loader::Batches;
use super::run_folder::RunFolder;
use super::signal::{self, Deferred};
use super::step::{Effect, Judge, Learner, Work};
use super::trainer::{Callback, Options};
use super::watch::Watch;
use super::{Checkpoint, Loader, Metrics, RunState, Scores, StopSignal, Trainer, finite};
use crate::distributed::Group;
use crate::module::Parameters;
use crate::{Buffer, Error, Generator, Hyper, Result, Stateful, Tensors, no_grad};

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It has had all its epochs or steps.
    Finished,
    /// Its patience ran out.
    StoppedEarly,
    /// A signal or a callback asked it to stop. It can be resumed.
    Interrupted,
}

/// How a run ended.
///
/// After Ctrl-C or SIGTERM, a program that asks for the [`ending`](Self::ending) is trusted to stop by itself. If it
/// drops this without asking, the signal ends the process then, so that a half-trained model does not pass for a
/// finished one.
#[derive(Clone, Debug)]
pub struct Fit {
    ending: Ending,
    steps: u64,
    epochs: u64,
    scores: Scores,
    _signal: Option<Arc<Deferred>>,
}

impl Fit {
    /// Why it ended.
    pub fn ending(&self) -> Ending {
        if self.ending == Ending::Interrupted {
            signal::acknowledge();
        }
        self.ending
    }

    /// How many steps it has had, those before a resume too.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// How many epochs it has finished.
    pub fn epochs(&self) -> u64 {
        self.epochs
    }

    /// The scores of the last review, or of the best if that was restored. An interrupted run may have none.
    pub fn scores(&self) -> &Scores {
        &self.scores
    }
}

/// What a callback is told.
#[derive(Debug)]
pub struct Status<'a> {
    step: u64,
    epochs: u64,
    scores: Option<&'a Scores>,
    stop: &'a Cell<bool>,
}

impl Status<'_> {
    /// How many steps have been taken.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// How many epochs have been finished.
    pub fn epochs(&self) -> u64 {
        self.epochs
    }

    /// A review's scores, or those of a step that is logged.
    pub fn scores(&self) -> Option<&Scores> {
        self.scores
    }

    /// Has the run save and stop, on every rank.
    pub fn stop(&self) {
        self.stop.set(true);
    }
}

/// A saved whole number.
#[derive(Stateful)]
struct Count(Hyper);

impl Count {
    fn get(&self) -> u64 {
        self.0.get() as u64
    }

    fn set(&self, count: u64) {
        self.0.set(count as f64);
    }
}

/// How far a run has come.
#[derive(Stateful)]
struct Place {
    step: Count,
    epochs: Count,
    /// The steps at which this epoch began, and at which the last review was.
    epoch_began: Count,
    reviewed: Count,
    /// 1 if a review is owed, else 0.
    review_due: Count,
    best: Hyper,
    reviews_since_best: Count,
    /// The training metrics since the last log, on this rank; from the last review to that log, on all; and between the
    /// last two reviews.
    unlogged: Metrics,
    unreviewed: Metrics,
    last_reviewed: Metrics,
}

/// The rest of this rank's epoch.
struct Epoch<B> {
    batches: Option<Batches<B>>,
    /// What the rank works on once its shard of a stream has run out, until those of the others have.
    stand_in: Option<B>,
}

pub(super) struct Run<'s, 'a, B> {
    learner: &'s Learner<'a, B>,
    options: &'s Options<'a>,
    group: &'s Group,
    on_step: &'s mut [Callback<'a>],
    on_review: &'s mut [Callback<'a>],
    loader: &'s dyn Loader<B>,
    /// Whether every rank's epoch has as many batches.
    even: bool,
    learn: Effect<'s, Work<B>>,
    judge: Option<Judge<'s, B>>,
    place: &'s Place,
    state: RunState<'s>,
    folder: Option<RunFolder<'s>>,
    stop: Cell<bool>,
    watch: Watch,
    /// Those of the last review in this process.
    scores: Option<Scores>,
}

impl<'a, B: Tensors> Run<'_, 'a, B> {
    pub fn fit(trainer: &mut Trainer<'a, B>, loader: &dyn Loader<B>) -> Result<Fit> {
        let Trainer { learner, validation, options, on_step, on_review } = trainer;
        let (learner, options, group) = (&*learner, &*options, learner.group);
        StopSignal::check()?;
        require!(options.folder.is_some() || !options.restore_best, "Trainer", "`restore_best` needs a `folder`");
        [loader].into_iter().chain(*validation).try_for_each(|loader| learner.join(loader))?;
        let owners = RunState::new().with("model", learner.model).with("state", &options.state);
        group.broadcast(&owners)?;
        Generator::current().branch(group.rank());

        let count = || Count(Hyper::new(0.0));
        let place = Place {
            step: count(),
            epochs: count(),
            epoch_began: count(),
            reviewed: count(),
            review_due: count(),
            best: Hyper::new(f64::NAN),
            reviews_since_best: count(),
            unlogged: learner.sums()?,
            unreviewed: learner.metrics.fresh(),
            last_reviewed: learner.metrics.fresh(),
        };
        let (scaler, accumulate) = (learner.scaler(), Buffer::fixed(learner.accumulate as usize));
        let validation_data = validation.map(|loader| DataOnly(loader));
        let state = (owners.clone().with("optimizer", learner.optimizer).with("scheduler", &options.scheduler))
            .with("scaler", &scaler)
            .with("ema", &learner.ema)
            .with("loader", loader)
            .with("validation", &validation_data)
            .with("trainer", &place)
            .with("trainer.accumulate", &accumulate);
        let learn = learner.teach(&owners, loader, &place.unlogged)?;
        let judge = validation.map(|loader| learner.judge(loader)).transpose()?;

        let monitor = options.monitor(judge.is_some());
        let mut names = learner.metrics.scores()?;
        if judge.is_some() {
            names.merge("val_", names.clone());
        }
        let known: Vec<_> = names.iter().map(|(name, _)| name).collect();
        require!(known.contains(&monitor), "Trainer", "there is no score {monitor:?} to watch, only {known:?}");

        let open = |path| RunFolder::open(path, learner, options, (monitor, &known), &state);
        let folder = options.folder.as_deref().map(open).transpose()?;
        let _listening = folder.is_some().then(StopSignal::catch).transpose()?;
        let count = loader.batch_count();
        let by_epochs = count
            .zip(options.epochs())
            .map(|(batches, epochs)| (batches as u64).div_ceil(learner.accumulate).saturating_mul(epochs));
        let total = by_epochs.into_iter().chain(options.steps).min();
        let watch = Watch::new(options, group.rank(), place.step.get(), total);
        let (even, place, stop, scores) = (count.is_some(), &place, Cell::new(false), None);
        let mut run = Run {
            learner,
            options,
            group,
            on_step,
            on_review,
            loader,
            even,
            learn,
            judge,
            place,
            state,
            folder,
            stop,
            watch,
            scores,
        };
        if run.folder.as_ref().is_some_and(|folder| !folder.is_occupied()) {
            run.open_log(place.step.get())?;
        }
        let outcome = run.train().and_then(|ending| run.conclude(ending));
        let closed = run.watch.close(outcome.as_ref().map(|fit| (fit.ending, fit.steps, &fit.scores)));
        outcome.and_then(|fit| closed.map(|()| fit))
    }

    fn train(&mut self) -> Result<Ending> {
        let (place, options) = (self.place, self.options);
        let mut batches = None;
        loop {
            let ending = self.ending();
            // The last step and the end of its epoch may each call for a review, but one is enough.
            let due = (ending.is_some() || place.review_due.get() == 1) && place.reviewed.get() < place.step.get();
            let work_remains = due || ending.is_none();
            let mut interrupted = self.stop_agreed()? && work_remains;
            if due && !interrupted {
                interrupted = !self.review()?;
            }
            if interrupted {
                self.save(f64::NAN)?;
                return Ok(Ending::Interrupted);
            }
            match ending {
                _ if due => continue,
                Some(ending) => return Ok(ending),
                None => place.review_due.set(0),
            }

            let epoch = match &mut batches {
                Some(epoch) => epoch,
                None => batches.insert(self.open_epoch()?),
            };
            let (stepped, ended) = self.advance(epoch)?;
            let step = place.step.get() + u64::from(stepped);
            if ended {
                require!(step > place.epoch_began.get(), "Trainer", "epoch {} has no batches", place.epochs.get());
                place.epochs.set(place.epochs.get() + 1);
                place.epoch_began.set(step);
                self.loader.set_epoch(self.loader.next_epoch());
                batches = None;
            }
            if stepped {
                place.step.set(step);
                self.after_step(step)?;
            }
            let due = options.review_every.map_or(ended, |steps| stepped && step.is_multiple_of(steps));
            place.review_due.set(due.into());
            if stepped && !due && step.is_multiple_of(options.checkpoint_every) {
                self.save(f64::NAN)?;
            }
        }
    }

    fn ending(&self) -> Option<Ending> {
        let reached = |limit: Option<u64>, count: &Count| limit.is_some_and(|limit| count.get() >= limit);
        if reached(self.options.steps, &self.place.step) || reached(self.options.epochs(), &self.place.epochs) {
            return Some(Ending::Finished);
        }
        reached(self.options.patience, &self.place.reviews_since_best).then_some(Ending::StoppedEarly)
    }

    fn on_any_rank(&self, holds: bool) -> Result<bool> {
        let mut count = [holds.into()];
        self.group.sum(&mut count).map(|()| count[0] > 0.0)
    }

    fn stop_agreed(&self) -> Result<bool> {
        self.on_any_rank(self.stop.get() || signal::caught().is_some())
    }

    fn open_epoch(&self) -> Result<Epoch<B>> {
        let own = self.loader.next_epoch() as f64;
        let mut sum = [own];
        self.group.sum(&mut sum)?;
        // A rank whose shard of a stream had run out when the run was saved is an epoch ahead of the others.
        let has_run_out = !self.even && own * self.group.size() as f64 > sum[0];
        Ok(Epoch { batches: (!has_run_out).then(|| self.loader.batches()), stand_in: None })
    }

    /// Takes part in the other ranks' step with a batch that counts for nothing, and leaves running statistics alone.
    fn stand_in(&self, batch: &mut Option<B>, first: bool, last: bool) -> Result<()> {
        if batch.is_none() {
            *batch = self.loader.first_epoch().next().transpose()?;
        }
        let rank = self.group.rank();
        require!(batch.is_some(), "Trainer", "the stream has nothing for rank {rank}; use fewer ranks, or more shards");
        self.loader.weight().set(0.0);
        let buffers = self.learner.model.named_buffers();
        let before: Vec<_> = buffers.iter().map(|(_, buffer)| buffer.tensor()).collect();
        let mut work = (batch.take(), first, last);
        let outcome = self.learn.call(&mut work);
        buffers.iter().zip(before).for_each(|((_, buffer), value)| buffer.set(value));
        *batch = work.0;
        outcome
    }

    /// Takes a step if the epoch has another batch. Says whether it did, and whether the epoch has ended.
    fn advance(&self, Epoch { batches, stand_in }: &mut Epoch<B>) -> Result<(bool, bool)> {
        for index in 0..self.learner.accumulate {
            let batch = batches.as_mut().and_then(Iterator::next).transpose()?;
            let has_more = if self.even { batch.is_some() } else { self.on_any_rank(batch.is_some())? };
            if !has_more {
                if index > 0 {
                    self.learn.call(&mut (None, false, true))?;
                }
                return Ok((index > 0, true));
            }
            let (first, last) = (index == 0, index + 1 == self.learner.accumulate);
            match batch {
                Some(_) => self.learn.call(&mut (batch, first, last))?,
                None => self.stand_in(stand_in, first, last)?,
            }
        }
        let spent = batches.as_mut().filter(|batches| self.even && batches.size_hint().1 == Some(0));
        Ok((true, spent.is_some_and(|batches| batches.next().is_none())))
    }

    fn after_step(&mut self, step: u64) -> Result<()> {
        let scores = step.is_multiple_of(self.options.log_every).then(|| self.log()).transpose()?.flatten();
        self.options.scheduler.iter().for_each(|scheduler| scheduler.step());
        self.watch.step(step);
        let status = Status { step, epochs: self.place.epochs.get(), scores: scores.as_ref(), stop: &self.stop };
        self.on_step.iter_mut().try_for_each(|callback| callback(&status))
    }

    /// The sums since the last log, unless the loss among them is not finite.
    fn unlogged(&self) -> Result<Vec<f64>> {
        let (sums, step) = (self.place.unlogged.sums(self.group)?, self.place.step.get());
        if sums[0].is_finite() {
            return Ok(sums);
        }
        let first = ((step - 1) / self.options.log_every * self.options.log_every).max(self.place.reviewed.get()) + 1;
        let when = if first == step { format!("step {step}") } else { format!("one of steps {first} to {step}") };
        let latest = self.folder.as_ref().and_then(RunFolder::latest);
        let kept = latest.map(|path| format!("; the last good checkpoint is {}", path.display())).unwrap_or_default();
        Err(Error::value("Trainer", format!("the loss was {} in {when}{kept}", sums[0])))
    }

    fn open_log(&mut self, step: u64) -> Result<()> {
        let folder = self.options.folder.as_deref().filter(|_| self.group.rank() == 0);
        self.group.agree(self.watch.open_log(folder, self.learner.model, step))
    }

    /// Moves an earlier run out of the folder, now that this one has something to write.
    fn make_room(&mut self) -> Result<()> {
        let Some(folder) = self.folder.as_mut().filter(|folder| folder.is_occupied()) else { return Ok(()) };
        folder.make_room()?.inspect(|earlier| self.watch.moved_aside(earlier));
        self.open_log(0)
    }

    /// Logs the training scores since the last log, if there has been a step.
    fn log(&mut self) -> Result<Option<Scores>> {
        let sums = self.unlogged()?;
        self.make_room()?;
        self.place.unlogged.reset();
        self.place.unreviewed.add(&sums);
        if sums[1] == 0.0 {
            return Ok(None);
        }
        let mut scores = self.learner.metrics.score(&sums);
        scores.set("lr", self.learner.optimizer.lr());
        // The matrix of a few batches would only hide that of the last review.
        scores.confusion = None;
        self.watch.log(self.place.step.get(), &scores)?;
        Ok(Some(scores))
    }

    /// The validation scores, if there is validation and it is not interrupted.
    fn validate(&self, interrupted: &dyn Fn() -> bool) -> Result<Option<Scores>> {
        // Running statistics drift apart between ranks.
        self.group.broadcast(&self.learner.model.named_buffers())?;
        let mut scores = Scores::new();
        let Some(judge) = &self.judge else { return Ok(Some(scores)) };
        Ok(judge.run(interrupted)?.map(|found| {
            scores.merge("val_", found);
            scores
        }))
    }

    /// False if it was interrupted, and is still owed.
    fn review(&mut self) -> Result<bool> {
        let (place, step) = (self.place, self.place.step.get());
        self.log()?;
        let Some(validation) = self.validate(&|| signal::caught().is_some())? else { return Ok(false) };
        place.last_reviewed.load_state_dict(place.unreviewed.state_dict())?;
        place.unreviewed.reset();
        let mut scores = place.last_reviewed.scores()?;
        scores.merge("", validation.clone());

        let score = scores.get(self.options.monitor(self.judge.is_some())).unwrap_or(f64::NAN);
        let (best, sign) = (place.best.get(), if self.options.maximize { -1.0 } else { 1.0 });
        let improved = sign * score < sign * best || best.is_nan() && !score.is_nan();
        place.best.set(if improved { score } else { best });
        place.reviews_since_best.set(if improved { 0 } else { place.reviews_since_best.get() + 1 });
        place.reviewed.set(step);
        place.review_due.set(0);

        self.watch.review(step, (place.epoch_began.get() == step).then(|| place.epochs.get()), &scores, validation)?;
        let status = Status { step, epochs: place.epochs.get(), scores: Some(&scores), stop: &self.stop };
        self.on_review.iter_mut().try_for_each(|callback| callback(&status))?;
        self.scores = Some(scores);
        self.save(score).map(|()| true)
    }

    fn save(&mut self, score: f64) -> Result<()> {
        self.unlogged()?;
        self.make_room()?;
        let step = self.place.step.get();
        self.folder.iter_mut().try_for_each(|folder| folder.save(step, &self.state, score))
    }

    fn conclude(&mut self, mut ending: Ending) -> Result<Fit> {
        let (steps, epochs) = (self.place.step.get(), self.place.epochs.get());
        if self.folder.is_none() {
            // No checkpoint has looked at the weights, and no loss has been computed from the last ones.
            self.group.agree(finite::check_trained(self.learner.model, steps))?;
        }
        if ending != Ending::Interrupted {
            if self.options.restore_best && !self.place.best.get().is_nan() {
                self.restore_best()?;
            }
            if self.scores.is_none() {
                let mut scores = self.place.last_reviewed.scores()?;
                scores.merge("", self.validate(&|| false)?.unwrap_or_default());
                self.scores = Some(scores);
            }
        }
        // A signal that came after the last review must not go unheard either.
        let signalled = self.on_any_rank(signal::caught().is_some())?;
        if signalled {
            ending = Ending::Interrupted;
        }
        let deferred = (signalled && self.group.rank() == 0).then(|| Arc::new(Deferred));
        Ok(Fit { ending, steps, epochs, scores: self.scores.take().unwrap_or_default(), _signal: deferred })
    }

    /// Gives every parameter the value that the best review scored, which is its average if there is one.
    fn restore_best(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let mut parts = vec![("model".to_owned(), self.learner.model as &dyn Stateful)];
        parts.extend(self.options.state.with_parameters().map(|(name, part)| (format!("state.{name}"), *part)));
        parts.push(("ema".to_owned(), &self.learner.ema));
        parts.push(("trainer.last_reviewed".to_owned(), &self.place.last_reviewed));
        let load = |best: Checkpoint| parts.iter().try_for_each(|(name, part)| best.load(name, *part));
        self.group.agree(folder.read_best().and_then(|best| best.map_or(Ok(()), load)))?;
        let restored = parts.iter().fold(RunState::new(), |all, (name, part)| all.with(name, *part));
        self.group.broadcast(&restored)?;

        if let Some(ema) = self.learner.ema {
            // A copy and not a swap, so that `Ema::averaged` and `Ema::swap` still give the average.
            let params = Parameters::of(&restored);
            let averages: Vec<_> =
                ema.averaged(|| no_grad(|| params.iter().map(|(_, param)| param.tensor()).collect()));
            params.iter().zip(averages).for_each(|((_, param), average)| param.set(average));
        }
        self.scores = None;
        Ok(())
    }
}

impl Options<'_> {
    pub fn epochs(&self) -> Option<u64> {
        self.epochs.or(self.steps.is_none().then_some(1))
    }

    fn monitor(&self, validates: bool) -> &str {
        self.monitor.as_deref().unwrap_or(if validates { "val_loss" } else { "loss" })
    }
}
