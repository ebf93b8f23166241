//! Data sets and streams, and the loader that shuffles them and prepares batches ahead.

mod combine;
mod context;
#[cfg(feature = "files")]
mod csv;
mod dataset;
mod images;
mod items;
mod loader;
mod order;
mod sequences;
#[cfg(feature = "files")]
mod standard;
mod stream;
mod tensor_dataset;
#[cfg(feature = "files")]
mod tokens;
#[cfg(feature = "files")]
mod unicode;

pub use self::combine::{Concat, Mapped, Subset};
pub use self::context::BatchContext;
#[cfg(feature = "files")]
pub use self::csv::{Csv, DecimalMark, Labels, Table};
pub use self::dataset::{Batch, Dataset};
pub use self::images::{ImageDataset, ImageTransform};
#[cfg(feature = "image")]
pub use self::images::{ImageFolder, read_image};
pub use self::items::ItemDataset;
#[cfg(feature = "trainer")]
pub(crate) use self::loader::LoaderData;
pub use self::loader::{BatchLoader, BatchSource, Batches, DataLoader, DatasetSource, StreamLoader, StreamSource};
pub use self::order::BatchOrder;
pub use self::sequences::{ByLength, Padded, SequenceDataset};
#[cfg(feature = "files")]
pub use self::standard::{Split, StandardDataset};
pub use self::stream::{Shard, Stream, StreamReader};
pub use self::tensor_dataset::TensorDataset;
#[cfg(feature = "files")]
pub use self::tokens::TokenDataset;
