//! The state dict: which of a module's state is saved, and under which names.

use std::collections::{BTreeMap, HashMap, HashSet};

use sintered_core::internal::Saving;

use super::Stateful;
use super::handle::StateHandle;
use super::visitor::{VisitFn, visit_fn};
use crate::Tensor;

/// The parameters, saved buffers, hyperparameters and generators of something stateful.
pub(crate) struct SavedState(Vec<NamedState>);

pub(crate) type ShapesByName<'a> = BTreeMap<&'a str, Vec<usize>>;

/// One piece of state with all its names. A tied weight has several.
pub(super) struct NamedState {
    pub names: Vec<String>,
    pub handle: StateHandle,
}

impl NamedState {
    /// The names under which it is saved while it has this shape. An optional buffer is left out while it is empty.
    fn saved_names(&self, shape: &[usize]) -> &[String] {
        let is_left_out = self.handle.saving() == Saving::Optional && shape.contains(&0);
        if is_left_out { &[] } else { &self.names }
    }
}

impl SavedState {
    #[track_caller]
    pub fn of(root: &(impl Stateful + ?Sized)) -> Self {
        Self::visiting(&visit_fn(root))
    }

    #[track_caller]
    fn visiting(root: VisitFn<'_>) -> Self {
        let mut state: Vec<NamedState> = Vec::new();
        let mut positions_by_id = HashMap::new();
        let mut used_names = HashSet::new();
        for (name, handle) in StateHandle::all(root) {
            if handle.saving() == Saving::Never {
                continue;
            }
            assert!(used_names.insert(name.clone()), "state_dict: two values are named `{name}`; rename one");
            let position = *positions_by_id.entry(handle.id()).or_insert(state.len());
            if position == state.len() {
                state.push(NamedState { names: Vec::new(), handle });
            }
            state[position].names.push(name);
        }
        Self(state)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &NamedState> {
        self.0.iter()
    }

    /// Reads all the values atomically.
    pub fn values(&self) -> BTreeMap<String, Tensor> {
        let handles: Vec<&StateHandle> = self.iter().map(|state| &state.handle).collect();
        let mut values = BTreeMap::new();
        for (state, value) in self.iter().zip(StateHandle::get_all(&handles)) {
            for name in state.saved_names(value.shape()) {
                values.insert(name.clone(), value.clone());
            }
        }
        values
    }

    pub fn shapes(&self) -> ShapesByName<'_> {
        let mut shapes = ShapesByName::new();
        for state in self.iter() {
            let shape = state.handle.shape();
            for name in state.saved_names(&shape) {
                shapes.insert(name, shape.clone());
            }
        }
        shapes
    }
}
