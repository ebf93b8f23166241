//! The distances between two sets of points, and their gradient, with no memory for the differences.
//!
//! Both have the form of a matrix product, `out[row][j] = Σ term(scalar[row][step], panel[step][j])`, with a `j` for each
//! point of the second set, and are tiled like one (Goto and van de Geijn, 2008, "Anatomy of High-Performance Matrix
//! Multiplication"):
//!
//! | | `row` | `step` | `scalar` | `panel` | `term` |
//! |---|---|---|---|---|---|
//! | distances | a point of `a` | a coordinate | `a` | `b` | `(panel - scalar)²` |
//! | gradient of `b` | a coordinate | a point of `a` | `a` | `gradient / distance` | `panel · (b[j][row] - scalar)` |
//!
//! The differences are taken before they are squared. So near points keep their precision, which `|a|² + |b|² - 2 a·b`
//! would lose.

mod lanes;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;
use std::ops::Range;

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Distances, DistancesGrad, DistancesGradInputs};
use sintered_ir::{DType, Fault, Spec};

use self::lanes::Float;
use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept, require_elements};
use crate::partition::{AxisSplit, for_each_range, subranges, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::ThreadScratch;
use crate::simd::{Isa, MAX_LANES, Simd};

/// The vectors in a row of a panel, and the most elements that they can hold.
const VECTORS: usize = 2;
const MAX_WIDTH: usize = VECTORS * MAX_LANES;
/// The steps of a panel, which then takes 16 KB.
const PANEL_STEPS: usize = 128;
/// The rows of a register tile, with 32 registers. With 16, the gradient's tile has half as many.
const TILE_ROWS: usize = 4;
/// With fewer points in the second set, most lanes would be empty.
const MIN_COLUMNS: usize = 6;
/// What a term costs, and packing or storing an element, in multiply-adds.
const TERM_COST: f64 = 1.5;
const ELEMENT_COST: f64 = 30.0;

/// The strides of a batch of matrices.
type Strides = [usize; 3];

struct DistanceKernel<T> {
    isa: Isa,
    /// Whether `p` is 2. Otherwise it is 1.
    is_euclidean: bool,
    is_gradient: bool,
    batch: usize,
    rows: usize,
    steps: usize,
    columns: usize,
    /// For each input.
    strides: Vec<Strides>,
    element: PhantomData<T>,
}

pub(crate) fn select<'a>(isa: Isa, op: &Distances, inputs: &'a [Spec]) -> Selection<'a> {
    select_either(isa, op.p(), inputs, false)
}

pub(crate) fn select_grad<'a>(isa: Isa, op: &DistancesGrad, inputs: &'a [Spec]) -> Selection<'a> {
    select_either(isa, op.distances.p(), inputs, true)
}

fn select_either(isa: Isa, p: f64, inputs: &[Spec], is_gradient: bool) -> Selection<'_> {
    NoKernel::unless(p == 1.0 || p == 2.0, "the CPU kernel takes only the orders 1 and 2")?;
    NoKernel::unless(inputs[1].shape()[1] >= MIN_COLUMNS, "there are too few points to fill vectors")?;
    inputs.iter().try_for_each(require_elements)?;
    match inputs[0].dtype {
        DType::F32 => accept(move || Box::new(DistanceKernel::<f32>::new(isa, p, inputs, is_gradient))),
        DType::F64 => accept(move || Box::new(DistanceKernel::<f64>::new(isa, p, inputs, is_gradient))),
        _ => Err(OTHER_DTYPE),
    }
}

/// One matrix of a batch.
#[derive(Clone, Copy)]
struct Matrix<'a, T> {
    elements: &'a [T],
    row_stride: usize,
    column_stride: usize,
}

impl<T: Float> Matrix<'_, T> {
    fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    /// Copies a block into rows of `width` elements. The rest of each row keeps what it held.
    #[inline(never)]
    fn pack(self, rows: Range<usize>, columns: Range<usize>, width: usize, panel: &mut [T]) {
        let block = &self.elements[rows.start * self.row_stride + columns.start * self.column_stride..];
        for (row, to) in panel.chunks_exact_mut(width).take(rows.len()).enumerate() {
            let (from, to) = (&block[row * self.row_stride..], &mut to[..columns.len()]);
            if self.column_stride == 1 {
                to.copy_from_slice(&from[..to.len()]);
            } else {
                to.iter_mut().enumerate().for_each(|(column, to)| *to = from[column * self.column_stride]);
            }
        }
    }
}

/// Some rows and one panel's columns, of one matrix of the result.
struct Block {
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<T: Float> DistanceKernel<T> {
    fn new(isa: Isa, p: f64, inputs: &[Spec], is_gradient: bool) -> Self {
        let (&[batch, points, width], columns) = (inputs[0].shape(), inputs[1].shape()[1]) else {
            unreachable!("the shape rule wants three axes")
        };
        let (rows, steps) = if is_gradient { (width, points) } else { (points, width) };
        let strides = inputs.iter().map(|input| std::array::from_fn(|axis| input.strides()[axis])).collect();
        Self { isa, is_euclidean: p == 2.0, is_gradient, batch, rows, steps, columns, strides, element: PhantomData }
    }

    fn matrix<'a>(&self, inputs: Inputs<'a>, input: usize, index: usize) -> Matrix<'a, T> {
        let [batch_stride, row_stride, column_stride] = self.strides[input];
        Matrix { elements: &inputs.get::<T>(input)[index * batch_stride..], row_stride, column_stride }
    }

    #[inline(always)]
    fn distances<S: Simd>(&self, s: S, inputs: Inputs<'_>, block: &Block, panel: &mut [T], out: &Disjoint<'_, T>) {
        let (a, b) = (self.matrix(inputs, 0, block.matrix), self.matrix(inputs, 1, block.matrix));
        for steps in subranges(0..self.steps, PANEL_STEPS) {
            b.transposed().pack(steps.clone(), block.columns.clone(), VECTORS * T::lanes::<S>(), panel);
            for rows in subranges(block.rows.clone(), TILE_ROWS) {
                let tile = Tile { scalars: a, panel, rows: rows.clone(), steps: steps.clone() };
                let sums: Sums<S, T, TILE_ROWS> = if self.is_euclidean {
                    tile.sum(
                        s,
                        #[inline(always)]
                        |sum, _, _, a, b| T::mul_add::<S>(T::sub::<S>(b, a), T::sub::<S>(b, a), sum),
                    )
                } else {
                    tile.sum(
                        s,
                        #[inline(always)]
                        |sum, _, _, a, b| T::add::<S>(sum, T::abs(s, T::sub::<S>(b, a))),
                    )
                };
                let takes_root = self.is_euclidean && steps.end == self.steps;
                self.store(
                    s,
                    sums,
                    Block { rows, columns: block.columns.clone(), ..*block },
                    steps.start > 0,
                    takes_root,
                    out,
                );
            }
        }
    }

    #[inline(always)]
    fn gradient<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        inputs: Inputs<'_>,
        block: &Block,
        buffer: &mut [T],
        out: &Disjoint<'_, T>,
    ) {
        let DistancesGradInputs { a, b, gradient, distances } =
            DistancesGradInputs::of([0, 1, 2, 3].map(|input| self.matrix(inputs, input, block.matrix)));
        let (lanes, (panel, rest)) = (T::lanes::<S>(), buffer.split_at_mut(PANEL_STEPS * VECTORS * T::lanes::<S>()));
        let (width, (divisors, own)) = (VECTORS * lanes, rest.split_at_mut(panel.len()));
        b.transposed().pack(block.rows.clone(), block.columns.clone(), width, own);
        for steps in subranges(0..self.steps, PANEL_STEPS) {
            gradient.pack(steps.clone(), block.columns.clone(), width, panel);
            if self.is_euclidean {
                distances.pack(steps.clone(), block.columns.clone(), width, divisors);
                T::divide_unless_zero(&mut panel[..steps.len() * width], divisors);
            }
            for rows in subranges(block.rows.clone(), ROWS) {
                let mut b = [[T::splat(s, T::zeroed()); VECTORS]; ROWS];
                for (row, vectors) in b.iter_mut().enumerate() {
                    let own = &own[(rows.start - block.rows.start + row) * width..];
                    *vectors = [T::load(s, own), T::load(s, &own[lanes..])];
                }
                let tile = Tile { scalars: a.transposed(), panel, rows: rows.clone(), steps: steps.clone() };
                let sums: Sums<S, T, ROWS> = if self.is_euclidean {
                    tile.sum(
                        s,
                        #[inline(always)]
                        |sum, row, vector, a, weight| T::mul_add::<S>(weight, T::sub::<S>(b[row][vector], a), sum),
                    )
                } else {
                    tile.sum(
                        s,
                        #[inline(always)]
                        |sum, row, vector, a, weight| {
                            T::add::<S>(sum, T::times_sign(s, weight, T::sub::<S>(b[row][vector], a)))
                        },
                    )
                };
                self.store(
                    s,
                    sums,
                    Block { rows, columns: block.columns.clone(), ..*block },
                    steps.start > 0,
                    false,
                    out,
                );
            }
        }
    }

    /// Writes a tile's sums, which may be added to those of earlier steps, or the roots of that.
    #[inline(always)]
    fn store<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        sums: Sums<S, T, ROWS>,
        tile: Block,
        adds: bool,
        takes_root: bool,
        out: &Disjoint<'_, T>,
    ) {
        for (row, vectors) in tile.rows.zip(sums) {
            let first = (tile.matrix * self.rows + row) * self.columns;
            // SAFETY: each block of the result is in one task.
            let out = unsafe { out.slice(first + tile.columns.start..first + tile.columns.end) };
            for (out, sum) in out.chunks_mut(T::lanes::<S>()).zip(vectors) {
                let sum = if adds { T::add::<S>(T::load_partial(s, out), sum) } else { sum };
                T::store_partial(s, out, if takes_root { T::sqrt::<S>(sum) } else { sum });
            }
        }
    }

    #[inline(always)]
    fn run_block<S: Simd>(&self, s: S, inputs: Inputs<'_>, block: &Block, buffer: &mut [T], out: &Disjoint<'_, T>) {
        match (self.is_gradient, S::REGISTERS >= 32) {
            (false, _) => self.distances(s, inputs, block, buffer, out),
            (true, true) => self.gradient::<S, TILE_ROWS>(s, inputs, block, buffer, out),
            (true, false) => self.gradient::<S, { TILE_ROWS / 2 }>(s, inputs, block, buffer, out),
        }
    }
}

type Sums<S, T, const ROWS: usize> = [[<T as Float>::Vector<S>; VECTORS]; ROWS];

/// A register tile. If it has too few rows, the last is repeated.
struct Tile<'a, T> {
    scalars: Matrix<'a, T>,
    panel: &'a [T],
    rows: Range<usize>,
    steps: Range<usize>,
}

impl<T: Float> Tile<'_, T> {
    /// `add_term` gets a sum, its row and vector in the tile, the scalar and the panel's vector.
    #[inline(always)]
    fn sum<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        add_term: impl Fn(T::Vector<S>, usize, usize, T::Vector<S>, T::Vector<S>) -> T::Vector<S>,
    ) -> Sums<S, T, ROWS> {
        let Matrix { elements, row_stride, column_stride } = self.scalars;
        assert!((self.rows.end - 1) * row_stride + (self.steps.end - 1) * column_stride < elements.len());
        let starts: [usize; ROWS] =
            std::array::from_fn(|row| (self.rows.start + row).min(self.rows.end - 1) * row_stride);
        let mut sums = [[T::splat(s, T::zeroed()); VECTORS]; ROWS];
        for (step, panel) in self.steps.clone().zip(self.panel.chunks_exact(VECTORS * T::lanes::<S>())) {
            let vectors = [T::load(s, panel), T::load(s, &panel[T::lanes::<S>()..])];
            for row in 0..ROWS {
                // SAFETY: the last row's last step was checked above.
                let scalar = T::splat(s, unsafe { *elements.get_unchecked(starts[row] + step * column_stride) });
                for vector in 0..VECTORS {
                    sums[row][vector] = add_term(sums[row][vector], row, vector, scalar, vectors[vector]);
                }
            }
        }
        sums
    }
}

impl<T: Float> Kernel for DistanceKernel<T> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        /// The most rows of a block. They share each panel, and the gradient keeps a packed copy of `b` for them.
        const BLOCK_ROWS: usize = 256;

        let out = Disjoint::new(outputs.take::<T>(0));
        let panels = AxisSplit::by_step(self.columns, VECTORS * self.isa.lanes() * size_of::<f32>() / size_of::<T>());
        let [rows, steps] = [self.rows, self.steps].map(|count| count as f64);
        let work = (self.batch * self.columns) as f64 * (TERM_COST * rows * steps + ELEMENT_COST * (rows + steps));
        let pieces = tasks_to_fill_threads(work).div_ceil(self.batch * panels.count);
        let rows = AxisSplit::by_count(self.rows, pieces.max(self.rows.div_ceil(BLOCK_ROWS)), TILE_ROWS);
        for_each_range(self.batch * rows.count * panels.count, work, &|tasks| {
            let len = (2 * PANEL_STEPS + BLOCK_ROWS) * MAX_WIDTH;
            let mut scratch = ThreadScratch::new::<T>(len);
            for task in tasks {
                let (strip, columns) = (task / panels.count, panels.piece(task % panels.count));
                let block = Block { matrix: strip / rows.count, rows: rows.piece(strip % rows.count), columns };
                with_simd!(self.isa, |s| s.enter(
                    #[inline(always)]
                    || self.run_block(s, inputs, &block, scratch.slice(len), &out)
                ));
            }
        });
        Ok(())
    }
}
