//! The loops of a kernel that visits several strided arrays of one shape together. `nest.cuh` is the kernels' side.
//!
//! Each thread takes a *quad*: four elements of the innermost loop, called its lanes. They are neighbours, moved by one
//! vector instruction, where that suits every array that is dense along the loop. Otherwise they lie a quarter of the
//! loop apart, so that neighbouring threads still touch neighbouring elements. That choice is an argument, like every
//! size and stride, so one source serves all.

use sintered_ir::{AxisSet, Layout};

use crate::recipe::{Args, Array, Divisor, VECTOR_BYTES, source};

/// The loops that a source has room for, unless it needs more.
const RANK: usize = 5;
/// The side of the tiles in which arrays of different memory orders are visited.
const TILE: usize = 32;

#[derive(Clone)]
struct Loop {
    size: usize,
    /// For each array.
    strides: Vec<usize>,
}

impl Loop {
    /// Whether a loop with these strides goes on, in every array, where this one ends. The two are then one loop.
    fn continues_with(&self, outer_strides: &[usize]) -> bool {
        self.strides.iter().zip(outer_strides).all(|(inner, &outer)| inner * self.size == outer)
    }
}

/// Loops, the innermost first. There is at least one.
#[derive(Clone)]
pub struct Nest(Vec<Loop>);

impl Nest {
    /// `axes` come innermost first.
    fn new(arrays: &[Array], axes: impl Iterator<Item = usize>) -> Self {
        let mut loops: Vec<Loop> = Vec::new();
        for axis in axes {
            let strides: Vec<usize> = arrays.iter().map(|array| array.strides()[axis]).collect();
            let size = arrays[0].shape()[axis];
            match loops.last_mut() {
                Some(inner) if inner.continues_with(&strides) => inner.size *= size,
                _ => loops.push(Loop { size, strides }),
            }
        }
        if loops.is_empty() {
            loops.push(Loop { size: 1, strides: vec![0; arrays.len()] });
        }
        Self(loops)
    }

    /// How many points there are, counting a quad as one.
    pub fn count(&self) -> usize {
        self.0.iter().map(|level| level.size).product()
    }

    /// Leaves it with no points.
    pub fn clear(&mut self) {
        self.0[0].size = 0;
    }

    /// If some array is dense along an outer loop and not the innermost, makes a block's points a square of the two, so
    /// that it uses every byte of the cache lines that it touches.
    fn tile(&mut self) {
        let inner = &self.0[0];
        let is_transposed = |(&outer, &inner): (&usize, &usize)| outer == 1 && inner > 1;
        let is_dense_across = |outer: &Loop| outer.strides.iter().zip(&inner.strides).any(is_transposed);
        let Some(other) = (1..self.0.len()).find(|&outer| is_dense_across(&self.0[outer])) else { return };
        // A side divides its loop evenly, and holds whole quads.
        let side = |size: usize| (TILE / 4..=2 * TILE).rev().find(|&side| size.is_multiple_of(side) && side % 4 == 0);
        let (Some(across), Some(down)) = (side(inner.size), side(self.0[other].size)) else { return };
        if self.0.len() + 2 > RANK {
            return;
        }
        let mut split = |index: usize, side: usize| {
            let whole = &mut self.0[index];
            let part = Loop { size: side, strides: whole.strides.clone() };
            whole.size /= side;
            whole.strides.iter_mut().for_each(|stride| *stride *= side);
            part
        };
        let parts = [split(0, across), split(other, down)];
        self.0.splice(0..0, parts);
        self.0.retain(|level| level.size > 1);
    }
}

/// How the innermost loop is cut into quads: lane `j` of quad `q` is its element `q · pitch + j · gap`.
struct Quads {
    len: usize,
    pitch: usize,
    gap: usize,
}

/// How the lanes of a quad lie in one array.
struct Lanes {
    /// The elements from one to the next.
    stride: usize,
    /// Whether one vector instruction moves all four.
    is_packed: bool,
}

/// All the loops of one kernel.
pub struct IterationSpace {
    arrays: Vec<Array>,
    /// The loops over the axes that the outputs have.
    pub kept: Nest,
    /// The loops over the axes that are reduced.
    pub reduced: Nest,
    /// Whether the quads lie along the innermost of the reduced loops, and not of the kept ones.
    pub along_reduced: bool,
    quads: Quads,
    /// For each array.
    lanes: Vec<Lanes>,
    /// Whether offsets need 64 bits.
    huge: bool,
}

impl IterationSpace {
    /// Visits `arrays`, which all have the shape of `leader`, in its memory order.
    pub fn new(arrays: Vec<Array>, leader: &Layout, reduced_axes: AxisSet) -> Self {
        let axes: Vec<usize> = leader.order().into_iter().rev().filter(|&axis| leader.shape()[axis] != 1).collect();
        let mut kept = Nest::new(&arrays, axes.iter().copied().filter(|&axis| !reduced_axes.contains(axis)));
        let mut reduced = Nest::new(&arrays, axes.iter().copied().filter(|&axis| reduced_axes.contains(axis)));
        if reduced_axes.is_empty() {
            kept.tile();
        }

        let along_reduced = axes.first().is_some_and(|&axis| reduced_axes.contains(axis));
        let (with_quads, other) = if along_reduced { (&mut reduced, &kept) } else { (&mut kept, &reduced) };
        let (innermost, outer) = with_quads.0.split_first_mut().expect("a nest has at least one loop");
        let is_dense = |index: usize| innermost.strides[index] == 1;
        let can_pack = |index: usize| {
            let quad_bytes = (4 * arrays[index].dtype.size()).min(VECTOR_BYTES);
            let stays_aligned = outer.iter().chain(&other.0).all(|level| level.strides[index].is_multiple_of(4));
            is_dense(index) && arrays[index].ptr.is_aligned(quad_bytes) && stays_aligned
        };
        let dense = || (0..arrays.len()).filter(|&index| is_dense(index));
        let lanes_are_neighbours = dense().next().is_some() && dense().all(can_pack);

        let (len, count) = (innermost.size, innermost.size.div_ceil(4));
        let quads =
            if lanes_are_neighbours { Quads { len, pitch: 4, gap: 1 } } else { Quads { len, pitch: 1, gap: count } };
        let lanes_of = |index: usize| Lanes {
            stride: innermost.strides[index] * quads.gap,
            is_packed: lanes_are_neighbours && is_dense(index),
        };
        let lanes = (0..arrays.len()).map(lanes_of).collect();
        // From here on, the innermost loop counts quads.
        innermost.size = count;
        innermost.strides.iter_mut().for_each(|stride| *stride *= quads.pitch);

        let points: usize = leader.shape().iter().map(|&size| size.max(1)).product();
        let huge = arrays.iter().map(|array| array.span()).chain([points]).any(|extent| extent >= 1 << 31);
        Self { arrays, kept, reduced, along_reduced, quads, lanes, huge }
    }

    fn rank(&self) -> usize {
        RANK.max(self.kept.0.len()).max(self.reduced.0.len())
    }

    /// A whole source: `nest.cuh` and then `text`.
    pub fn source(&self, text: &str, defines: &[(&str, &dyn std::fmt::Display)]) -> String {
        let (arrays, rank, huge) = (self.arrays.len(), self.rank(), u8::from(self.huge));
        let own: [(&str, &dyn std::fmt::Display); 3] = [("ARRAYS", &arrays), ("RANK", &rank), ("HUGE", &huge)];
        source(include_str!("nest.cuh"), &[&own, defines].concat()) + text
    }

    /// A struct of `Index` fields. An unused stride may not fit, and is cut short.
    fn indices(&self, values: impl IntoIterator<Item = usize>) -> Args {
        let push = |args: Args, value: usize| if self.huge { args.with(value) } else { args.with(value as u32) };
        values.into_iter().fold(Args::default(), push)
    }

    /// As the C struct `Nest`.
    pub fn nest(&self, nest: &Nest) -> Args {
        let unused = Loop { size: 1, strides: vec![0; self.arrays.len()] };
        let loops = || nest.0.iter().chain(std::iter::repeat(&unused)).take(self.rank());
        let mut args = self.indices([nest.count(), nest.0.len()]);
        for level in loops() {
            if self.huge { args.push(level.size.max(1)) } else { args.push(Divisor(level.size)) }
        }
        args.with(self.indices(loops().flat_map(|level| level.strides.iter().copied())))
    }

    /// The fields `Strided arrays[ARRAYS]; Quads quads; Nest kept;`, with which a kernel's `Params` begin.
    pub fn params(&self) -> Args {
        let mut params = Args::default();
        for (array, lanes) in self.arrays.iter().zip(&self.lanes) {
            params.push(Args::default().with(array.ptr).with(self.indices([lanes.stride, lanes.is_packed.into()])));
        }
        let Quads { len, pitch, gap } = self.quads;
        params.with(self.indices([len, pitch, gap])).with(self.nest(&self.kept))
    }
}
