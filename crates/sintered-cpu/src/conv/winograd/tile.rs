//! The kinds of tile, and their sizes.

/// The elements of a 3x3 filter.
pub(super) const TAPS: usize = 9;
/// The most elements of a transformed tile.
pub(super) const MAX_POSITIONS: usize = 81;

/// A way of computing a square of outputs from fewer products than nine for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TileKind {
    /// F(2x2, 3x3): 16 products for 36.
    Two,
    /// F(4x4, 3x3): 36 products for 144.
    Four,
    /// 4x4 outputs with stride 2: 81 products for 144. Along each axis the outer taps are F(4, 2) on the even inputs,
    /// which takes five positions, and the middle tap multiplies the four odd inputs as they are.
    Strided,
    /// The input gradient of [`TileKind::Strided`] with a padding of 1, likewise: the outer taps give the odd outputs,
    /// and the middle tap the even ones.
    StridedBack,
}

/// The sizes of a tile along one axis.
#[derive(Clone, Copy)]
pub(super) struct TileSides {
    pub inputs: usize,
    /// The inputs from the start of one tile to that of the next.
    pub step: usize,
    pub outputs: usize,
    pub positions: usize,
    /// The positions of a transformed filter. The last serves all further positions of the tile.
    pub filter: usize,
}

impl TileKind {
    pub(super) fn sides(self) -> TileSides {
        let [inputs, step, outputs, positions, filter] = match self {
            Self::Two => [4, 2, 2, 4, 4],
            Self::Four => [6, 4, 4, 6, 6],
            Self::Strided => [9, 8, 4, 9, 6],
            Self::StridedBack => [5, 4, 8, 9, 6],
        };
        TileSides { inputs, step, outputs, positions, filter }
    }

    pub(super) fn positions(self) -> usize {
        self.sides().positions.pow(2)
    }

    pub(super) fn filter_positions(self) -> usize {
        self.sides().filter.pow(2)
    }

    /// How many of these tiles, up to `count`, fit in the memory of that many of [`TileKind::Four`].
    pub(super) fn as_many_as(self, count: usize) -> usize {
        (count * Self::Four.positions()).div_ceil(self.positions()).min(count)
    }

    /// The row and column of the input that a tap reads for the output in row `i` and column `j`, if it reads any.
    pub(super) fn source(self, [i, j]: [usize; 2], tap: usize) -> Option<[usize; 2]> {
        let along = |output: usize, tap: usize| match self {
            Self::Two | Self::Four => Some(output + tap),
            Self::Strided => Some(2 * output + tap),
            Self::StridedBack => ((output + tap) % 2 == 1).then_some((output + tap) / 2),
        };
        Some([along(i, tap / 3)?, along(j, tap % 3)?])
    }
}

/// One of the products of a tile.
#[derive(Clone, Copy)]
pub(super) struct TilePosition {
    pub tile: usize,
    pub filter: usize,
    /// Whether an earlier one has the same position in the filter.
    pub repeated: bool,
}

impl TilePosition {
    pub fn all(tile: TileKind) -> impl Iterator<Item = Self> {
        let TileSides { positions, filter, .. } = tile.sides();
        (0..positions).flat_map(move |i| {
            (0..positions).map(move |j| Self {
                tile: i * positions + j,
                filter: i.min(filter - 1) * filter + j.min(filter - 1),
                repeated: i.max(j) >= filter,
            })
        })
    }
}
