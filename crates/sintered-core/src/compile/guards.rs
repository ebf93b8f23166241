//! What a trace depended on, apart from the contents of tensors. A plan serves a call only if all of it is unchanged.

use std::fmt;

use sintered_ir::Spec;

use crate::container::Flat;
use crate::context::{Context, Modes};
use crate::state::Flag;
use crate::{Device, Tensor};

/// A tensor without its elements.
#[derive(Clone, PartialEq, Hash)]
pub(super) struct Form(pub Spec, pub Device);

impl Form {
    pub fn of(x: &Tensor) -> Self {
        Self(x.spec().clone(), x.device())
    }

    pub fn fits(&self, x: &Tensor) -> bool {
        self.0 == *x.spec() && self.1 == x.device()
    }
}

/// What a plan depends on in its caller's context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Scopes {
    modes: Modes,
    /// Whether a loss scaler decides if state changes.
    pub gated: bool,
}

impl Scopes {
    pub fn current() -> Self {
        Context::with(|context| Self { modes: context.modes.get(), gated: context.gate.is_set() })
    }

    /// Whether a plan can stand in for the function here. If not, the function runs op by op.
    ///
    /// This names every part of the context, so that a new one has to be given its meaning for plans.
    pub fn allow_plans() -> bool {
        Context::with(|context| {
            let Context {
                // Guarded by `Scopes`. The gate's value is an argument of the call.
                modes: _,
                gate: _,
                // Each call draws from the generator that its caller is using.
                generator: _,
                generator_depth: _,
                // A plan reports its own kernels.
                profiler: _,
                // Only users' kernels and locks look at this.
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

/// The guards that need no lock. Those on state are checked by [`super::Frame::lock`].
pub(super) struct Guards {
    scopes: Scopes,
    words: Vec<u64>,
    /// Each argument's form and its [`tracking`].
    arguments: Vec<(Form, Option<usize>)>,
    pub flags: Vec<(Flag, bool)>,
}

/// For an argument that requires a gradient, the first one that has the same place in the autograd graph.
///
/// Other aliasing needs no guard: tensors are immutable, and state is overwritten only when nobody else holds it.
pub(super) fn tracking(arguments: &[Tensor], index: usize) -> Option<usize> {
    let origin = arguments[index].origin()?;
    arguments.iter().position(|other| other.origin() == Some(origin))
}

impl Guards {
    pub fn new(arguments: &Flat) -> Self {
        let argument = |(index, x)| (Form::of(x), tracking(&arguments.tensors, index));
        Self {
            scopes: Scopes::current(),
            words: arguments.words.clone(),
            arguments: arguments.tensors.iter().enumerate().map(argument).collect(),
            flags: Vec::new(),
        }
    }

    pub fn check(&self, arguments: &Flat) -> Result<(), Mismatch> {
        if self.scopes != Scopes::current() {
            return Err(Mismatch::Scopes(self.scopes, Scopes::current()));
        }
        if self.words != arguments.words || self.arguments.len() != arguments.tensors.len() {
            return Err(Mismatch::Structure);
        }
        for (index, (x, (form, tracked))) in arguments.tensors.iter().zip(&self.arguments).enumerate() {
            if !form.fits(x) {
                return Err(Mismatch::Argument(index, form.clone(), Form::of(x)));
            }
            if *tracked != tracking(&arguments.tensors, index) {
                return Err(Mismatch::Tracking(index));
            }
        }
        let flipped = self.flags.iter().find(|(flag, position)| flag.get() != *position);
        flipped.map_or(Ok(()), |(flag, _)| Err(Mismatch::Flag(flag.meaning())))
    }
}

/// Why a plan does not serve a call: what was, and what is. Making one does not allocate.
pub(super) enum Mismatch {
    Structure,
    Argument(usize, Form, Form),
    Tracking(usize),
    Scopes(Scopes, Scopes),
    Flag(&'static str),
    State(Option<Form>, Option<Form>),
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.0, self.1)
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Structure => f.write_str("a length, option, integer or bool in the argument changed"),
            Self::Argument(index, was, is) => write!(f, "tensor {index} of the argument changed from {was} to {is}"),
            Self::Tracking(index) => {
                write!(f, "tensor {index} of the argument changed whether, or as what, it requires a gradient")
            }
            Self::Scopes(was, is) => write!(f, "the scoped modes changed from {was:?} to {is:?}"),
            Self::Flag(meaning) => write!(f, "{meaning} changed"),
            Self::State(Some(was), Some(is)) => write!(f, "a parameter or buffer changed from {was} to {is}"),
            Self::State(None, _) => f.write_str("a gradient exists that did not"),
            Self::State(_, None) => f.write_str("a gradient that existed has been cleared"),
        }
    }
}
