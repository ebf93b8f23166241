//! The one loader behind [`DataLoader`] and [`StreamLoader`]: its options, its saved position and its threads.
//!
//! The types that users see are generic, but they only put each batch in a box and take it out again. All the work is
//! done on boxed batches, so it is compiled once and not in every program. From the top down:
//!
//! | Module | Owns |
//! |---|---|
//! | `data_loader`, `stream_loader` | the constructors, and the options that only one kind of source has |
//! | `batch_loader` | what the two have in common |
//! | `sample` | a fixed sample of the data, by which a checkpoint recognises it |
//! | `dataset_epoch`, `stream_epoch` | making the batches of one epoch |
//! | `options`, `position`, `prefetch`, `untyped` | the settings, the saved position, the threads, and the boxing |

mod batch_loader;
mod data_loader;
mod dataset_epoch;
mod options;
mod position;
mod prefetch;
mod sample;
mod stream_epoch;
mod stream_loader;
mod untyped;

pub use self::batch_loader::{BatchLoader, BatchSource, Batches};
pub use self::data_loader::{DataLoader, DatasetSource};
pub(crate) use self::sample::LoaderData;
pub use self::stream_loader::{StreamLoader, StreamSource};
