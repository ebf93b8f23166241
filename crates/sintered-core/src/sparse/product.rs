//! The three sparse products, with their derivatives and decompositions.

use sintered_ir::op::{Op, SparseDots, SparseMatmul, SparseMatmulGrad, Sparsity, has_contiguous_rows};
use smallvec::{SmallVec, smallvec};

use crate::autograd::{Gradients, Rules, Saves, Step};
use crate::dispatch::{Outputs, try_apply};
use crate::error::OrPanic;
use crate::{DType, Result, Tensor};

/// A sparse matrix `S`, as [`Sparsity`] describes it but in any layouts.
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a> {
    pub ids: &'a Tensor,
    pub offsets: Option<&'a Tensor>,
    pub values: Option<&'a Tensor>,
}

/// Vectors with an element for each place of a sparse matrix. Padding is not `live`, and has row and id 0.
pub(super) struct Entries {
    pub rows: Tensor,
    pub ids: Tensor,
    pub live: Tensor,
}

impl<'a> Parts<'a> {
    /// The matrix among an op's inputs from `first` on.
    fn among(sparsity: Sparsity, first: usize, input: impl Fn(usize) -> &'a Tensor) -> Self {
        let (offsets, values) = (first + 1, first + 1 + usize::from(sparsity.ragged));
        Self {
            ids: input(first),
            offsets: sparsity.ragged.then(|| input(offsets)),
            values: sparsity.valued.then(|| input(values)),
        }
    }

    pub fn rows(self) -> usize {
        self.offsets.map_or(self.ids.shape()[0], |offsets| offsets.numel().saturating_sub(1))
    }

    fn sparsity(self) -> Sparsity {
        Sparsity { ragged: self.offsets.is_some(), valued: self.values.is_some() }
    }

    fn apply(self, op: impl Into<Op>, dense: &[&Tensor], addend: Option<&Tensor>) -> Result<Tensor> {
        let dense = dense.iter().map(|&x| if has_contiguous_rows(x.spec()) { x.clone() } else { x.contiguous() });
        let sparse = [self.ids].into_iter().chain(self.offsets).chain(self.values).chain(addend);
        let inputs: SmallVec<[Tensor; 5]> = dense.chain(sparse.map(Tensor::contiguous)).collect();
        Ok(try_apply("sparse matmul", op, &inputs.iter().collect::<SmallVec<[_; 5]>>())?.swap_remove(0))
    }

    /// `S·table + bias`.
    pub fn times(self, table: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.apply(SparseMatmul(self.sparsity()), &[table], bias)
    }

    /// `Sᵀ·g`.
    fn transposed_times(self, g: &Tensor, features: usize) -> Tensor {
        self.apply(SparseMatmulGrad { sparsity: self.sparsity(), features }, &[g], None).or_panic()
    }

    /// `x·tableᵀ` at the entries of `S`.
    pub fn dots(self, x: &Tensor, table: &Tensor) -> Result<Tensor> {
        let pattern = Self { values: None, ..self };
        pattern.apply(SparseDots(pattern.sparsity()), &[x, table], None)
    }

    pub(super) fn entries(self) -> Entries {
        let ids = self.ids.flatten().cast(DType::I64);
        let places = Tensor::arange(ids.numel()).to(ids.device());
        let rows = match self.offsets {
            Some(offsets) => offsets.searchsorted_right(&places) - 1,
            None => places.div_floor(self.ids.shape()[1].max(1) as i64),
        };
        let live = ids.ge(0).logical_and(rows.ge(0)).logical_and(rows.lt(self.rows() as i64));
        Entries { rows: live.where_cond(rows, 0), ids: live.where_cond(ids, 0), live }
    }

    /// Adds row `from[e]` of `source`, times the value of entry `e`, to row `to[e]` of `count` rows of zeros.
    fn spread(self, source: &Tensor, [from, to, live]: [&Tensor; 3], count: usize, addend: Option<&Tensor>) -> Tensor {
        let mut sum = source.new_zeros([count, source.shape()[1]]);
        if source.numel() > 0 && count > 0 {
            let (live, mut terms) = (live.unsqueeze(1), source.index_select(0, from));
            if let Some(values) = self.values {
                terms = live.where_cond(terms, 0.0) * live.where_cond(values.flatten().unsqueeze(1), 0.0);
            }
            sum = sum.index_add(0, to, &live.where_cond(terms, 0.0));
        }
        addend.map_or_else(|| sum.clone(), |addend| &sum + addend)
    }
}

/// The position of the values among the inputs of an op with one dense matrix.
fn values_position(sparsity: Sparsity) -> usize {
    2 + usize::from(sparsity.ragged)
}

impl Rules for SparseMatmul {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let values = values_position(self.0);
        let sparse = (1..values + usize::from(self.0.valued)).fold(Saves::NOTHING, Saves::input);
        Some(sparse.input_if(self.0.valued && wanted[values], 0))
    }

    /// `y = S·table + bias`, so `∂table = Sᵀ·g`, `∂S = g·tableᵀ` and `∂bias = Σ g`.
    fn vjp(&self, step: Step<'_>) -> Gradients {
        let (g, sparse) = (step.g(), Parts::among(self.0, 1, |index| step.input(index)));
        let gradient = |input: usize| match input {
            0 => sparse.transposed_times(g, step.input_specs[0].shape()[0]),
            _ if self.0.valued && input == values_position(self.0) => sparse.dots(g, step.input(0)).or_panic(),
            _ => g.sum_axis(0),
        };
        step.wanted.iter().enumerate().map(|(input, wanted)| wanted.then(|| gradient(input))).collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let sparse = Parts::among(self.0, 1, |index| inputs[index]);
        let bias = inputs.get(values_position(self.0) + usize::from(self.0.valued)).copied();
        let Entries { rows, ids, live } = sparse.entries();
        Ok(smallvec![sparse.spread(inputs[0], [&ids, &rows, &live], sparse.rows(), bias)])
    }
}

impl Rules for SparseMatmulGrad {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some((0..self.sum_position()).fold(Saves::NOTHING, Saves::input))
    }

    /// `y = Sᵀ·x + sum`, so `∂x = S·g` and `∂S = x·gᵀ`.
    fn vjp(&self, step: Step<'_>) -> Gradients {
        let (g, sparse) = (step.g(), Parts::among(self.sparsity, 1, |index| step.input(index)));
        let gradient = |input: usize| match input {
            0 => sparse.times(g, None).or_panic(),
            _ if input == self.sum_position() => g.clone(),
            _ => sparse.dots(step.input(0), g).or_panic(),
        };
        step.wanted.iter().enumerate().map(|(input, wanted)| wanted.then(|| gradient(input))).collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let sparse = Parts::among(self.sparsity, 1, |index| inputs[index]);
        let (Entries { rows, ids, live }, sum) = (sparse.entries(), inputs.get(self.sum_position()).copied());
        Ok(smallvec![sparse.spread(inputs[0], [&rows, &ids, &live], self.features, sum)])
    }
}

impl Rules for SparseDots {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some((2..wanted.len()).fold(Saves::NOTHING, Saves::input).input_if(wanted[1], 0).input_if(wanted[0], 1))
    }

    /// With `G` the sparse matrix of the gradients, `∂x = G·table` and `∂table = Gᵀ·x`.
    fn vjp(&self, step: Step<'_>) -> Gradients {
        let g = Parts { values: Some(step.g()), ..Parts::among(self.0, 2, |index| step.input(index)) };
        smallvec![
            step.wanted[0].then(|| g.times(step.input(1), None).or_panic()),
            step.wanted[1].then(|| g.transposed_times(step.input(0), step.input_specs[1].shape()[0])),
        ]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (x, table, sparse) = (inputs[0], inputs[1], Parts::among(self.0, 2, |index| inputs[index]));
        if x.numel() == 0 || table.numel() == 0 {
            return Ok(smallvec![x.new_zeros(sparse.ids.shape())]);
        }
        let Entries { rows, ids, live } = sparse.entries();
        let dots = (x.index_select(0, &rows) * table.index_select(0, &ids)).sum_axis(1);
        Ok(smallvec![live.where_cond(dots, 0.0).reshape(sparse.ids.shape())])
    }
}
