//! Transformed tiles in memory.

use std::ops::Range;

use sintered_ir::Fault;

use super::tile::MAX_POSITIONS;
use super::tiling::{ImageTiling, ZEROS};
use super::transform::{TilePointers, Transform, apply};
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::view::{LINE, MatrixView, ResultView, odd_line_stride};
use crate::partition::{AxisSplit, chunks_for, tasks_of_chunk};
use crate::pool::{self, Disjoint};
use crate::scratch::Workspace;

/// A row-major matrix for each position of a transformed tile.
#[derive(Clone, Copy)]
pub(super) struct MatrixStack {
    pub table: [*const f32; MAX_POSITIONS],
    pub row: usize,
}

impl MatrixStack {
    /// The distance between matrices. Transforms touch all of them at once, so they must not share cache sets.
    pub fn pitch([rows, columns]: [usize; 2]) -> usize {
        odd_line_stride(rows * columns.next_multiple_of(LINE))
    }

    pub fn new(data: *const f32, size: [usize; 2]) -> Self {
        let pitch = Self::pitch(size);
        Self { table: std::array::from_fn(|at| data.wrapping_add(at * pitch)), row: size[1].next_multiple_of(LINE) }
    }

    /// The same matrices from a later row on.
    pub fn skip(&self, rows: usize) -> Self {
        Self { table: self.table.map(|matrix| matrix.wrapping_add(rows * self.row)), row: self.row }
    }

    /// Takes the memory for `count` matrices off the front of `scratch`.
    pub fn carve(scratch: &mut &mut [f32], count: usize, size: [usize; 2]) -> Self {
        let memory = scratch.split_off_mut(..count * Self::pitch(size)).expect("the scratch was sized for this");
        Self::new(memory.as_mut_ptr(), size)
    }

    pub fn square(&self, row: usize) -> TilePointers<'_> {
        TilePointers { table: &self.table, offset: row * self.row, ahead: LINE }
    }

    pub fn target(&self, position: usize) -> ResultView {
        ResultView::new(self.table[position].cast_mut(), self.row)
    }

    pub fn matrix(&self, position: usize) -> MatrixView {
        MatrixView::row_major(self.table[position], self.row)
    }
}

/// Where tasks get the transformed tiles of the input, or of the output's gradient.
pub(super) struct TransformedTiles<'a> {
    tiling: &'a ImageTiling,
    transform: Transform,
    images: &'a [f32],
    channels: AxisSplit,
    /// A stack of all the tiles for each block of channels. Without it, each task transforms what it needs.
    shared: Option<(Workspace, *const f32)>,
}

// SAFETY: the pointers are only read through, and lead to memory that this owns or borrows.
unsafe impl Sync for TransformedTiles<'_> {}

impl<'a> TransformedTiles<'a> {
    /// `channels` must come from [`super::tiling::channel_blocks`].
    pub fn new(
        tiling: &'a ImageTiling,
        transform: Transform,
        images: &'a [f32],
        channels: AxisSplit,
        share_all: bool,
    ) -> Result<Self, Fault> {
        let described = tiling.images(transform);
        assert!(images.len() == tiling.len(described) && channels.len == described.channels);
        let source = Self { tiling, transform, images, channels, shared: None };
        if !share_all {
            return Ok(source);
        }
        let (count, len) = (tiling.count(), channels.count * source.block_len());
        let mut workspace = Workspace::new::<f32>(len)?;
        let (shared, rows) = (Disjoint::new(workspace.slice::<f32>()), channels.count * count);
        let chunks = chunks_for(8.0 * len as f64).min(rows);
        pool::run(chunks, |chunk| {
            let rows = tasks_of_chunk(rows, chunks, chunk);
            for block in rows.start / count..rows.end.div_ceil(count) {
                let [start, end] = [rows.start, rows.end].map(|row| row.saturating_sub(block * count).min(count));
                // SAFETY: each chunk has its own rows of the workspace.
                unsafe { source.tiles(start..end, block, &source.block(shared.as_ptr(), block).skip(start)) };
            }
        });
        let start = shared.as_ptr().cast_const();
        Ok(Self { shared: Some((workspace, start)), ..source })
    }

    fn block_len(&self) -> usize {
        self.tiling.tile.positions() * MatrixStack::pitch([self.tiling.count(), self.channels.longest()])
    }

    fn block(&self, shared: *const f32, block: usize) -> MatrixStack {
        MatrixStack::new(shared.wrapping_add(block * self.block_len()), [self.tiling.count(), self.channels.longest()])
    }

    /// How many matrices of scratch [`TransformedTiles::tiles`] needs.
    pub fn scratch_matrices(&self) -> usize {
        if self.shared.is_some() { 0 } else { self.tiling.tile.positions() }
    }

    /// A block of channels of some tiles, a row for each.
    ///
    /// # Safety
    /// The tiles must exist, and `scratch` have room for them.
    pub unsafe fn tiles(&self, tiles: Range<usize>, block: usize, scratch: &MatrixStack) -> MatrixStack {
        if let Some((_, shared)) = self.shared {
            return self.block(shared, block).skip(tiles.start);
        }
        let (tiling, images, channels) = (self.tiling, self.tiling.images(self.transform), self.channels.piece(block));
        let (data, mut table) = (self.images[channels.start..].as_ptr(), [ZEROS.as_ptr(); MAX_POSITIONS]);
        for (row, index) in tiling.indices(tiles).enumerate() {
            images.locate(index, data, ZEROS.as_ptr(), &mut table);
            let (from, to) = (tiling.square(images, &table), scratch.square(row));
            // SAFETY: the images were checked, and a block has from a vector to `MAX_CHANNELS` channels.
            unsafe { apply(tiling.isa, tiling.tile, self.transform, from, to, channels.len()) };
        }
        *scratch
    }

    /// What the tiles that follow `tiles` will read from the images.
    pub fn ahead(&self, tiles: &Range<usize>) -> PrefetchRegion {
        let next = tiles.end + self.tiling.across()..tiles.end + self.tiling.across() + tiles.len();
        let whole = self.shared.is_none() && self.channels.count == 1;
        if whole {
            self.tiling.near(self.tiling.images(self.transform), self.images.as_ptr(), next)
        } else {
            PrefetchRegion::NOTHING
        }
    }
}
