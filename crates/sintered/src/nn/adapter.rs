//! The place in a layer for a second layer that can come and go through a shared reference.

use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;
use sintered_core::internal::GuardedFlag;

use super::Layer;
use crate::Stateful;
use crate::module::{Copier, Visitor};

pub(super) struct AdapterSlot(RwLock<Occupant>);

struct Occupant {
    layer: Option<Arc<dyn Layer>>,
    /// Lowered for good when the occupant is replaced, which retires every plan that was traced with it.
    current: GuardedFlag,
}

impl Occupant {
    fn new(layer: Option<Arc<dyn Layer>>) -> Self {
        Self { layer, current: GuardedFlag::new("whether a layer's adapter is unchanged", true) }
    }
}

impl AdapterSlot {
    pub fn new(layer: Option<Arc<dyn Layer>>) -> Self {
        Self(RwLock::new(Occupant::new(layer)))
    }

    pub fn get(&self) -> Option<Arc<dyn Layer>> {
        let occupant = self.0.read();
        // Reading the flag is what makes a trace depend on it.
        occupant.current.get();
        occupant.layer.clone()
    }

    #[track_caller]
    pub fn replace(&self, op: &str, layer: Option<Arc<dyn Layer>>) -> Option<Arc<dyn Layer>> {
        let mut occupant = self.0.write();
        occupant.current.set(op, false);
        std::mem::replace(&mut *occupant, Occupant::new(layer)).layer
    }
}

impl Stateful for AdapterSlot {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        self.get().visit_state(visitor);
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        Self::new(self.get().copy_state(copier))
    }
}

impl fmt::Debug for AdapterSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.get().is_some() { "Some(..)" } else { "None" })
    }
}
