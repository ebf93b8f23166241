//! The operands of a routine. One whose rows are not contiguous is *staged*: copied a block at a time, to or from a buffer
//! that stays in the first-level cache.

use sintered_ir::DType;

use crate::map::call::MapCall;
use crate::map::loops::LoopNest;
use crate::map::view::TileView;
use crate::simd::MAX_LANES;

/// The most floats in all the buffers, and the fewest in one.
const ALL_BUFFERS: usize = 4096;
const LEAST_BUFFER: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct RoutineOperand {
    /// Its index among the map's operands.
    pub index: usize,
    pub dtype: DType,
    pub is_written: bool,
    /// Which buffer it is staged in, if it is.
    pub buffer: Option<usize>,
}

impl RoutineOperand {
    /// Its own elements, from `at` in the tile of step `outer`.
    #[inline]
    pub fn view(self, loops: &LoopNest, call: &MapCall<'_>, outer: usize, at: [usize; 2]) -> TileView {
        let whole =
            TileView { start: call.starts[self.index], dtype: self.dtype, strides: loops.tile_strides(self.index) };
        whole.skip(loops.offset(self.index, outer, at))
    }
}

/// The most rows and columns of a block, if some operand is staged. They depend on the loops alone, so sums are grouped
/// alike on any number of threads.
pub(super) fn block_size(operands: &[RoutineOperand], loops: &LoopNest) -> Option<[usize; 2]> {
    let staged = || operands.iter().filter(|operand| operand.buffer.is_some());
    let area = 1 << ALL_BUFFERS.checked_div(staged().count())?.max(LEAST_BUFFER).ilog2();
    // A transposed operand is moved in squares.
    let is_transposed = staged().any(|operand| loops.tile_strides(operand.index)[0] == 1);
    let least_rows = if is_transposed { loops.rows().size.clamp(1, MAX_LANES).next_power_of_two() } else { 1 };
    let columns = loops.columns().size.clamp(1, area / least_rows);
    Some([area / columns / least_rows * least_rows, columns])
}
