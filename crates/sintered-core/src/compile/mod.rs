//! Compiled functions: trace once, optimise, and replay while nothing that the trace depended on changes.

#![expect(clippy::result_large_err, reason = "a warm call may pass over other plans, and must not allocate to say why")]

mod build;
mod cache;
mod derivative;
mod explain;
mod guards;
mod joint;
mod links;
mod prelude;
mod program;
mod rechecks;
mod rewrite;
mod run;
mod traced;

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use build::Entry;
use cache::Cache;
pub use cache::CompileStats;
pub use explain::Explanation;
use guards::Scopes;
pub use rewrite::Rewrite;
use run::Frame;

use crate::container::Flat;
use crate::error::OrPanic;
use crate::{Result, Tensor, Tensors, state};

/// Turns `f` into one fused program: the forward pass, and any backward pass and optimiser step inside it.
///
/// The first call runs `f` on placeholders and records its ops. Later calls replay an optimised plan of them, until a
/// shape, a mode or anything else that the trace depended on changes; then `f` is traced again.
/// [`Param`](crate::Param)s, [`Buffer`](crate::Buffer)s, [`Hyper`](crate::Hyper)s and random numbers are found by
/// themselves and stay live.
///
/// Rust code in `f` runs only while it is traced, so reading a tensor's elements inside it panics. A plain number or
/// tensor that it captures is written into the plan. To see that none has changed, `f` is traced again on calls 2, 4 and 8,
/// and then ever more rarely, but on at least one call in 256. If one has, and an earlier call may have used the old value, the
/// call fails. Keep what varies in a `Hyper` or a `Buffer`, or choose [`trace_every_call`](Compiled::trace_every_call).
///
/// ```
/// # use sintered::prelude::*;
/// let layer = Linear::new(3, 1);
/// let opt = Sgd::new(layer.parameters(), 0.1);
/// let step = compile(|(x, y): &(Tensor, Tensor)| {
///     let loss = mse_loss(&layer.forward(x), y);
///     opt.zero_grad();
///     loss.backward();
///     opt.step();
///     loss
/// });
///
/// let x = Tensor::randn([64, 3]);
/// let batch = (x.clone(), x.sum_axis(Keep(1)));
/// let losses: Vec<f64> = (0..100).map(|_| step.call(&batch).item()).collect();
/// assert!(losses[99] < 1e-3 && step.stats().traces() == 1);
/// ```
pub fn compile<'a, I: Tensors, O: Tensors>(f: impl Fn(&I) -> O + Send + Sync + 'a) -> Compiled<'a, I, O> {
    Compiled { f: Box::new(f), cache: Cache::default(), rewrites: Vec::new() }
}

/// A function made by [`compile`], with its plans. Any number of threads may call it at once.
pub struct Compiled<'a, I, O> {
    f: Box<dyn Fn(&I) -> O + Send + Sync + 'a>,
    cache: Cache,
    rewrites: Vec<Arc<Rewrite>>,
}

/// A function on flattened values. The rest of this module is not generic, so that it is compiled once.
type Function<'a> = &'a dyn Fn(&Flat) -> Flat;

impl<I: Tensors, O: Tensors> Compiled<'_, I, O> {
    /// Runs the function. On a GPU this returns once the work is queued, and a kernel's failure shows when a value is
    /// next read.
    ///
    /// # Panics
    /// Where [`try_call`](Self::try_call) gives an error.
    #[track_caller]
    pub fn call(&self, input: &I) -> O {
        self.run(input, false).or_panic()
    }

    /// Runs the function. If a kernel fails, as on an index out of range, no state has changed. On a GPU, this waits
    /// for any kernel that can fail.
    ///
    /// # Panics
    /// On a bug in the function, as it would eagerly.
    pub fn try_call(&self, input: &I) -> Result<O> {
        self.run(input, true)
    }

    fn run(&self, input: &I, waits: bool) -> Result<O> {
        let planned = self.run_plan(&|flat| input.flatten(flat), &|arguments| self.flat_call(arguments), waits)?;
        Ok(planned.unwrap_or_else(|| (self.f)(input)))
    }

    /// As [`try_call`](Self::try_call), but the trace sees the input's skipped fields too. Those are not guarded, so the
    /// function must be traced on every call.
    #[doc(hidden)]
    pub fn try_call_with_skipped_fields(&self, input: &mut I) -> Result<O> {
        let mut given = Flat::default();
        input.flatten(&mut given);
        let input = RefCell::new(input);
        let trace = |placeholders: &Flat| {
            let (mut input, mut results) = (input.borrow_mut(), Flat::default());
            exchange_tensors(*input, &given.tensors, &placeholders.tensors);
            (self.f)(&input).flatten(&mut results);
            exchange_tensors(*input, &placeholders.tensors, &given.tensors);
            results
        };
        let planned = self.run_plan(&|flat| input.borrow().flatten(flat), &trace, true)?;
        Ok(planned.unwrap_or_else(|| (self.f)(&input.borrow())))
    }

    /// `None` if the function is to run eagerly.
    fn run_plan(&self, flatten: &dyn Fn(&mut Flat), f: Function<'_>, waits: bool) -> Result<Option<O>> {
        if !Scopes::allow_plans() {
            return Ok(None);
        }
        let mut frame = Frame::borrow();
        frame.waits = waits;
        flatten(&mut frame.arguments);
        frame.arguments.tensors.extend(state::gate());
        let planned = self.cache.call(&mut frame, f, &self.rewrites)?;
        Ok(planned.then(|| O::rebuild(&mut frame.results.reader())))
    }

    /// Traces the function for this input and shows its graph and plan. It runs nothing, and caches nothing.
    pub fn explain(&self, input: &I) -> Result<Explanation> {
        let mut arguments = Flat::default();
        input.flatten(&mut arguments);
        arguments.tensors.extend(state::gate());
        Explanation::new(&|arguments| self.flat_call(arguments), &arguments, &self.rewrites)
    }

    fn flat_call(&self, arguments: &Flat) -> Flat {
        let mut results = Flat::default();
        (self.f)(&I::rebuild(&mut arguments.reader())).flatten(&mut results);
        results
    }
}

/// Replaces the tensors of `value`, which are `old` in order, by `new`.
fn exchange_tensors(value: &mut impl Tensors, old: &[Tensor], new: &[Tensor]) {
    let mut pairs = old.iter().zip(new);
    value.for_each_tensor(&mut |x| {
        if let Some((_, new)) = pairs.next().filter(|(old, _)| old.address() == x.address()) {
            *x = new.clone();
        }
    });
}

impl<I, O> Compiled<'_, I, O> {
    /// Traces the function on every call, as `Trainer` does, so that it may depend on anything.
    ///
    /// A trace runs no kernel, and takes about a microsecond an op. Its plan is reused while the ops stay the same, and a
    /// captured number or tensor that changes becomes an input of that plan. The function may also read values, draw
    /// numbers on the host and keep tensors for later; the ops that lead to those then run once more, eagerly. If its
    /// results can be differentiated, all of it runs eagerly.
    #[must_use]
    pub fn trace_every_call(mut self, every: bool) -> Self {
        self.cache.trace_every_call = every;
        self
    }

    /// Keeps at most this many plans, 32 by default. Beyond that, the one unused for longest goes.
    ///
    /// # Panics
    /// If `plans` is 0.
    #[must_use]
    #[track_caller]
    pub fn cache_size(mut self, plans: usize) -> Self {
        assert!(plans > 0, "cache_size: a compiled function needs room for at least one plan");
        self.cache.capacity = plans;
        self
    }

    /// Once the cache is full, runs the function eagerly on whatever it has no plan for, instead of tracing again.
    ///
    /// This suits inputs of ever new shapes. Since eager and compiled results differ in their last bits, it makes those
    /// depend on which calls came first.
    #[must_use]
    pub fn eager_when_full(mut self, eager: bool) -> Self {
        self.cache.eager_when_full = eager;
        self
    }

    /// Applies a rewrite of your own to each trace, before the built-in passes and after earlier rewrites.
    #[must_use]
    pub fn rewrite(mut self, rewrite: Rewrite) -> Self {
        self.rewrites.push(Arc::new(rewrite));
        self.cache.clear();
        self
    }

    /// How many calls found a plan, how many did not, and why the last of those did not.
    pub fn stats(&self) -> CompileStats {
        self.cache.stats()
    }
}

impl<I, O> fmt::Debug for Compiled<'_, I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Compiled").field(&self.stats()).finish()
    }
}
