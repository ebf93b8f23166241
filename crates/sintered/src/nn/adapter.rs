//! The slot in which a layer holds its adapter, such as LoRA's. An adapter can be set or removed through `&self`.

use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;
use sintered_core::internal::GuardedFlag;

use super::Layer;
use crate::Stateful;
use crate::module::{Copier, Visitor};

pub(super) struct AdapterSlot(RwLock<AdapterVersion>);

/// What the slot holds from one change to the next.
struct AdapterVersion {
    layer: Option<Arc<dyn Layer>>,
    /// It turns false for good when the adapter is changed. That fails the guards of every plan that was traced before.
    is_current: GuardedFlag,
}

impl AdapterVersion {
    fn new(layer: Option<Arc<dyn Layer>>) -> Self {
        Self { layer, is_current: GuardedFlag::new("whether a layer's adapter is unchanged", true) }
    }
}

impl AdapterSlot {
    pub fn new(layer: Option<Arc<dyn Layer>>) -> Self {
        Self(RwLock::new(AdapterVersion::new(layer)))
    }

    pub fn get(&self) -> Option<Arc<dyn Layer>> {
        let version = self.0.read();
        // Reading the flag makes an open trace guard on it.
        version.is_current.get();
        version.layer.clone()
    }

    #[track_caller]
    pub fn replace(&self, op: &str, layer: Option<Arc<dyn Layer>>) -> Option<Arc<dyn Layer>> {
        let mut version = self.0.write();
        version.is_current.set(op, false);
        std::mem::replace(&mut *version, AdapterVersion::new(layer)).layer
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
