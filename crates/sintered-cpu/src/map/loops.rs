//! The loops that walk a map's operands together.

use sintered_ir::Layout;

use super::view::TileView;

/// One loop, with each operand's step along it.
#[derive(Clone)]
pub(super) struct MapLoop {
    pub size: usize,
    pub strides: Vec<usize>,
    /// Orders the loops as they are nested in memory, from the outermost.
    pub depth: usize,
}

/// Loops from outermost to innermost. The last two, rows and columns, always exist.
pub(super) struct LoopNest(Vec<MapLoop>);

impl LoopNest {
    /// Follows the memory order of `domain`, and merges neighbouring axes that every operand steps through evenly.
    pub fn new<'a>(domain: &Layout, operands: impl Iterator<Item = &'a Layout>) -> Self {
        let expand = |layout: &Layout| layout.expand(domain.shape()).expect("operands broadcast to the domain");
        let operands: Vec<Layout> = operands.map(expand).collect();
        let mut loops: Vec<MapLoop> = Vec::new();
        for axis in domain.order().into_iter().filter(|&axis| domain.shape()[axis] != 1) {
            let (size, strides) =
                (domain.shape()[axis], operands.iter().map(|layout| layout.strides()[axis]).collect());
            let inner = MapLoop { size, strides, depth: loops.len() + 1 };
            let continues = |outer: &MapLoop| outer.strides.iter().zip(&inner.strides).all(|(&a, &b)| a == b * size);
            match loops.last_mut() {
                Some(outer) if continues(outer) => {
                    *outer = MapLoop { size: outer.size * size, ..inner };
                }
                _ => loops.push(inner),
            }
        }
        while loops.len() < 2 {
            loops.insert(0, MapLoop { size: 1, strides: vec![0; operands.len()], depth: 0 });
        }
        Self(loops)
    }

    /// Makes these two loops the rows and the columns.
    pub fn make_innermost(&mut self, [rows, columns]: [usize; 2]) {
        let last = self.0.len() - 1;
        self.0[columns..].rotate_left(1);
        self.0[rows - usize::from(rows > columns)..last].rotate_left(1);
    }

    /// Makes the innermost loop exactly this long, keeping the order of the elements. False if it cannot be.
    pub fn set_columns(&mut self, columns: usize) -> bool {
        let last = self.0.len() - 1;
        let MapLoop { size, strides, depth } = self.0[last].clone();
        if size != columns && size.is_multiple_of(columns) {
            let row_strides = strides.iter().map(|stride| stride * columns).collect();
            self.0[last] = MapLoop { size: size / columns, strides: row_strides, depth };
            self.0.push(MapLoop { size: columns, strides, depth: depth + 1 });
        }
        size.is_multiple_of(columns)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(|axis| axis.size == 0)
    }

    pub fn all(&self) -> &[MapLoop] {
        &self.0
    }

    pub fn outer(&self) -> &[MapLoop] {
        &self.0[..self.0.len() - 2]
    }

    pub fn rows(&self) -> &MapLoop {
        &self.0[self.0.len() - 2]
    }

    pub fn columns(&self) -> &MapLoop {
        &self.0[self.0.len() - 1]
    }

    #[inline]
    pub fn tile_strides(&self, operand: usize) -> [usize; 2] {
        [self.rows().strides[operand], self.columns().strides[operand]]
    }

    /// The elements from an operand's first one to `at` in the tile of step `outer`.
    #[inline]
    pub fn offset(&self, operand: usize, mut outer: usize, at: [usize; 2]) -> usize {
        let [down, across] = self.tile_strides(operand);
        let mut offset = at[0] * down + at[1] * across;
        for axis in self.outer().iter().rev() {
            (offset, outer) = (offset + outer % axis.size * axis.strides[operand], outer / axis.size);
        }
        offset
    }

    /// Moves each view from its operand's first element to `at` in the tile of step `outer`.
    #[inline]
    pub fn advance(&self, views: &mut [TileView], mut outer: usize, at: [usize; 2]) {
        for axis in self.outer().iter().rev() {
            let index = outer % axis.size;
            outer /= axis.size;
            views.iter_mut().zip(&axis.strides).for_each(|(view, stride)| *view = view.skip(index * stride));
        }
        if at != [0, 0] {
            views.iter_mut().for_each(|view| *view = view.at(at));
        }
    }
}
