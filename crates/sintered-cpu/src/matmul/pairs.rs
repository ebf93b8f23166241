//! Matmul on factors that are `bf16` or rounded to it, for processors that multiply two such pairs and add both in one instruction.
//!
//! Two neighbours along the summed axis take the room of one `f32`. So once both factors are paired, the blocked driver
//! moves them as it does any others, over half the depth, and only the micro-kernel's instruction differs.

use bytemuck::Pod;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::ProductInputs;
use sintered_ir::{Fault, Spec};
use smallvec::smallvec;

use super::blocked::BlockedMatmul;
use super::problem::{LeftFactor, MatmulProblem, StridedBatch, StridedProduct};
use crate::kernel::{Inputs, Kernel, ONLY_F32, Outputs, Selection, accept};
use crate::partition::for_each_slice;
use crate::pool::Disjoint;
use crate::product::{Epilogue, Factors, FinishedBlock, Product};
use crate::scratch::Workspace;
use crate::simd::{Isa, Multiplier, Simd};

pub(super) struct Bf16Matmul {
    isa: Isa,
    factors: [PairedFactor; 2],
    product: BlockedMatmul,
}

/// `batch` matrices of `len` rows by `depth`, and how their pairs are laid out.
struct PairedFactor {
    from: StridedBatch,
    batch: usize,
    len: usize,
    depth: usize,
    /// Whether the pairs are stored row by row. Otherwise they keep the factor's own order, column by column.
    by_rows: bool,
}

impl Bf16Matmul {
    /// For `batch` products of `m` by `k` and `k` by `n` matrices, where `k` is not 0.
    pub fn new(isa: Isa, [batch, m, k, n]: [usize; 4], left: StridedBatch, right: StridedBatch) -> Self {
        let factors = [(left, m), (right.transposed(), n)].map(|(from, len)| {
            let by_rows = from.column_stride == 1 || from.row_stride != 1;
            PairedFactor { from, batch, len, depth: k, by_rows }
        });
        let (left, right) = (LeftFactor::Strided(factors[0].pairs()), factors[1].pairs().transposed());
        let problem =
            MatmulProblem { bf16_pairs: true, ..MatmulProblem::stacked([batch, m, k.div_ceil(2), n], left, right) };
        Self { isa, factors, product: BlockedMatmul::new(isa, problem) }
    }
}

impl PairedFactor {
    /// The contiguous runs of pairs in one matrix: how many, and how long.
    fn lines(&self) -> (usize, usize) {
        let pairs = self.depth.div_ceil(2);
        if self.by_rows { (self.len, pairs) } else { (pairs, self.len) }
    }

    fn pairs(&self) -> StridedBatch {
        let (count, width) = self.lines();
        let (row, column) = if self.by_rows { (width, 1) } else { (1, width) };
        StridedBatch { batch: smallvec![(self.batch, count * width)], row_stride: row, column_stride: column }
    }

    fn pair_up<T: Pairable>(&self, isa: Isa, data: &[T]) -> Result<Workspace, Fault> {
        let (count, width) = self.lines();
        let total = self.batch * count;
        let mut pairs = Workspace::new::<u32>(total * width)?;
        let s = isa.bf16_dots().expect("factors are paired only where the processor multiplies pairs").set();
        for_each_slice(pairs.slice::<u32>(), width, (4 * size_of::<T>() * total * width) as f64, &|first, to| {
            s.enter(
                #[inline(always)]
                || {
                    for (line, to) in (first..).zip(to.chunks_exact_mut(width)) {
                        self.fill(&data[self.from.offset(line / count)..], line % count, to);
                    }
                },
            );
        });
        Ok(pairs)
    }

    /// An odd depth ends in half a pair, whose other half is 0.
    #[inline(always)]
    fn fill<T: Pairable>(&self, matrix: &[T], line: usize, to: &mut [u32]) {
        let StridedBatch { row_stride: row, column_stride: column, .. } = self.from;
        if !self.by_rows {
            let first = &matrix[2 * line * column..][..self.len];
            if 2 * line + 1 < self.depth {
                let second = &matrix[(2 * line + 1) * column..][..self.len];
                to.iter_mut().zip(first).zip(second).for_each(|((to, &a), &b)| *to = pair(a, b));
            } else {
                to.iter_mut().zip(first).for_each(|(to, &a)| *to = pair(a, T::zeroed()));
            }
            return;
        }
        let whole = if column == 1 { matrix[line * row..][..self.depth].as_chunks().0 } else { &[] };
        to.iter_mut().zip(whole).for_each(|(to, &[a, b])| *to = pair(a, b));
        let element = |at: usize| if at < self.depth { matrix[line * row + at * column] } else { T::zeroed() };
        for (at, to) in to.iter_mut().enumerate().skip(whole.len()) {
            *to = pair(element(2 * at), element(2 * at + 1));
        }
    }
}

/// A float that a factor is stored as.
trait Pairable: Pod + Sync {
    /// The bits of the nearest `bf16`, with ties to even.
    fn bf16_bits(self) -> u32;
}

impl Pairable for f32 {
    #[inline(always)]
    fn bf16_bits(self) -> u32 {
        if self.is_nan() { 0x7fc0 } else { (self.to_bits() + 0x7fff + (self.to_bits() >> 16 & 1)) >> 16 }
    }
}

impl Pairable for bf16 {
    #[inline(always)]
    fn bf16_bits(self) -> u32 {
        self.to_bits().into()
    }
}

#[inline(always)]
fn pair<T: Pairable>(low: T, high: T) -> u32 {
    low.bf16_bits() | high.bf16_bits() << 16
}

impl Product for Bf16Matmul {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let mut first = self.factors[0].pair_up(self.isa, factors.first)?;
        let mut second = self.factors[1].pair_up(self.isa, factors.second)?;
        self.product.run(Factors { first: first.slice(), second: second.slice(), ..factors }, result, epilogue)
    }
}

/// The kernel for factors and a result that are stored as `bf16`.
pub(super) fn select_stored(isa: Isa, inputs: &[Spec]) -> Selection<'_> {
    /// A thinner product would leave most of a register tile empty.
    const LEAST_SIDE: usize = 4;

    let ProductInputs { first, second, .. } = ProductInputs::of(inputs);
    let StridedProduct { sizes: sizes @ [batch, m, k, n], left, right } = StridedProduct::of(first, second);
    NoKernel::unless(isa.bf16_dots().is_some(), ONLY_F32)?;
    NoKernel::unless(batch > 0 && m.min(k).min(n) >= LEAST_SIDE, "a thin product is faster in f32")?;
    accept(move || Box::new(Bf16Matmul::new(isa, sizes, left, right)))
}

/// Each block of the `f32` sums is rounded into the result while it is in cache.
impl Kernel for Bf16Matmul {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let ProductInputs { first, second, bias } = ProductInputs::of(inputs);
        let first = self.factors[0].pair_up::<bf16>(self.isa, first.get())?;
        let second = self.factors[1].pair_up::<bf16>(self.isa, second.get())?;
        let (result, width) = (Disjoint::new(outputs.take::<u16>(0)), self.factors[1].len);
        let mut floats = Workspace::new::<f32>(result.len() + width)?;
        let (sums, wide_bias) = floats.slice().split_at_mut(result.len());
        let bias = bias.map(|bias| {
            bias.get::<bf16>().convert_to_f32_slice(wide_bias);
            &*wide_bias
        });

        let s = self.isa.bf16_dots().expect("factors are paired only where the processor multiplies pairs").set();
        let round = |FinishedBlock { rows, columns, data }: FinishedBlock| {
            s.enter(
                #[inline(always)]
                || {
                    for (i, row) in rows.enumerate() {
                        // SAFETY: the block is finished, and no other has these elements of the sums or the result.
                        let (sums, to) = unsafe {
                            let sums = std::slice::from_raw_parts(data.add(i * width), columns.len());
                            (sums, result.slice(row * width + columns.start..row * width + columns.end))
                        };
                        to.iter_mut().zip(sums).for_each(|(to, sum)| *to = sum.bf16_bits() as u16);
                    }
                },
            );
        };
        let factors = Factors { first: first.get(), second: second.get(), packed: None, bias, alongside: &[] };
        self.product.run(factors, sums, Some(&round))
    }
}
