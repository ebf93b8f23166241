//! Products with a sparse matrix `S` of shape `[rows, features]`. The three are each other's derivatives.
//!
//! Each takes its dense matrices first, whose rows must be contiguous, and then the [`SparseMatrix`].

use super::operands::{OperandList, append, check_count, next};
use super::{Cut, Join, Operands, Primitive, Reduction, common_float};
use crate::{DType, Invalid, Spec, ensure};

/// Which of the optional tensors of a [`SparseMatrix`] there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sparsity {
    /// Whether there are offsets.
    pub ragged: bool,
    /// Whether there are values.
    pub valued: bool,
}

/// The tensors that hold a sparse matrix, as padded rows or in compressed sparse row (CSR) form. All are contiguous.
///
/// Whoever makes these checks them, so the ops cannot fail. A kernel still never follows an id or an offset that is out
/// of range: its row ends there.
#[derive(Clone, Copy, Debug)]
pub struct SparseMatrix<T> {
    /// The column of each entry, as `i32`. Without offsets it is `[rows, nnz]`, and short rows end in `-1`s.
    pub ids: T,
    /// `i64[rows + 1]`. Row `r` is then `ids[offsets[r]..offsets[r + 1]]`, and `ids` is a vector. Entries before the
    /// first row and after the last count as padding.
    pub offsets: Option<T>,
    /// The value of each entry, in the shape of `ids`. Without them each entry is 1.
    pub values: Option<T>,
}

impl<T> Operands<T> for SparseMatrix<T> {
    fn append_to(self, list: &mut OperandList<T>) {
        append(list, &mut [Some(self.ids), self.offsets, self.values]);
    }
}

impl<T> SparseMatrix<T> {
    /// Borrows each tensor.
    pub fn as_ref(&self) -> SparseMatrix<&T> {
        SparseMatrix { ids: &self.ids, offsets: self.offsets.as_ref(), values: self.values.as_ref() }
    }

    /// The same matrix, with something else standing for each tensor.
    pub fn map<U>(self, mut f: impl FnMut(T) -> U) -> SparseMatrix<U> {
        SparseMatrix { ids: f(self.ids), offsets: self.offsets.map(&mut f), values: self.values.map(f) }
    }
}

impl SparseMatrix<&Spec> {
    /// How many rows a matrix has that passed its op's shape rule.
    pub fn rows(self) -> usize {
        self.offsets.map_or(self.ids.shape()[0], |offsets| offsets.numel() - 1)
    }

    /// Checks the matrix together with the op's `dense` matrices, which have one width, and any `addend`. Gives their
    /// dtype and that width.
    fn check(self, dense: &[&Spec], addend: Option<&Spec>) -> Result<(DType, usize), Invalid> {
        let Self { ids, offsets, values } = self;
        let dtype = common_float(dense.iter().copied().chain(values).chain(addend))?;
        let width = dense[0].shape().last().copied().unwrap_or(0);
        for matrix in dense {
            let fits = matches!(matrix.shape(), &[_, own] if own == width);
            ensure!(fits, "expected a matrix of {width} columns, not shape {:?}", matrix.shape());
            ensure!(has_contiguous_rows(matrix), "the rows of {matrix} are not contiguous");
        }
        ensure!(self.in_order().chain(addend).all(|part| part.is_contiguous()), "the sparse parts must be contiguous");
        ensure!(ids.dtype == DType::I32, "the ids must be i32, not {}", ids.dtype);
        ensure!(values.is_none_or(|values| values.shape() == ids.shape()), "the values do not fit the ids {ids}");
        let ids_fit = match offsets {
            None => ids.rank() == 2,
            Some(offsets) => {
                let is_vector = offsets.rank() == 1 && offsets.numel() > 0;
                ids.rank() == 1 && offsets.dtype == DType::I64 && is_vector
            }
        };
        ensure!(ids_fit, "the ids {ids} and the offsets {offsets:?} do not fit");
        ensure!(i32::try_from(self.rows()).is_ok(), "a sparse matrix has at most 2^31 - 1 rows, not {}", self.rows());
        Ok((dtype, width))
    }
}

impl Sparsity {
    /// Names the first of `items` as the tensors of a sparse matrix.
    #[inline]
    pub fn matrix<T>(self, items: impl IntoIterator<Item = T>) -> SparseMatrix<T> {
        let items = &mut items.into_iter();
        SparseMatrix {
            ids: next(items),
            offsets: self.ragged.then(|| next(items)),
            values: self.valued.then(|| next(items)),
        }
    }

    /// How many tensors hold the matrix.
    fn tensors(self) -> usize {
        1 + usize::from(self.ragged) + usize::from(self.valued)
    }

    /// Cuts padded rows, and the dense matrices that have an axis in `dense`.
    fn cuts(self, inputs: &[Spec], dense: &[Option<usize>], join: Join) -> Vec<Cut> {
        if self.ragged {
            return Vec::new();
        }
        // The ids and the values follow the dense matrices. The tiles share a bias, which comes last.
        let mut axes = dense.to_vec();
        axes.resize(dense.len() + self.tensors(), Some(0));
        axes.resize(inputs.len(), None);
        vec![Cut { inputs: axes, outputs: vec![join] }]
    }
}

/// Whether there are no gaps along the last axis, so that a kernel can read each row as a slice.
pub fn has_contiguous_rows(matrix: &Spec) -> bool {
    matrix.numel() == 0 || matrix.axes().last().is_none_or(|(size, stride)| size == 1 || stride == 1)
}

fn check_rows(matrix: &Spec, rows: usize) -> Result<(), Invalid> {
    ensure!(matrix.shape()[0] == rows, "the sparse matrix has {rows} rows, but the dense one is {:?}", matrix.shape());
    Ok(())
}

/// `S·table + bias`, for [`SparseMatmulInputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SparseMatmul(pub Sparsity);

/// The inputs of a [`SparseMatmul`], as [`SparseMatmul::inputs`] names them.
#[derive(Clone, Copy, Debug)]
pub struct SparseMatmulInputs<T> {
    /// `[features, width]`.
    pub table: T,
    /// `S`.
    pub sparse: SparseMatrix<T>,
    /// `[width]`.
    pub bias: Option<T>,
}

impl<T> Operands<T> for SparseMatmulInputs<T> {
    fn append_to(self, list: &mut OperandList<T>) {
        append(list, &mut [Some(self.table)]);
        self.sparse.append_to(list);
        append(list, &mut [self.bias]);
    }
}

impl SparseMatmul {
    /// Names the items that stand for the inputs.
    #[inline]
    pub fn inputs<T>(&self, items: impl IntoIterator<Item = T>) -> SparseMatmulInputs<T> {
        let items = &mut items.into_iter();
        SparseMatmulInputs { table: next(items), sparse: self.0.matrix(&mut *items), bias: items.next() }
    }
}

impl Primitive for SparseMatmul {
    fn name(&self) -> &'static str {
        "sparse_matmul"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let required = 1 + self.0.tensors();
        check_count(inputs, required..=required + 1)?;
        let SparseMatmulInputs { table, sparse, bias } = self.inputs(inputs);
        let (dtype, width) = sparse.check(&[table], bias)?;
        if let Some(bias) = bias {
            ensure!(bias.shape() == [width], "the bias has shape {:?}, but there are {width} outputs", bias.shape());
        }
        Ok(vec![Spec::contiguous(dtype, &[sparse.rows(), width])?])
    }

    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        self.0.cuts(inputs, &[None], Join::Along(0))
    }
}

/// `Sᵀ·gradient + sum`, for [`SparseMatmulGradInputs`]: the gradient of a table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SparseMatmulGrad {
    /// How `S` is held.
    pub sparsity: Sparsity,
    /// The columns of `S`.
    pub features: usize,
}

/// The inputs of a [`SparseMatmulGrad`], as [`SparseMatmulGrad::inputs`] names them.
#[derive(Clone, Copy, Debug)]
pub struct SparseMatmulGradInputs<T> {
    /// The gradient of the product's result, `[rows, width]`.
    pub gradient: T,
    /// `S`.
    pub sparse: SparseMatrix<T>,
    /// What the result is added to, `[features, width]`. The output may overwrite it.
    pub sum: Option<T>,
}

impl<T> Operands<T> for SparseMatmulGradInputs<T> {
    fn append_to(self, list: &mut OperandList<T>) {
        append(list, &mut [Some(self.gradient)]);
        self.sparse.append_to(list);
        append(list, &mut [self.sum]);
    }
}

impl SparseMatmulGrad {
    /// Names the items that stand for the inputs.
    #[inline]
    pub fn inputs<T>(&self, items: impl IntoIterator<Item = T>) -> SparseMatmulGradInputs<T> {
        let items = &mut items.into_iter();
        SparseMatmulGradInputs { gradient: next(items), sparse: self.sparsity.matrix(&mut *items), sum: items.next() }
    }

    /// The position of the input `sum`.
    pub fn sum_position(&self) -> usize {
        1 + self.sparsity.tensors()
    }
}

impl Primitive for SparseMatmulGrad {
    fn name(&self) -> &'static str {
        "sparse_matmul_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        check_count(inputs, self.sum_position()..=self.sum_position() + 1)?;
        let SparseMatmulGradInputs { gradient, sparse, sum } = self.inputs(inputs);
        let (dtype, width) = sparse.check(&[gradient], sum)?;
        check_rows(gradient, sparse.rows())?;
        let shape = [self.features, width];
        ensure!(sum.is_none_or(|sum| sum.shape() == shape), "the sum must have shape {shape:?}");
        Ok(vec![Spec::contiguous(dtype, &shape)?])
    }

    fn may_overwrite(&self, input: usize, _output: usize) -> bool {
        input == self.sum_position()
    }

    fn addend(&self) -> Option<usize> {
        Some(self.sum_position())
    }

    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        let cuts = self.sparsity.cuts(inputs, &[Some(0)], Join::Reduce(Reduction::Sum));
        if inputs.len() > self.sum_position() { Vec::new() } else { cuts }
    }
}

/// `x·tableᵀ` at the entries of `S` alone, for [`SparseDotsInputs`]. This is the sampled dense-dense product (SDDMM), and
/// the gradient of a sparse matrix's values. The result has the shape of the ids, and zeros for padding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SparseDots(pub Sparsity);

/// The inputs of a [`SparseDots`], as [`SparseDots::inputs`] names them.
#[derive(Clone, Copy, Debug)]
pub struct SparseDotsInputs<T> {
    /// `[rows, width]`.
    pub x: T,
    /// `[features, width]`.
    pub table: T,
    /// `S`, which has no values.
    pub sparse: SparseMatrix<T>,
}

impl<T> Operands<T> for SparseDotsInputs<T> {
    fn append_to(self, list: &mut OperandList<T>) {
        append(list, &mut [Some(self.x), Some(self.table)]);
        self.sparse.append_to(list);
    }
}

impl SparseDots {
    /// Names the items that stand for the inputs.
    #[inline]
    pub fn inputs<T>(&self, items: impl IntoIterator<Item = T>) -> SparseDotsInputs<T> {
        let items = &mut items.into_iter();
        SparseDotsInputs { x: next(items), table: next(items), sparse: self.0.matrix(items) }
    }
}

impl Primitive for SparseDots {
    fn name(&self) -> &'static str {
        "sparse_dots"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        ensure!(!self.0.valued, "takes no values");
        let count = 2 + self.0.tensors();
        check_count(inputs, count..=count)?;
        let SparseDotsInputs { x, table, sparse } = self.inputs(inputs);
        let (dtype, _) = sparse.check(&[x, table], None)?;
        check_rows(x, sparse.rows())?;
        Ok(vec![Spec::contiguous(dtype, sparse.ids.shape())?])
    }

    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        self.0.cuts(inputs, &[Some(0), None], Join::Along(0))
    }
}
