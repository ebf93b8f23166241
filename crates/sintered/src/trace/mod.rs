//! Recording ops in a graph instead of running them.
//!
//! While a trace is open on a thread, the dispatcher gives placeholders that have a spec but no memory, and state is
//! read and written in an overlay, so that tracing changes nothing outside.

mod constants;
mod state;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use constants::resolved;
use foldhash::HashMap;
use sintered_ir::expr::{Builder, Instr};
use sintered_ir::graph::{Graph, Operand, ValueId};
use sintered_ir::op::{Barrier, Map, Op};
use sintered_ir::{DType, Invalid, Layout, Number, Spec, ensure};
pub(crate) use state::{Stream, Touched};

use crate::dispatch::Outputs;
use crate::scope::OnExit;
use crate::state::Flag;
use crate::{Device, Tensor};

/// Where an input of a traced graph comes from on each call.
#[derive(Clone)]
pub(crate) enum Origin {
    /// This tensor of the function's argument.
    Argument(usize),
    /// The cell with this id.
    State(u64),
    /// A tensor that the function captured.
    Constant(Tensor),
    /// The seed and counter of this random stream.
    Key(usize),
    /// The gradient of this result.
    Cotangent(usize),
}

/// What a placeholder stands for.
#[derive(Clone, Copy)]
pub(crate) struct Symbol {
    trace: u64,
    value: ValueId,
}

pub(crate) struct Trace {
    /// Whatever has a greater id was made inside this trace.
    id: u64,
    pub graph: Graph,
    /// One for each input of the graph.
    pub origins: Vec<Origin>,
    /// Where the ops run: the GPU, if any tensor is on one.
    pub device: Device,
    /// The state that was read or written, by id.
    pub cells: BTreeMap<u64, Touched>,
    /// The switches that were read, and their positions.
    pub flags: Vec<(Flag, bool)>,
    pub streams: Vec<Stream>,
    /// Whether it drew from a generator that it had made.
    pub made_generator: bool,
    /// The names of the ops that were recorded as their decompositions.
    pub decomposed: BTreeSet<&'static str>,
    /// See [`is_verbatim`].
    pub verbatim: bool,
    /// The id of the caller's generator, and how many scopes were open around it.
    generator: u64,
    generator_depth: usize,
    captured: HashMap<usize, ValueId>,
    numbers: HashMap<(Number, DType), ValueId>,
}

thread_local! {
    static OPEN: RefCell<Option<Trace>> = const { RefCell::new(None) };
    static IS_OPEN: Cell<bool> = const { Cell::new(false) };
}

/// A number above all earlier ones. State, generators, autograd nodes and traces share the sequence, so that a trace
/// can tell what is older than itself.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[inline]
pub(crate) fn is_open() -> bool {
    IS_OPEN.get()
}

/// Whether the open trace is to be compared with traces at other sizes, as those of an ONNX export are. Ops then take no
/// shortcut that depends on a size being 1, on a layout, or on the kernels that a device has.
#[inline]
pub(crate) fn is_verbatim() -> bool {
    with(|trace| trace.verbatim).unwrap_or(false)
}

/// Runs `f` on the open trace, if there is one. `f` must apply no op.
#[inline]
pub(crate) fn with<R>(f: impl FnOnce(&mut Trace) -> R) -> Option<R> {
    if is_open() { OPEN.with_borrow_mut(|open| open.as_mut().map(f)) } else { None }
}

/// Runs `f` with `trace` in place of whatever was open, and leaves the result of that in `trace`.
fn swapped<R>(trace: &mut Option<Trace>, f: impl FnOnce() -> R) -> R {
    let mut swap = || {
        OPEN.with_borrow_mut(|open| {
            std::mem::swap(open, trace);
            IS_OPEN.set(open.is_some());
        });
    };
    swap();
    let _restore = OnExit(swap);
    f()
}

/// Runs `f` in a new trace.
pub(crate) fn record<R>(f: impl FnOnce() -> R) -> (Trace, R) {
    let mut trace = Some(Trace {
        id: next_id(),
        graph: Graph::default(),
        origins: Vec::new(),
        device: Device::cpu(),
        cells: BTreeMap::new(),
        flags: Vec::new(),
        streams: Vec::new(),
        made_generator: false,
        decomposed: BTreeSet::new(),
        verbatim: false,
        generator: crate::Generator::current().id(),
        generator_depth: crate::random::scope_depth(),
        captured: HashMap::default(),
        numbers: HashMap::default(),
    });
    let result = swapped(&mut trace, f);
    (trace.expect("nothing takes an open trace away"), result)
}

/// Runs `f` eagerly, even inside a trace.
pub(crate) fn suspended<R>(f: impl FnOnce() -> R) -> R {
    if is_open() { swapped(&mut None, f) } else { f() }
}

/// The message for something that would take effect once, while tracing, and never again.
pub(crate) fn would_freeze(remedy: &str) -> String {
    format!("inside a compiled function this would happen only once, while it is traced; {remedy}")
}

/// Panics if a trace is open.
#[inline]
#[track_caller]
pub(crate) fn forbid(op: &str) {
    assert!(!is_open(), "{op}: {}", would_freeze("do it between calls"));
}

/// The error for using a placeholder's elements.
pub(crate) fn no_elements(symbol: Symbol) -> Invalid {
    Invalid(match with(|trace| trace.id == symbol.trace) {
        Some(true) => {
            "the value is not known while a compiled function is traced; return the tensor and read it outside, \
                       or choose between values with `where_cond`"
                .into()
        }
        _ => "the tensor is a placeholder that escaped from a compiled function; return it from that function".into(),
    })
}

/// A placeholder for an input of the open trace.
pub(crate) fn placeholder(origin: Origin, spec: &Spec, device: Device) -> Tensor {
    with(|trace| trace.input(origin, spec, device)).expect("a trace is open")
}

/// In a trace, the same elements under a name that no pass sees through. Single numbers cost nothing to share.
pub(crate) fn barrier(x: &Tensor, id: u64) -> Result<Tensor, Invalid> {
    let hidden = with(|trace| {
        (x.numel() > 1).then(|| trace.push(&Barrier { id }.into(), &[x], &[x.spec().clone()], x.device()))
    });
    hidden.flatten().map_or(Ok(x.clone()), |outputs| Ok(outputs?.swap_remove(0)))
}

impl Trace {
    /// Whether something with this id existed before the trace began.
    pub fn is_outside(&self, id: u64) -> bool {
        id < self.id
    }

    fn input(&mut self, origin: Origin, spec: &Spec, device: Device) -> Tensor {
        self.origins.push(origin);
        let value = self.graph.add_input(spec.clone()).value;
        Tensor::placeholder(spec.clone(), device, Symbol { trace: self.id, value })
    }

    /// Notes that a tensor of the function is on `device`.
    pub fn uses(&mut self, device: Device) -> Result<(), Invalid> {
        ensure!(
            device.is_cpu() || self.device.is_cpu() || device == self.device,
            "a compiled function runs on one device, but this one uses {} and {device}",
            self.device
        );
        self.device = if device.is_cpu() { self.device } else { device };
        Ok(())
    }

    /// A placeholder for the same value that says it is on `device`.
    pub fn moved(&mut self, x: &Tensor, device: Device) -> Result<Tensor, Invalid> {
        let value = self.uses(device).and_then(|()| self.operand(x))?.value;
        Ok(Tensor::placeholder(x.spec().clone(), device, Symbol { trace: self.id, value }))
    }

    /// Adds a node, and gives placeholders for its results.
    pub fn push(&mut self, op: &Op, inputs: &[&Tensor], outputs: &[Spec], device: Device) -> Result<Outputs, Invalid> {
        self.uses(device)?;
        let inputs = inputs.iter().map(|input| self.operand(input)).collect::<Result<_, _>>()?;
        let placeholder = |x: Operand| Tensor::placeholder(x.spec, device, Symbol { trace: self.id, value: x.value });
        Ok(self.graph.push(op.clone(), inputs, outputs).into_iter().map(placeholder).collect())
    }

    /// How the graph refers to a tensor. One that is not a placeholder becomes a constant.
    pub fn operand(&mut self, x: &Tensor) -> Result<Operand, Invalid> {
        self.uses(x.device())?;
        let value = match (x.symbol(), x.as_number()) {
            (Some(symbol), _) if symbol.trace == self.id => symbol.value,
            (Some(_), _) => {
                return Err(Invalid("the tensor is a placeholder from another trace; pass it as an argument".into()));
            }
            (None, Some(number)) => self.number(number, x.dtype()),
            (None, None) => *self.captured.entry(x.address()).or_insert_with(|| {
                self.origins.push(Origin::Constant(x.detach()));
                self.graph.add_input(x.spec().clone()).value
            }),
        };
        Ok(Operand { value, spec: x.spec().clone(), offset: 0 })
    }

    /// A map without inputs, which fusion writes into the expressions that read it.
    fn number(&mut self, number: Number, dtype: DType) -> ValueId {
        *self.numbers.entry((number, dtype)).or_insert_with(|| {
            let mut builder = Builder::default();
            let constant = builder.push(Instr::Const(number));
            let map = Map::new(builder.finish(&[(constant, dtype)]));
            self.graph.push(map, Vec::new(), &[Spec::new(dtype, Layout::default())])[0].value
        })
    }

    /// Gives later ops their own copies of the numbers used so far, so that none has to be saved for them.
    pub fn forget_numbers(&mut self) {
        self.numbers.clear();
    }

    /// Refuses a tensor whose gradient would have to flow into a graph outside the trace.
    pub fn check_tracked(&self, x: &Tensor) -> Result<(), Invalid> {
        ensure!(
            x.symbol().is_some() || !x.origin().is_some_and(|edge| self.is_outside(edge.order())),
            "a compiled function captured {x:?}, whose gradient would be lost; pass it as an argument, call \
             `Param::tensor` inside the function, or `detach` it"
        );
        Ok(())
    }
}
