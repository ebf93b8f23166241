//! The three sparse products, with their derivatives and decompositions.

use sintered_ir::op::{
    Operands, SparseDots, SparseDotsInputs, SparseMatmul, SparseMatmulGrad, SparseMatmulGradInputs, SparseMatmulInputs,
    SparseMatrix, Sparsity, has_contiguous_rows,
};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, RecordedInput, Rules, Saves};
use crate::dispatch::{Outputs, try_apply_named};
use crate::error::OrPanic;
use crate::formula::formula;
use crate::{DType, Result, Tensor};

const OP: &str = "sparse matmul";

/// The tensors of a [`SparseMatrix`] `S`, in any layouts, with the products that it takes part in.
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

impl<'a> From<SparseMatrix<&'a Tensor>> for Parts<'a> {
    fn from(SparseMatrix { ids, offsets, values }: SparseMatrix<&'a Tensor>) -> Self {
        Self { ids, offsets, values }
    }
}

fn with_contiguous_rows(matrix: &Tensor) -> Tensor {
    if has_contiguous_rows(matrix.spec()) { matrix.clone() } else { matrix.contiguous() }
}

impl Parts<'_> {
    pub fn rows(self) -> usize {
        self.offsets.map_or(self.ids.shape()[0], |offsets| offsets.numel().saturating_sub(1))
    }

    fn sparsity(self) -> Sparsity {
        Sparsity { ragged: self.offsets.is_some(), valued: self.values.is_some() }
    }

    fn contiguous(self) -> SparseMatrix<Tensor> {
        SparseMatrix { ids: self.ids, offsets: self.offsets, values: self.values }.map(Tensor::contiguous)
    }

    /// `S·table + bias`.
    pub fn times(self, table: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (table, sparse) = (with_contiguous_rows(table), self.contiguous());
        let bias = bias.map(Tensor::contiguous);
        let inputs = SparseMatmulInputs { table: &table, sparse: sparse.as_ref(), bias: bias.as_ref() };
        Ok(try_apply_named(OP, SparseMatmul(self.sparsity()), inputs)?.swap_remove(0))
    }

    /// `Sᵀ·g`.
    pub fn transposed_times(self, g: &Tensor, features: usize) -> Tensor {
        let (g, sparse) = (with_contiguous_rows(g), self.contiguous());
        let inputs = SparseMatmulGradInputs { gradient: &g, sparse: sparse.as_ref(), sum: None };
        try_apply_named(OP, SparseMatmulGrad { sparsity: self.sparsity(), features }, inputs).or_panic().swap_remove(0)
    }

    /// `x·tableᵀ` at the entries of `S`.
    pub fn dots(self, x: &Tensor, table: &Tensor) -> Result<Tensor> {
        let pattern = Self { values: None, ..self };
        let [x, table] = [x, table].map(with_contiguous_rows);
        let sparse = pattern.contiguous();
        let inputs = SparseDotsInputs { x: &x, table: &table, sparse: sparse.as_ref() };
        Ok(try_apply_named(OP, SparseDots(pattern.sparsity()), inputs)?.swap_remove(0))
    }

    pub(super) fn entries(self) -> Entries {
        let ids = self.ids.flatten().cast(DType::I64);
        let (count, device) = (ids.numel(), ids.device());
        let rows_begun = match self.offsets {
            Some(offsets) => {
                let zeros = ids.new_zeros(()).broadcast_to(&[count + 1]);
                let ones = ids.new_ones(()).broadcast_to(offsets.shape());
                zeros.index_add(0, &offsets.clamp(0, count), &ones).narrow(0, 0, count).cumsum(0)
            }
            None => Tensor::arange(count).to(device).div_floor(self.ids.shape()[1].max(1) as i64) + 1,
        };
        let entry = formula!(OP, |id, rows_begun, rows| => {
            let live = id.ge(0.0) & rows_begun.ge(1.0) & rows_begun.le(rows);
            [(rows_begun - 1.0) * live.cast(DType::I64), id * live.cast(DType::I64), live]
        });
        let [rows, ids, live] =
            entry.apply_all(&[&ids, &rows_begun, &self.rows()]).try_into().expect("there are three");
        Entries { rows, ids, live }
    }

    /// Adds row `from[e]` of `source`, times the value of entry `e`, to row `to[e]` of `count` rows of zeros.
    fn scatter_rows(
        self,
        source: &Tensor,
        [from, to, live]: [&Tensor; 3],
        count: usize,
        addend: Option<&Tensor>,
    ) -> Tensor {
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

/// The gradients of a sparse matrix's tensors. Only the values can have one.
fn matrix_gradients(
    sparse: SparseMatrix<RecordedInput<'_>>,
    d_values: impl FnOnce() -> Tensor,
) -> SparseMatrix<Option<Tensor>> {
    SparseMatrix { values: sparse.values.map(|values| values.gradient(d_values)), ..sparse.map(|_| None) }
}

impl Rules for SparseMatmul {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let sparse = self.inputs(wanted).sparse;
        let values_need_gradient = sparse.values == Some(&true);
        Some(Saves::inputs(SparseMatmulInputs {
            table: values_need_gradient,
            sparse: sparse.map(|_| true),
            bias: None,
        }))
    }

    /// `y = S·table + bias`, so `∂table = Sᵀ·g`, `∂S = g·tableᵀ` and `∂bias = Σ g`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let SparseMatmulInputs { table, sparse, bias } = self.inputs(step.inputs());
        let (g, s) = (step.g(), Parts::from(sparse.map(RecordedInput::tensor)));
        let gradients = SparseMatmulInputs {
            table: table.gradient(|| s.transposed_times(g, table.spec.shape()[0])),
            sparse: matrix_gradients(sparse, || s.dots(g, table.tensor()).or_panic()),
            bias: bias.map(|bias| bias.gradient(|| g.sum_axis(0))),
        };
        gradients.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let SparseMatmulInputs { table, sparse, bias } = self.inputs(inputs.iter().copied());
        let sparse = Parts::from(sparse);
        let Entries { rows, ids, live } = sparse.entries();
        Ok(smallvec![sparse.scatter_rows(table, [&ids, &rows, &live], sparse.rows(), bias)])
    }
}

impl Rules for SparseMatmulGrad {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        let sparse = self.sparsity.matrix(std::iter::repeat(true));
        Some(Saves::inputs(SparseMatmulGradInputs { gradient: true, sparse, sum: None }))
    }

    /// `y = Sᵀ·x + sum`, so `∂x = S·g` and `∂S = x·gᵀ`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let SparseMatmulGradInputs { gradient: x, sparse, sum } = self.inputs(step.inputs());
        let (g, s) = (step.g(), Parts::from(sparse.map(RecordedInput::tensor)));
        let gradients = SparseMatmulGradInputs {
            gradient: x.gradient(|| s.times(g, None).or_panic()),
            sparse: matrix_gradients(sparse, || s.dots(x.tensor(), g).or_panic()),
            sum: sum.map(|sum| sum.gradient(|| g.clone())),
        };
        gradients.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let SparseMatmulGradInputs { gradient, sparse, sum } = self.inputs(inputs.iter().copied());
        let sparse = Parts::from(sparse);
        let Entries { rows, ids, live } = sparse.entries();
        Ok(smallvec![sparse.scatter_rows(gradient, [&rows, &ids, &live], self.features, sum)])
    }
}

impl Rules for SparseDots {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let wanted = self.inputs(wanted.iter().copied());
        Some(Saves::inputs(SparseDotsInputs { x: wanted.table, table: wanted.x, sparse: wanted.sparse.map(|_| true) }))
    }

    /// With `G` the sparse matrix of the gradients, `∂x = G·table` and `∂table = Gᵀ·x`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let SparseDotsInputs { x, table, sparse } = self.inputs(step.inputs());
        let g = Parts { values: Some(step.g()), ..sparse.map(RecordedInput::tensor).into() };
        let gradients = SparseDotsInputs {
            x: x.gradient(|| g.times(table.tensor(), None).or_panic()),
            table: table.gradient(|| g.transposed_times(x.tensor(), table.spec.shape()[0])),
            sparse: sparse.map(|_| None),
        };
        gradients.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let SparseDotsInputs { x, table, sparse } = self.inputs(inputs.iter().copied());
        let sparse = Parts::from(sparse);
        if x.numel() == 0 || table.numel() == 0 {
            return Ok(smallvec![x.new_zeros(sparse.ids.shape())]);
        }
        let Entries { rows, ids, live } = sparse.entries();
        let dots = (x.index_select(0, &rows) * table.index_select(0, &ids)).sum_axis(1);
        Ok(smallvec![live.where_cond(dots, 0.0).reshape(sparse.ids.shape())])
    }
}
