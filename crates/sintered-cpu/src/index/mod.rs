//! Kernels that find, read or write elements by index, for every dtype and any strides.
//!
//! | Layer, from the top | Modules |
//! |---|---|
//! | Kernels | [`gather`], [`scatter`], [`indexed_map`], [`update_rows`], [`distinct`], [`arg_reduce`] |
//! | What a scatter starts from, and the dtype in which it sums | [`destination`] |
//! | Which thread moves which elements | [`transfer`] cuts an axis, and [`slabs`] sorts rows by where they land |
//! | The inner loops | [`combiner`], and [`bounds`], which checks the indices |

pub(crate) mod arg_reduce;
mod bounds;
mod combiner;
mod destination;
pub(crate) mod distinct;
pub(crate) mod gather;
pub(crate) mod indexed_map;
mod loops;
pub(crate) mod scatter;
mod slabs;
#[cfg(test)]
mod tests;
mod transfer;
pub(crate) mod update_rows;

use loops::StridedLoops;

/// What moving or comparing one element costs, in multiply-adds.
const ELEMENT_COST: f64 = 12.0;

/// The bytes of the rows that are copied for one call of the map kernel. They stay in the first-level cache.
const TILE_BYTES: usize = 40 << 10;
/// The most bytes of such a tile, if it has a single row. It still fits the second-level cache.
const MAX_ROW_BYTES: usize = 256 << 10;

/// What it costs to move a row of this many bytes from or to a place that an index names, in multiply-adds.
fn row_cost(bytes: usize) -> f64 {
    100.0 + 3.0 * bytes as f64
}
