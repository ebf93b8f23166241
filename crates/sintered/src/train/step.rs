//! The trainer's compiled functions: learning from a batch, updating the weights, and scoring a batch.

use std::collections::HashSet;
use std::sync::Arc;

use sintered_core::internal::{OrPanic, formula, require, trace};

use super::outcome::number;
use super::{Loader, Metrics, Outcome, Scores};
use crate::distributed::{DataParallel, Group};
use crate::module::Parameters;
use crate::optim::{Ema, LossScaler, Optimizer, ParamGroup, clip_grad_norm, clip_grad_value, multiply_gradients};
use crate::{Buffer, Compiled, Device, Generator, Module, Param, Precision, Result, Stateful, Tensor, Tensors};
use crate::{compile, evaluating, no_grad, with_generator, with_precision};

/// The model, and how it learns.
pub(super) struct Learner<'a, B> {
    pub model: &'a dyn Module,
    pub optimizer: &'a dyn Optimizer,
    pub forward: Box<dyn Fn(&B) -> Outcome + Send + Sync + 'a>,
    /// Only a pattern, which is never updated.
    pub metrics: Metrics,
    pub accumulate: u64,
    pub clip_norm: Option<f64>,
    pub clip_value: Option<f64>,
    pub precision: Precision,
    pub scaler: LossScaler,
    pub ema: Option<&'a Ema>,
    pub eager: bool,
    pub group: &'a Group,
}

type Fallible<'s, I> = Box<dyn Fn(&I) -> Result<()> + 's>;

/// A function that is run for its effects, compiled or not. Nobody has asked for it to be compiled, so it is traced on
/// every call, and does what it would do eagerly whatever it reads.
pub(super) enum Effect<'s, I> {
    Eager(Fallible<'s, I>),
    Compiled(Compiled<'s, I, ()>),
}

impl<'s, I: Tensors> Effect<'s, I> {
    fn new(eager: bool, f: impl Fn(&I) -> Result<()> + Send + Sync + 's) -> Self {
        if eager {
            return Self::Eager(Box::new(f));
        }
        // Nothing that can fail is run while tracing, so an error there is a bug in the calling code.
        Self::Compiled(compile(move |input| f(input).or_panic()).trace_every_call(true))
    }

    pub fn call(&self, input: &mut I) -> Result<()> {
        match self {
            Self::Eager(f) => f(input),
            Self::Compiled(f) => f.try_call_with_skipped_fields(input),
        }
    }
}

/// A batch, if there is one more for this step; whether it is the step's first; and whether the update follows.
pub(super) type Work<B> = (Option<B>, bool, bool);

impl<B: Tensors> Learner<'_, B> {
    pub fn scaler(&self) -> Option<&LossScaler> {
        (self.precision == Precision::F16).then_some(&self.scaler)
    }

    /// The metrics with sums of their own, on the model's device.
    pub fn sums(&self) -> Result<Metrics> {
        let device = self.model.parameters().iter().next().map_or(Device::cpu(), |(_, param)| param.device());
        let metrics = self.metrics.fresh();
        metrics.to_device(device).map(|()| metrics)
    }

    /// Checks that `loader` is this rank's shard, and gives it rank 0's seed.
    pub fn join(&self, loader: &dyn Loader<B>) -> Result<()> {
        let (own, (index, count)) = ((self.group.rank(), self.group.size()), loader.sharding());
        let remedy = "give each loader `.shard(group.rank(), group.size())`";
        let fits = own.1 == 1 || own == (index, count);
        require!(fits, "Trainer", "rank {} of {} has shard {index} of {count}; {remedy}", own.0, own.1);
        self.group.broadcast(loader)
    }

    /// The training step. `owners` holds every parameter that is saved.
    pub fn teach<'s>(
        &'s self,
        owners: &dyn Stateful,
        loader: &dyn Loader<B>,
        metrics: &'s Metrics,
    ) -> Result<Effect<'s, Work<B>>> {
        let optimised: HashSet<_> =
            self.optimizer.groups().iter().flat_map(ParamGroup::params).map(Param::id).collect();
        let all = Parameters::of(owners);
        let trained = all.clone().filter(|_, param| optimised.contains(&param.id()));
        let (strays, remedy) =
            (optimised.len() - trained.len(), "give what holds them to `state`, so that they are saved");
        require!(strays == 0, "Trainer", "{strays} of the optimiser's parameters are not the model's; {remedy}");
        let (parallel, items) = (DataParallel::over(&self.group.link, trained.clone())?, loader.weight().clone());
        // What the gradients so far count for.
        let counted = Buffer::new(Tensor::new(0.0f64));
        let forget = move || all.iter().for_each(|(_, param)| param.zero_grad());

        Ok(Effect::new(self.eager, move |(batch, first, last): &Work<B>| {
            if *first {
                forget();
            }
            let mut weight = (!first).then(|| counted.tensor());
            if let Some(batch) = batch {
                let outcome = with_precision(self.precision, || (self.forward)(batch));
                metrics.update(&outcome, &items);
                let own_weight = outcome.counted(&number(&items));
                if self.optimizer.reads_only_state() && trace::rest_is_known(&[&outcome.loss, &own_weight]) {
                    return Ok(());
                }
                weight = Some(self.backward(&outcome.loss, own_weight, weight, &trained));
            }
            let weight = weight.expect("a step has a batch");
            if *last {
                parallel.try_average_gradients(&weight)?;
                self.update(&trained);
                forget();
            } else {
                counted.set(weight);
            }
            Ok(())
        }))
    }

    /// Makes the gradients the weighted mean of those so far and those of `loss`, and gives the weight of both. A mean,
    /// unlike a sum, stays in the range that the loss scale was found for.
    fn backward(&self, loss: &Tensor, own: Tensor, before: Option<Tensor>, params: &Parameters) -> Tensor {
        let (loss, weight) = match before {
            None => (loss.clone(), own),
            Some(before) => {
                let mix = formula!("accumulate", |before, own| => {
                    let share = own.eq(0.0).select(0.0, own / (before + own));
                    [before + own, share, 1.0 - share]
                });
                let mix = mix.apply_all(&[&before, &own]);
                multiply_gradients(params, &mix[2]);
                (loss * mix[1].cast(loss.dtype()), mix[0].clone())
            }
        };
        self.scaler().map_or_else(|| loss.clone(), |scaler| scaler.scale(&loss)).backward();
        weight
    }

    fn update(&self, params: &Parameters) {
        let update = || {
            self.clip_value.inspect(|&limit| clip_grad_value(params, limit));
            self.clip_norm.inspect(|&limit| _ = clip_grad_norm(params, limit));
            self.optimizer.step();
            self.ema.inspect(|ema| ema.update());
        };
        match self.scaler() {
            Some(scaler) => _ = scaler.step_with(params, update),
            None => update(),
        }
    }

    pub fn judge<'s>(&'s self, loader: &'s dyn Loader<B>) -> Result<Judge<'s, B>> {
        let metrics = Arc::new(self.sums()?);
        let (sums, items) = (metrics.clone(), loader.weight().clone());
        let score = Effect::new(self.eager, move |batch: &B| {
            let forward = || with_precision(self.precision, || (self.forward)(batch));
            sums.update(&no_grad(|| evaluating(forward)), &items);
            Ok(())
        });
        Ok(Judge { loader, score, metrics, ema: self.ema, group: self.group })
    }
}

/// Scores a model on a loader's batches.
pub(super) struct Judge<'s, B> {
    loader: &'s dyn Loader<B>,
    score: Effect<'s, B>,
    metrics: Arc<Metrics>,
    ema: Option<&'s Ema>,
    group: &'s Group,
}

impl<B: Tensors> Judge<'_, B> {
    /// `None` if any rank was `interrupted`. Training's random stream is left alone.
    pub fn run(&self, interrupted: &dyn Fn() -> bool) -> Result<Option<Scores>> {
        self.metrics.reset();
        let mut cut = [0.0];
        let mut pass = || {
            let mut batches = self.loader.first_epoch().take_while(|_| !interrupted());
            with_generator(&Generator::new(self.group.rank() as u64), || {
                batches.try_for_each(|x| self.score.call(&mut x?))
            })?;
            cut[0] = interrupted().into();
            Ok::<(), crate::Error>(())
        };
        match self.ema {
            Some(ema) => ema.averaged(pass)?,
            None => pass()?,
        }
        self.group.sum(&mut cut)?;
        let sums = self.metrics.sums(self.group)?;
        require!(cut[0] > 0.0 || sums[1] > 0.0, "Trainer", "the loader to be scored has no batches");
        Ok((cut[0] == 0.0).then(|| self.metrics.score(&sums)))
    }
}
