//! The loops that walk a map's operands together.

use sintered_ir::Layout;

use super::totals::Reductions;
use super::view::TileView;

/// One loop, with each operand's step along it.
#[derive(Clone)]
pub(super) struct MapLoop {
    pub size: usize,
    pub strides: Vec<usize>,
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
            let inner = MapLoop { size, strides };
            let continues = |outer: &MapLoop| outer.strides.iter().zip(&inner.strides).all(|(&a, &b)| a == b * size);
            match loops.last_mut() {
                Some(outer) if continues(outer) => {
                    *outer = MapLoop { size: outer.size * size, ..inner };
                }
                _ => loops.push(inner),
            }
        }
        while loops.len() < 2 {
            loops.insert(0, MapLoop { size: 1, strides: vec![0; operands.len()] });
        }
        Self(loops)
    }

    /// Makes rows of the loop that serves a tile best: one that a reduction runs along, or one in which a transposed
    /// input is contiguous.
    pub fn choose_rows(&mut self, inputs: usize, reductions: &Reductions) {
        let (columns, outer) = self.0.split_last().expect("there are two loops at least");
        let across = |operand: usize| columns.strides[operand];
        let reduced = |axis: &MapLoop| {
            axis.size > 1 && reductions.operands().any(|output| across(output) != 0 && axis.strides[output] == 0)
        };
        let transposed = |axis: &MapLoop| (0..inputs).any(|input| across(input) > 1 && axis.strides[input] == 1);
        if let Some(best) = outer.iter().rposition(reduced).or_else(|| outer.iter().rposition(transposed)) {
            let last = self.0.len() - 1;
            self.0[best..last].rotate_left(1);
        }
    }

    /// Makes the innermost loop exactly this long, keeping the order of the elements. False if it cannot be.
    pub fn set_columns(&mut self, columns: usize) -> bool {
        let last = self.0.len() - 1;
        let MapLoop { size, strides } = self.0[last].clone();
        if size != columns && size.is_multiple_of(columns) {
            self.0[last] =
                MapLoop { size: size / columns, strides: strides.iter().map(|stride| stride * columns).collect() };
            self.0.push(MapLoop { size: columns, strides });
        }
        size.is_multiple_of(columns)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(|axis| axis.size == 0)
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
