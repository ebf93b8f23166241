//! A loader's saved position: the epoch and, if that is under way, where in it the loader is.
//!
//! It is saved as a list of whole numbers. The first is the epoch. What the others mean depends on the source, and at
//! the start of an epoch there are none.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::module::Visitor;
use crate::{Buffer, Hyper, State, Stateful, Tensor};

/// A clone is another handle to the same position.
#[derive(Clone)]
pub(super) struct LoaderPosition(Arc<PositionState>);

struct PositionState {
    words: Buffer,
    /// The version that `words` had when this loader last moved on. Any other means that they have been loaded since.
    own_version: Mutex<Option<u64>>,
    /// How many items the latest batch counts for.
    weight: Hyper,
}

/// Where an iterator starts.
pub(super) struct EpochStart {
    pub epoch: u64,
    /// It is empty at the start of the epoch.
    pub within_epoch: Vec<u64>,
}

impl LoaderPosition {
    pub fn new() -> Self {
        Self::at_start(Hyper::new(0.0))
    }

    /// A position of its own at the start of epoch 0, whose batches still set this one's weight.
    pub fn detached(&self) -> Self {
        Self::at_start(self.0.weight.clone())
    }

    fn at_start(weight: Hyper) -> Self {
        let words = Buffer::resizable(Tensor::new([0i64]));
        Self(Arc::new(PositionState { words, own_version: Mutex::new(None), weight }))
    }

    pub fn weight(&self) -> &Hyper {
        &self.0.weight
    }

    pub fn next_epoch(&self) -> u64 {
        self.next_start(*self.0.own_version.lock()).epoch
    }

    /// Makes the next iterator start here, as if this position had been loaded.
    pub fn set(&self, epoch: u64, within_epoch: &[u64]) {
        let mut own_version = self.0.own_version.lock();
        self.write(epoch, within_epoch);
        *own_version = None;
    }

    /// Gives where the next iterator starts, and the handle by which it reports its progress.
    pub fn begin_epoch(&self) -> (EpochStart, EpochProgress) {
        let mut own_version = self.0.own_version.lock();
        let start = self.next_start(*own_version);
        // A single 0 marks an epoch that is under way but has given no batch.
        let within_epoch = if start.within_epoch.is_empty() { &[0] } else { start.within_epoch.as_slice() };
        *own_version = Some(self.write(start.epoch, within_epoch));
        let progress = EpochProgress { position: self.clone(), epoch: start.epoch, version: *own_version };
        (start, progress)
    }

    /// An epoch that this loader left unfinished is over, but one whose position was loaded goes on.
    fn next_start(&self, own_version: Option<u64>) -> EpochStart {
        let mut words = self.0.words.tensor().to_vec::<i64>().into_iter().map(i64::cast_unsigned);
        let epoch = words.next().unwrap_or(0);
        let within_epoch: Vec<u64> = words.collect();
        let was_abandoned = !within_epoch.is_empty() && own_version == Some(self.version());
        if was_abandoned {
            return EpochStart { epoch: epoch.wrapping_add(1), within_epoch: Vec::new() };
        }
        EpochStart { epoch, within_epoch }
    }

    /// Gives the new version of the words.
    fn write(&self, epoch: u64, within_epoch: &[u64]) -> u64 {
        let words = [&epoch].into_iter().chain(within_epoch).map(|word| word.cast_signed());
        self.0.words.set(Tensor::from_vec(words.collect(), [1 + within_epoch.len()]));
        self.version()
    }

    fn version(&self) -> u64 {
        (&self.0.words as &dyn State).cell().version()
    }
}

impl Stateful for LoaderPosition {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        self.0.words.visit_state(visitor);
    }
}

/// An iterator's hold on its loader's position. It moves the position until something else does, such as a load or a
/// later iterator.
pub(super) struct EpochProgress {
    position: LoaderPosition,
    epoch: u64,
    /// The version of the words after this iterator's last move, or `None` once it has finished.
    version: Option<u64>,
}

impl EpochProgress {
    /// Notes that a batch of `items` has been handed over. `within_epoch` must not be empty.
    pub fn advance(&mut self, within_epoch: &[u64], items: usize) {
        self.position.weight().set(items as f64);
        self.move_to(self.epoch, within_epoch);
    }

    /// Moves to the start of the next epoch.
    pub fn finish(&mut self) {
        self.move_to(self.epoch.wrapping_add(1), &[]);
        self.version = None;
    }

    fn move_to(&mut self, epoch: u64, within_epoch: &[u64]) {
        let mut own_version = self.position.0.own_version.lock();
        if self.version == Some(self.position.version()) {
            self.version = Some(self.position.write(epoch, within_epoch));
            *own_version = self.version;
        }
    }
}
