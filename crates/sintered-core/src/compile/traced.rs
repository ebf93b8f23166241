//! One trace of a function: its graph, what it does to state, and a signature by which to know it again.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use sintered_ir::graph::{Destination, Output};

use super::Function;
use super::guards::{Form, Guards, Scopes, tracking};
use super::joint::Joint;
use super::links::Links;
use crate::autograd::Edge;
use crate::container::Flat;
use crate::error::{InOp, require};
use crate::state::{self, Cell};
use crate::trace::{self, Origin, Prefix, Trace};
use crate::{Device, Result, Tensor};

/// How many calls a trace stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lifetime {
    OneCall,
    ManyCalls,
}

pub(super) struct StateUse {
    pub cell: Arc<Cell>,
    /// What it must hold, if the trace read it. The inner `None` is an absent gradient.
    pub expects: Option<Option<Form>>,
    pub effect: Effect,
}

#[derive(PartialEq, Hash)]
pub(super) enum Effect {
    None,
    Clears,
    /// The program writes a new value of this form without reading the old one from the same memory.
    Stores(Form),
    /// The program updates the value in place.
    Updates,
}

/// A function as traced. Its graph's outputs are the stored states in order, and then the function's results.
pub(super) struct Traced {
    pub trace: Trace,
    pub guards: Guards,
    /// In the order of their ids.
    pub states: Vec<StateUse>,
    /// The device of each result.
    pub results: Vec<Device>,
    pub words: Vec<u64>,
    pub links: Links,
    pub joint: Option<Joint>,
    /// Equal for two traces if they differ in nothing but the captured values.
    pub signature: u64,
    /// Whether a captured value may have come from state, by way of another thread.
    pub other_threads_used_state: bool,
}

impl Traced {
    pub fn new(f: Function<'_>, arguments: &Flat, lifetime: Lifetime) -> Result<Self> {
        Self::unless_known(f, arguments, lifetime, None).map(|traced| traced.expect("no prefix was known"))
    }

    /// `None` if the function has stopped at the end of the `known` prefix.
    pub fn unless_known(
        f: Function<'_>,
        arguments: &Flat,
        lifetime: Lifetime,
        known: Option<Arc<Prefix>>,
    ) -> Result<Option<Self>> {
        let run = || {
            trace::with(|trace| trace.known_prefix = known);
            let placeholders = placeholders(arguments);
            let gate = placeholders.tensors.last().filter(|_| Scopes::current().gated).cloned();
            let results = state::with_gate(gate, || f(&placeholders));
            let (links, joint) = Links::find(&placeholders.tensors, &results.tensors);
            (results, links, joint)
        };
        let ((mut trace, (results, links, joint)), other_threads_used_state) = match lifetime {
            Lifetime::OneCall => (trace::record_call(Some(arguments.tensors.clone()), run), false),
            Lifetime::ManyCalls => trace::watching_other_threads(|| trace::record(run)),
        };
        require!(
            !trace.found_placeholder,
            "compile",
            "the function has made a parameter or buffer from values that are not known while it is traced; make that \
             state before the first call, or choose `trace_every_call(true)`"
        );
        if trace.ends_early {
            return trace.fill_in_escaped().map(|()| None);
        }
        let mut guards = Guards::new(arguments);
        guards.flags = std::mem::take(&mut trace.flags);

        results.tensors.iter().try_for_each(|x| trace.uses(x.device())).in_op("compile")?;
        let states = output_states(&mut trace)?;
        let mut devices = Vec::new();
        for result in results.tensors {
            let operand = trace.check_tracked(&result).and_then(|()| trace.operand(&result)).in_op("compile")?;
            trace.graph.outputs.push(Output { operand, destination: Destination::Fresh });
            devices.push(result.device());
        }
        trace.fill_in_escaped()?;
        let (results, words) = (devices, results.words);

        let hasher = &mut trace::signature_hasher();
        (&trace, &results, &words, &links, &joint).hash(hasher);
        states.iter().for_each(|state| (state.cell.id(), &state.expects, &state.effect).hash(hasher));
        let signature = hasher.finish();
        Ok(Some(Self { trace, guards, states, results, words, links, joint, signature, other_threads_used_state }))
    }

    /// Traces again if this run has changed what later ones will find.
    pub fn settled(self, f: Function<'_>, arguments: &Flat) -> Result<Self> {
        let lifetime = if self.trace.serves_one_call() { Lifetime::OneCall } else { Lifetime::ManyCalls };
        // State that the function made on its first run, and kept, is found as state on the second.
        let trace = &self.trace;
        let made_state = trace.cells.keys().any(|&id| !trace.is_outside(id)) || trace.made_generator;
        let traced = if made_state { Self::new(f, arguments, lifetime)? } else { self };
        if traced.adopt_counters()? { Self::new(f, arguments, lifetime) } else { Ok(traced) }
    }

    /// Moves the single numbers on the host that a function on a GPU updates, such as step counts, to that GPU. True if
    /// there were any.
    fn adopt_counters(&self) -> Result<bool> {
        let device = self.trace.device;
        let is_guest = |state: &&StateUse| {
            let on_host =
                matches!(&state.expects, Some(Some(Form(spec, place))) if *place != device && spec.rank() == 0);
            on_host && matches!(state.effect, Effect::Updates | Effect::Stores(_))
        };
        let adopt = |state: &StateUse| state.cell.convert("compile", |_, place| *place = device).map(|()| true);
        self.states.iter().filter(is_guest).try_fold(false, |_, state| adopt(state))
    }

    /// Whether a later backward pass through the results would not be eager's if it were compiled.
    pub fn needs_eager(&self) -> bool {
        let varies = self.trace.serves_one_call() || self.trace.custom_ops.iter().any(|op| op.has_fields());
        self.joint.as_ref().is_some_and(|joint| varies || joint.needs_eager)
    }
}

/// Placeholders for the arguments, tracked as those are.
fn placeholders(arguments: &Flat) -> Flat {
    let mut placeholders = Flat { tensors: Vec::new(), words: arguments.words.clone() };
    for (index, x) in arguments.tensors.iter().enumerate() {
        let placeholder = trace::placeholder(Origin::Argument(index), x.spec(), x.device());
        let same = |first: usize| placeholders.tensors.get(first).and_then(Tensor::origin).cloned();
        let origin = tracking(&arguments.tensors, index).map(|first| same(first).unwrap_or_else(Edge::argument));
        placeholders.tensors.push(placeholder.with_origin(origin));
    }
    placeholders
}

/// Says what the trace does to each state from outside it, and makes the new values outputs of its graph.
fn output_states(trace: &mut Trace) -> Result<Vec<StateUse>> {
    let replaced: foldhash::HashMap<u64, usize> = (trace.origins.iter().zip(0..))
        .filter_map(|(origin, input)| if let Origin::State(id) = origin { Some((*id, input)) } else { None })
        .collect();
    let outside: Vec<_> =
        trace.cells.iter().filter(|(id, _)| trace.is_outside(**id)).map(|(_, touched)| touched.clone()).collect();
    let mut written = outside.iter().filter(|touched| touched.written).flat_map(|touched| &touched.current);
    written.try_for_each(|x| trace.uses(x.device())).in_op("compile")?;

    let mut states = Vec::with_capacity(outside.len());
    for touched in outside {
        let expects = touched.found.map(|found| found.map(|(spec, device)| Form(spec, device)));
        let effect = match &touched.current {
            _ if !touched.written => Effect::None,
            None => Effect::Clears,
            Some(value) => {
                let form = Form(value.spec().clone(), trace.device);
                require!(
                    value.device() == trace.device || value.rank() == 0,
                    "compile",
                    "a function that runs on {} changes state on {}; move that state with `to_device`",
                    trace.device,
                    value.device()
                );
                let keeps_form = matches!(&expects, Some(Some(old)) if *old == form);
                let input = replaced.get(&touched.cell.id()).filter(|_| keeps_form);
                let destination = input.map_or(Destination::State, |&input| Destination::Replaces(input));
                let operand = trace.operand(value).in_op("compile")?;
                trace.graph.outputs.push(Output { operand, destination });
                if input.is_some() { Effect::Updates } else { Effect::Stores(form) }
            }
        };
        states.push(StateUse { cell: touched.cell, expects, effect });
    }
    Ok(states)
}
