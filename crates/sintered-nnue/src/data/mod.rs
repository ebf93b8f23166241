//! From files to batches: sources, the shuffle buffer, encoding, and the threads that do it ahead of the trainer.

mod blocks;
mod checksum;
mod encoder;
mod loader;
mod source;

pub(crate) use self::checksum::{Checksum, checksum_of_labels};
pub use self::encoder::{Encoder, PositionBatch, Target};
pub use self::loader::Loader;
pub(crate) use self::loader::Place;
pub use self::source::Data;
