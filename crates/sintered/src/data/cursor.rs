//! A loader's saved position: the epoch, and within one that is under way, whatever the loader needs to go on.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::module::Visitor;
use crate::{Buffer, Hyper, State, Stateful, Tensor};

/// A clone is another handle to the same position.
#[derive(Clone)]
pub(super) struct Cursor(Arc<Shared>);

struct Shared {
    /// The epoch. More words follow if it is under way.
    words: Buffer,
    /// The version of `words` when a pass last wrote them. Any other means that they have been loaded since.
    written: Mutex<Option<u64>>,
    weight: Hyper,
}

/// One trip through an epoch. It moves the cursor until something else does.
pub(super) struct Pass {
    cursor: Cursor,
    epoch: u64,
    version: Option<u64>,
}

impl Cursor {
    pub fn new() -> Self {
        Self::at_start(Hyper::new(0.0))
    }

    /// A position of its own at the start of epoch 0, whose batches still set this one's weight.
    pub fn detached(&self) -> Self {
        Self::at_start(self.0.weight.clone())
    }

    fn at_start(weight: Hyper) -> Self {
        let words = Buffer::resizable(Tensor::new([0i64]));
        Self(Arc::new(Shared { words, written: Mutex::new(None), weight }))
    }

    pub fn weight(&self) -> &Hyper {
        &self.0.weight
    }

    pub fn next_epoch(&self) -> u64 {
        self.ahead(*self.0.written.lock()).0
    }

    pub fn set_epoch(&self, epoch: u64) {
        *self.0.written.lock() = self.write(epoch, &[]);
    }

    /// Starts a pass, and gives the words from which it is to go on. There are none at the start of an epoch.
    pub fn begin(&self) -> (Pass, Vec<u64>) {
        let mut written = self.0.written.lock();
        let (epoch, within) = self.ahead(*written);
        *written = self.write(epoch, if within.is_empty() { &[0] } else { &within });
        (Pass { cursor: self.clone(), epoch, version: *written }, within)
    }

    /// Where the next pass starts. An epoch that this process left unfinished is over; one that was loaded goes on.
    fn ahead(&self, written: Option<u64>) -> (u64, Vec<u64>) {
        let mut words = self.0.words.tensor().to_vec::<i64>().into_iter().map(i64::cast_unsigned);
        let epoch = words.next().unwrap_or(0);
        if words.len() > 0 && written == self.version() {
            (epoch.wrapping_add(1), Vec::new())
        } else {
            (epoch, words.collect())
        }
    }

    fn write(&self, epoch: u64, within: &[u64]) -> Option<u64> {
        let words = [&epoch].into_iter().chain(within).map(|word| word.cast_signed());
        self.0.words.set(Tensor::from_vec(words.collect(), [1 + within.len()]));
        self.version()
    }

    fn version(&self) -> Option<u64> {
        Some((&self.0.words as &dyn State).cell().version())
    }
}

impl Stateful for Cursor {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        self.0.words.visit_state(visitor);
    }
}

impl Pass {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Notes that a batch of `items` has been handed over. `within` must not be empty.
    pub fn advance(&mut self, within: &[u64], items: usize) {
        self.cursor.0.weight.set(items as f64);
        self.move_to(self.epoch, within);
    }

    pub fn finish(&mut self) {
        self.move_to(self.epoch.wrapping_add(1), &[]);
        self.version = None;
    }

    fn move_to(&mut self, epoch: u64, within: &[u64]) {
        let mut written = self.cursor.0.written.lock();
        if self.version == self.cursor.version() {
            self.version = self.cursor.write(epoch, within);
            *written = self.version;
        }
    }
}
