//! Guards: what a trace depended on, apart from the elements of tensors. A plan serves a call only if all of it is
//! unchanged.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};

use crate::Tensor;
use crate::container::Flat;
use crate::context::{Modes, ThreadContext};
use crate::state::GuardedFlag;
use crate::tensor::TensorMeta;
use crate::trace::Precondition;

/// The parts of the thread's context on which a plan depends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ContextGuard {
    modes: Modes,
    /// Whether the call is inside a loss scaler's step, which decides whether updates take effect.
    pub has_update_condition: bool,
}

impl ContextGuard {
    pub fn current() -> Self {
        ThreadContext::with(|context| Self {
            modes: context.modes.get(),
            has_update_condition: context.update_condition.is_set(),
        })
    }

    /// Whether the context lets a plan run in place of the function. If not, the function runs op by op.
    ///
    /// This names every field of the context, so that a new field does not compile until it is dealt with here.
    pub fn allow_plans() -> bool {
        ThreadContext::with(|context| {
            let ThreadContext {
                // `ContextGuard` covers these. The condition's value is passed to the plan as one more argument.
                modes: _,
                update_condition: _,
                // Each call draws from the generator that its caller is using.
                generator: _,
                generator_depth: _,
                // A plan reports its own kernels to the profiler.
                profiler: _,
                is_inside_op: _,
                // Only users' kernels and the check for deadlocks read this.
                running_plan: _,
                // These have to see each op.
                trace,
                tape,
                anomaly_watch,
            } = context;
            !trace.is_set() && !tape.is_set() && !anomaly_watch.get()
        })
    }
}

/// The guards that can be checked without a lock. Those on the contents of cells are checked as the cells are locked.
pub(super) struct Guards {
    /// The [`lookup_key`] of any arguments that pass.
    pub lookup_key: u64,
    context: ContextGuard,
    /// The CPU's kernels and waves are cut for this many threads.
    threads: usize,
    /// The lengths, options, integers and `bool`s of the argument.
    structure: Vec<u64>,
    arguments: Vec<ArgumentGuard>,
    /// The flags that the trace read, such as training mode, each with the value that it had.
    pub flags: Vec<(GuardedFlag, bool)>,
}

struct ArgumentGuard {
    meta: TensorMeta,
    /// See [`grad_alias`].
    grad_alias: Option<usize>,
}

/// The index of the first argument that is the same tensor to autograd as argument `index`, which may be `index`
/// itself. `None` if that argument requires no gradient.
///
/// No other aliasing needs a guard, since tensors are immutable, and state is overwritten only when nobody else holds
/// it.
pub(super) fn grad_alias(arguments: &[Tensor], index: usize) -> Option<usize> {
    let edge = arguments[index].grad_edge()?;
    arguments.iter().position(|other| other.grad_edge() == Some(edge))
}

/// A hash of the structure of the arguments, and of their dtypes and layouts.
pub(super) fn lookup_key(arguments: &Flat) -> u64 {
    let mut hasher = foldhash::fast::FixedState::default().build_hasher();
    arguments.words.hash(&mut hasher);
    arguments.tensors.iter().for_each(|x| hasher.write_u64(x.fingerprint()));
    hasher.finish()
}

impl Guards {
    pub fn new(arguments: &Flat, flags: Vec<(GuardedFlag, bool)>) -> Self {
        let guard =
            |(index, x)| ArgumentGuard { meta: TensorMeta::of(x), grad_alias: grad_alias(&arguments.tensors, index) };
        Self {
            lookup_key: lookup_key(arguments),
            context: ContextGuard::current(),
            threads: crate::num_threads(),
            structure: arguments.words.clone(),
            arguments: arguments.tensors.iter().enumerate().map(guard).collect(),
            flags,
        }
    }

    pub fn check(&self, arguments: &Flat) -> Result<(), GuardFailure> {
        if self.context != ContextGuard::current() {
            return Err(GuardFailure::ThreadContext { was: self.context, is: ContextGuard::current() });
        }
        if self.threads != crate::num_threads() {
            return Err(GuardFailure::Flag("the number of threads"));
        }
        if self.structure != arguments.words || self.arguments.len() != arguments.tensors.len() {
            return Err(GuardFailure::Structure);
        }
        for (index, (x, guard)) in arguments.tensors.iter().zip(&self.arguments).enumerate() {
            if !guard.meta.matches(x) {
                return Err(GuardFailure::Argument { index, was: guard.meta.clone(), is: TensorMeta::of(x) });
            }
            if guard.grad_alias != grad_alias(&arguments.tensors, index) {
                return Err(GuardFailure::RequiresGrad { index });
            }
        }
        match self.flags.iter().find(|(flag, traced_value)| flag.get() != *traced_value) {
            Some((flag, _)) => Err(GuardFailure::Flag(flag.meaning())),
            None => Ok(()),
        }
    }
}

/// Why a plan does not serve a call. Making one does not allocate, since a warm call may try several plans.
pub(super) enum GuardFailure {
    Structure,
    Argument { index: usize, was: TensorMeta, is: TensorMeta },
    RequiresGrad { index: usize },
    ThreadContext { was: ContextGuard, is: ContextGuard },
    Flag(&'static str),
    State { was: Precondition, is: Precondition },
}

impl fmt::Display for GuardFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Structure => f.write_str("a length, option, integer or bool in the argument changed"),
            Self::Argument { index, was, is } => write!(f, "tensor {index} of the argument changed from {was} to {is}"),
            Self::RequiresGrad { index } => {
                write!(f, "tensor {index} of the argument changed whether, or as what, it requires a gradient")
            }
            Self::ThreadContext { was, is } => write!(f, "the scoped modes changed from {was:?} to {is:?}"),
            Self::Flag(meaning) => write!(f, "{meaning} changed"),
            Self::State { was: Precondition::Holds(was), is: Precondition::Holds(is) } => {
                write!(f, "a parameter or buffer changed from {was} to {is}")
            }
            Self::State { was: Precondition::Holds(_), .. } => f.write_str("a gradient that existed has been cleared"),
            Self::State { .. } => f.write_str("a gradient exists that did not"),
        }
    }
}
