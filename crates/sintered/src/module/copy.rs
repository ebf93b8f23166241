//! Copies of modules: independent ones that keep ties, and values taken from one module into another.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use sintered_core::internal::{MasterWeight, OrPanic, widened};

use super::Stateful;
use super::held::Held;
use crate::{Buffer, Formula, Generator, Hyper, Mode, Operand, Param, State, Tensor};

/// Remembers what a [`deep_copy`](super::Module::deep_copy) has copied, so that what is shared stays shared.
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
    pub(super) fn of(root: &impl Stateful) -> Self {
        let named = tensors_of(root);
        let all: Vec<&Held> = named.iter().map(|(_, held)| held).collect();
        let snapshot = all.iter().map(|held| held.id()).zip(Held::get_all(&all)).collect();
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
pub(super) fn copy_from<T: Stateful>(target: &T, source: &T) {
    let pairs = pairs("copy_from", target, source);
    let fit = |target: &Held, value| target.fit(value, Tensor::dtype(value)).or_panic();
    Held::take_all(pairs.iter().map(|(target, value)| (target, fit(target, value))).collect());
}

#[track_caller]
pub(super) fn lerp_from<T: Stateful>(target: &T, source: &T, weight: &dyn Operand) {
    static LERP: LazyLock<Formula> = LazyLock::new(|| Formula::new("lerp_from", |[a, b, w]| [a + (b - a) * w]));
    for (target, source) in pairs("lerp_from", target, source) {
        let blend = |state: &dyn State| {
            let source = source.cast(widened(source.dtype()));
            MasterWeight::of(state).update(state, |state| LERP.update(&[state], &[&source, weight]));
        };
        match &target {
            Held::Param(param) if source.dtype().is_float() => blend(param),
            Held::Buffer(buffer) if source.dtype().is_float() => blend(buffer),
            _ => target.set(&source),
        }
    }
}

/// Each parameter and buffer of `target` once, with the value that its counterpart in `source` has at one moment.
#[track_caller]
fn pairs<T: Stateful>(op: &str, target: &T, source: &T) -> Vec<(Held, Tensor)> {
    let [targets, sources] = [target, source].map(tensors_of);
    for index in 0..targets.len().max(sources.len()) {
        let [ours, theirs] = [&targets, &sources].map(|all| all.get(index).map(|(name, held)| (name, held.form())));
        if ours != theirs {
            let [ours, theirs] = [ours, theirs].map(|side| match side {
                Some((name, (dtype, shape))) => format!("`{name}`, {dtype} {shape:?},"),
                None => "nothing".to_owned(),
            });
            panic!("{op}: the source has {theirs} where this module has {ours} so the two are not alike");
        }
    }
    let mut seen = HashSet::new();
    let pairs = targets.into_iter().zip(sources).map(|((_, target), (_, source))| (target, source));
    let (targets, sources): (Vec<Held>, Vec<Held>) = pairs.filter(|(target, _)| seen.insert(target.id())).unzip();
    targets.into_iter().zip(Held::get_all(&sources.iter().collect::<Vec<_>>())).collect()
}

/// The parameters and buffers, once for each of their names.
fn tensors_of(root: &impl Stateful) -> Vec<(String, Held)> {
    let mut all = Held::all(root);
    all.retain(|(_, held)| matches!(held, Held::Param(_) | Held::Buffer(_)));
    all
}
