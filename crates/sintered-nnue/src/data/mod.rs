//! From files to batches. This is a [`sintered::data::Stream`], so the threads are those of Sintered's stream loader.
//!
//! ```text
//! files ─▶ interleave ─▶ shuffle_buffer ─▶ encoder ─▶ batches
//!          └── on the reader's thread ──┘   on the workers
//! ```

mod checksum;
mod encoder;
mod interleave;
mod loader;
mod part;
mod shuffle_buffer;
mod source;

pub(crate) use self::checksum::{Checksum, checksum_of_labels};
pub use self::encoder::{Encoder, PositionBatch, Target};
pub use self::loader::Loader;
pub(crate) use self::loader::{PositionLoader, resume_format_1};
pub use self::source::Data;
