//! Compiled functions: trace once, optimise the graph, and replay the plan for as long as its guards hold.
//!
//! A *plan* is an optimised graph that is loaded on a device. Its *guards* are the conditions under which it does what
//! the function would do, such as the shapes of the arguments. One call goes through these steps:
//!
//! 1. **Look up** a plan whose guards hold (`cache.rs`, `plan_table.rs`, `guards.rs`).
//! 2. **Trace** the function if there is no such plan (`traced.rs`). It is also traced now and then to check that a
//!    plan has not gone stale, since no guard can see what the closure captures (`check_schedule.rs`, `staleness.rs`).
//! 3. **Build** a plan from the trace if none matches it (`cached_plan.rs`). That applies the user's rewrites
//!    (`rewrite.rs`) and the back end's passes (`program.rs`), and hoists out the work that need not run on every call
//!    (`hoisted.rs`).
//! 4. **Run** the plan with its state locked, and commit the new state (`frame.rs`, `plan_runner.rs`). Some results
//!    are views and need no kernel (`result_views.rs`). A profile also gets the lines of each kernel (`kernel_lines.rs`).
//! 5. **Connect** the results to the caller's autograd graph (`result_edges.rs`). If the caller can differentiate them,
//!    their backward pass was traced too (`joint.rs`), and is a program of its own (`backward.rs`).
//!
//! A training step that calls `backward` itself needs nothing of step 5's backward pass: its derivatives are just more
//! ops.

#![expect(clippy::result_large_err, reason = "a warm call may pass over other plans, and must not allocate to say why")]

mod backward;
mod cache;
mod cached_plan;
mod check_schedule;
mod explain;
mod frame;
mod guards;
mod hoisted;
mod joint;
mod kernel_lines;
mod plan_runner;
mod plan_table;
mod program;
mod result_edges;
mod result_views;
mod rewrite;
mod staleness;
mod traced;

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

pub use cache::CompileStats;
use cache::{CallOutcome, PlanCache};
pub use explain::Explanation;
use frame::CallFrame;
use guards::ContextGuard;
pub use rewrite::Rewrite;
use traced::FlatFunction;

use crate::container::Flat;
use crate::error::OrPanic;
use crate::{Result, Tensor, Tensors, state};

/// Turns `f` into one fused program: the forward pass, and any backward pass and optimiser step inside it.
///
/// The first call *traces* `f`: it runs `f` on placeholder tensors and records its ops. Later calls replay an optimised
/// plan of those ops. If a shape, a mode or anything else that the trace depended on changes, `f` is traced again.
/// [`Param`](crate::Param)s, [`Buffer`](crate::Buffer)s, [`Hyper`](crate::Hyper)s and random generators are found
/// automatically, and each call reads and updates them as an eager call would.
///
/// The Rust code in `f` runs only while it is traced, so reading a tensor's elements inside it panics.
///
/// A plain number or tensor that `f` captures becomes a constant of the plan. To check that none has changed, `f` is
/// traced again on calls 2, 4 and 8, and then ever more rarely, but on at least one call in 256. If one has changed and
/// an earlier call may have used its old value, the call fails. So keep what varies in a `Hyper` or a `Buffer`, or
/// choose [`trace_every_call`](Compiled::trace_every_call).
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
    Compiled { f: Box::new(f), cache: PlanCache::default(), rewrites: Vec::new() }
}

/// A function made by [`compile`], with its plans. Any number of threads may call it at once.
pub struct Compiled<'a, I, O> {
    f: Box<dyn Fn(&I) -> O + Send + Sync + 'a>,
    cache: PlanCache,
    rewrites: Vec<Arc<Rewrite>>,
}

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

    /// Runs the function. If a kernel fails, as on an index out of range, no state has changed. On a GPU, this
    /// waits for any kernel that can fail.
    ///
    /// # Panics
    /// On a bug in the function, as it would eagerly.
    pub fn try_call(&self, input: &I) -> Result<O> {
        self.run(input, true)
    }

    /// As [`call`](Self::call), but gives an error in place of a panic.
    #[doc(hidden)]
    pub fn try_call_without_waiting(&self, input: &I) -> Result<O> {
        self.run(input, false)
    }

    fn run(&self, input: &I, waits_for_errors: bool) -> Result<O> {
        let planned =
            self.run_plan(&|flat| input.flatten(flat), &|arguments| self.flat_call(arguments), waits_for_errors)?;
        Ok(planned.unwrap_or_else(|| (self.f)(input)))
    }

    /// As [`try_call`](Self::try_call), but the trace sees the input's `#[tensors(skip)]` fields too. No guard covers
    /// those, so the function must have [`trace_every_call`](Self::trace_every_call).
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

    /// Runs a plan for the argument that `flatten` writes. `None` if the caller has to run the function eagerly
    /// instead.
    fn run_plan(&self, flatten: &dyn Fn(&mut Flat), f: FlatFunction<'_>, waits_for_errors: bool) -> Result<Option<O>> {
        if !ContextGuard::allow_plans() {
            return Ok(None);
        }
        let mut frame = CallFrame::from_pool();
        frame.waits_for_errors = waits_for_errors;
        flatten(&mut frame.arguments);
        frame.arguments.tensors.extend(state::update_condition());
        Ok(match self.cache.call(&mut frame, f, &self.rewrites)? {
            CallOutcome::RanPlan => Some(O::rebuild(&mut frame.results.reader())),
            CallOutcome::NeedsEager => None,
        })
    }

    /// Traces the function for this input and shows its graph and plan. It runs nothing, and caches nothing.
    pub fn explain(&self, input: &I) -> Result<Explanation> {
        let mut arguments = Flat::default();
        input.flatten(&mut arguments);
        arguments.tensors.extend(state::update_condition());
        Explanation::new(&|arguments| self.flat_call(arguments), &arguments, &self.rewrites)
    }

    fn flat_call(&self, arguments: &Flat) -> Flat {
        let mut results = Flat::default();
        (self.f)(&I::rebuild(&mut arguments.reader())).flatten(&mut results);
        results
    }
}

/// Replaces the tensors of `value`, which are those of `old` in order, by those of `new`.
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
    /// A trace runs no kernel, and takes about a microsecond an op. Its plan is reused while the ops stay the same, and
    /// a captured number or tensor that changes becomes an input of that plan. The function may also read values, draw
    /// numbers on the host and keep tensors for later; the ops that lead to those then run once more, eagerly. If its
    /// results can be differentiated, all of it runs eagerly.
    #[must_use]
    pub fn trace_every_call(mut self, every: bool) -> Self {
        self.cache.trace_every_call = every;
        self
    }

    /// Keeps at most this many plans. Beyond that, the least recently used plan is dropped.
    ///
    /// By default a function keeps as many plans as fit in 256 MB, and at least 32.
    ///
    /// # Panics
    /// If `plans` is 0.
    #[must_use]
    #[track_caller]
    pub fn cache_size(mut self, plans: usize) -> Self {
        assert!(plans > 0, "cache_size: a compiled function needs room for at least one plan");
        self.cache.max_plans = Some(plans);
        self
    }

    /// Once the cache is full, runs the function eagerly on any input that has no plan, instead of compiling another.
    /// The cache is full at 32 plans, unless [`cache_size`](Self::cache_size) gives another number.
    ///
    /// This suits inputs whose shapes keep changing. Eager and compiled results differ in their last bits, so with this
    /// option those bits depend on which calls came first.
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

    /// The number of cache hits and of compilations, and the reason for the last recompilation.
    pub fn stats(&self) -> CompileStats {
        self.cache.stats()
    }
}

impl<I, O> fmt::Debug for Compiled<'_, I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Compiled").field(&self.stats()).finish()
    }
}
