//! Copying modules: `deep_copy`, which makes an independent copy, and `copy_from` and `lerp_from`, which take values
//! from one module into another.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use sintered_core::internal::{MasterWeight, OrPanic, widened};

use super::handle::StateHandle;
use super::visitor::VisitFn;
use crate::{Buffer, Formula, Generator, Hyper, Mode, Operand, Param, State, Tensor};

/// Remembers what a [`deep_copy`](super::Module::deep_copy) has copied so far, so that tied weights stay tied.
#[derive(Debug)]
pub struct Copier {
    params: HashMap<u64, Param>,
    buffers: HashMap<u64, Buffer>,
    hypers: HashMap<u64, Hyper>,
    generators: HashMap<u64, Generator>,
    /// What each parameter and buffer held when the copy began.
    snapshot: HashMap<u64, Tensor>,
}

impl Copier {
    pub(super) fn of(root: VisitFn<'_>) -> Self {
        let named = params_and_buffers(root);
        let handles: Vec<&StateHandle> = named.iter().map(|(_, handle)| handle).collect();
        let snapshot = handles.iter().map(|handle| handle.id()).zip(StateHandle::get_all(&handles)).collect();
        let (params, buffers, hypers, generators) = Default::default();
        Self { params, buffers, hypers, generators, snapshot }
    }

    pub(super) fn param(&mut self, param: &Param) -> Param {
        let copy =
            || self.snapshot.get(&param.id()).map_or_else(|| param.deep_copy(), |value| param.copy_holding(value));
        self.params.entry(param.id()).or_insert_with(copy).clone()
    }

    pub(super) fn buffer(&mut self, buffer: &Buffer) -> Buffer {
        let copy =
            || self.snapshot.get(&buffer.id()).map_or_else(|| buffer.deep_copy(), |value| buffer.copy_holding(value));
        self.buffers.entry(buffer.id()).or_insert_with(copy).clone()
    }

    pub(super) fn hyper(&mut self, hyper: &Hyper) -> Hyper {
        self.hypers.entry(hyper.id()).or_insert_with(|| hyper.deep_copy()).clone()
    }

    pub(super) fn generator(&mut self, generator: &Generator) -> Generator {
        let copy = self.generators.entry(generator.id()).or_insert_with(|| Generator::new(0));
        copy.set_position(generator.position());
        copy.clone()
    }

    pub(super) fn mode(&mut self, mode: &Mode) -> Mode {
        mode.deep_copy()
    }
}

#[track_caller]
pub(super) fn copy_from(target: VisitFn<'_>, source: VisitFn<'_>) {
    let pairs = pair_with_values("copy_from", target, source);
    let mut values = Vec::new();
    for (target, value) in &pairs {
        values.push((target, target.prepare(value, value.dtype()).or_panic()));
    }
    StateHandle::set_all(values);
}

#[track_caller]
pub(super) fn lerp_from(target: VisitFn<'_>, source: VisitFn<'_>, weight: &dyn Operand) {
    static LERP: LazyLock<Formula> = LazyLock::new(|| Formula::new("lerp_from", |[a, b, w]| [a + (b - a) * w]));
    for (target, source) in pair_with_values("lerp_from", target, source) {
        let blend = |state: &dyn State| {
            let source = source.cast(widened(source.dtype()));
            MasterWeight::of(state).update(state, |state| LERP.update(&[state], &[&source, weight]));
        };
        match &target {
            StateHandle::Param(param) if source.dtype().is_float() => blend(param),
            StateHandle::Buffer(buffer) if source.dtype().is_float() => blend(buffer),
            _ => target.set(&source),
        }
    }
}

/// Each distinct parameter and buffer of `target`, with the value of its counterpart in `source`. Those are read
/// atomically.
#[track_caller]
fn pair_with_values(op: &str, target: VisitFn<'_>, source: VisitFn<'_>) -> Vec<(StateHandle, Tensor)> {
    let (targets, sources) = (params_and_buffers(target), params_and_buffers(source));
    let describe = |state: Option<&(String, StateHandle)>| match state {
        Some((name, handle)) => format!("`{name}`, {} {:?},", handle.dtype(), handle.shape()),
        None => "nothing".to_owned(),
    };
    for index in 0..targets.len().max(sources.len()) {
        let (ours, theirs) = (targets.get(index), sources.get(index));
        let are_alike = ours.zip(theirs).is_some_and(|((our_name, ours), (their_name, theirs))| {
            our_name == their_name && ours.dtype() == theirs.dtype() && ours.shape() == theirs.shape()
        });
        if !are_alike {
            let (ours, theirs) = (describe(ours), describe(theirs));
            panic!("{op}: the source has {theirs} where this module has {ours} so the two are not alike");
        }
    }

    let mut seen = HashSet::new();
    let (mut distinct_targets, mut their_sources) = (Vec::new(), Vec::new());
    for ((_, target), (_, source)) in targets.into_iter().zip(&sources) {
        if seen.insert(target.id()) {
            distinct_targets.push(target);
            their_sources.push(source);
        }
    }
    distinct_targets.into_iter().zip(StateHandle::get_all(&their_sources)).collect()
}

/// A tied parameter is listed once for each of its names.
fn params_and_buffers(root: VisitFn<'_>) -> Vec<(String, StateHandle)> {
    let mut all = StateHandle::all(root);
    all.retain(|(_, handle)| matches!(handle, StateHandle::Param(_) | StateHandle::Buffer(_)));
    all
}
