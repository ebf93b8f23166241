//! Products of float matrices with any strides, as cuBLAS calls. An operand that cuBLAS cannot address is copied.

use sintered_ir::expr::{Binary, Builder, Instr};
use sintered_ir::op::Precision;
use sintered_ir::{DType, Kind, Number, Spec};

use crate::driver::blas::{Gemm, Matrices};
use crate::recipe::{Array, CHECKED, Command, Ptr, Recipe};

const SIZES_FIT: &str = "the sizes have been checked to fit cuBLAS";

/// What a product does with the matrix that it writes.
#[derive(Clone, Copy, PartialEq)]
pub enum GemmOutput {
    /// `c = a·b`, and `c` is not read.
    Overwrite,
    /// `c += a·b`.
    Accumulate,
}

/// `[batches, m, k, n]`, for factors `[.., m, k]` and `[.., k, n]`.
pub fn sizes(a: &Spec, b: &Spec) -> [usize; 4] {
    let (batch, &[m, k]) = a.shape().split_last_chunk().expect(CHECKED);
    [batch.iter().product(), m, k, b.shape()[b.rank() - 1]]
}

/// Whether every size of the product is within the `i32` that cuBLAS takes.
pub fn fits_cublas(a: &Spec, b: &Spec) -> bool {
    sizes(a, b).iter().all(|&size| i32::try_from(size).is_ok())
}

/// Multiplies `[.., m, k]` by `[.., k, n]` into `[.., m, n]`, which must overlap neither. The leading axes are equal,
/// and a factor may be broadcast along them. The factors must pass [`fits_cublas`].
pub fn multiply(recipe: &mut Recipe, [a, b, c]: [&Array; 3], precision: Precision, output: GemmOutput) {
    let [batches, m, k, n] = sizes(a, b);
    if c.numel() == 0 || k == 0 {
        if output == GemmOutput::Overwrite {
            recipe.fill(c, Number::F64(0.0));
        }
        return;
    }
    // With one second factor for the whole batch, a single tall product is faster.
    if batches > 1
        && is_shared_by_batch(b)
        && i32::try_from(batches * m).is_ok()
        && let (Some(a), Some(c)) = (a.reshaped(&[batches * m, k]), c.reshaped(&[batches * m, n]))
    {
        let b = first_matrix(b).reshaped(&[k, n]).expect("only axes of size 1 are dropped");
        return multiply(recipe, [&a, &b, &c], precision, output);
    }

    let accumulator = Kind::of(precision.operands).dtype();
    let can_write_dtype = c.dtype == precision.operands || c.dtype == accumulator;
    match as_matrices(c).filter(|_| can_write_dtype) {
        Some(c) if c.row_major => {
            let [a, b] = [a, b].map(|x| factor(recipe, x, precision.operands));
            let [batches, m, k, n] = [batches, m, k, n].map(|size| i32::try_from(size).expect(SIZES_FIT));
            let beta = if output == GemmOutput::Accumulate { 1.0 } else { 0.0 };
            let gemm = Gemm { a, b, c, m, n, k, batches, alpha: 1.0, beta, tf32: precision.tf32 };
            recipe.commands.push(Command::Gemm(gemm));
        }
        // A result that is stored by columns is `cᵀ = bᵀ·aᵀ` stored by rows.
        Some(_) => multiply(recipe, [&b.transposed(), &a.transposed(), &c.transposed()], precision, output),
        None => {
            let sums = recipe.scratch(accumulator, c.shape());
            multiply(recipe, [a, b, &sums], precision, GemmOutput::Overwrite);
            match output {
                GemmOutput::Overwrite => recipe.copy(&sums, c),
                GemmOutput::Accumulate => add_to(recipe, &sums, c),
            }
        }
    }
}

fn is_shared_by_batch(x: &Array) -> bool {
    x.strides()[..x.rank() - 2].iter().all(|&stride| stride == 0)
}

/// `x` with each batch axis cut to size 1.
fn first_matrix(x: &Array) -> Array {
    (0..x.rank() - 2).fold(x.clone(), |x, axis| x.narrow(axis, 0, 1))
}

/// How cuBLAS would see `x`, of shape `[.., rows, columns]`. `None` unless its rows or its columns are dense, and its
/// matrices evenly spaced.
fn as_matrices(x: &Array) -> Option<Matrices<Ptr>> {
    let (batch, &[rows, columns]) = x.shape().split_last_chunk()?;
    let x = x.reshaped(&[batch.iter().product(), rows, columns])?;
    let &[batch_stride, row_stride, column_stride] = x.strides() else { return None };
    // The leading dimension, for `lines` lines that lie `between` apart, of `len` elements that lie `along` apart.
    let leading_dimension = |lines: usize, between: usize, len: usize, along: usize| {
        let leading = if lines == 1 { len } else { between };
        let lines_are_dense = len == 1 || along == 1;
        if lines_are_dense && leading >= len { i32::try_from(leading).ok() } else { None }
    };
    let by_rows = leading_dimension(rows, row_stride, columns, column_stride);
    let leading = by_rows.or_else(|| leading_dimension(columns, column_stride, rows, row_stride))?;
    Some(Matrices {
        start: x.ptr,
        dtype: x.dtype,
        row_major: by_rows.is_some(),
        leading,
        batch_stride: batch_stride as i64,
    })
}

/// `x` as a factor of this dtype: itself if cuBLAS can read it so, and otherwise a copy.
fn factor(recipe: &mut Recipe, x: &Array, dtype: DType) -> Matrices<Ptr> {
    if let Some(usable) = as_matrices(x).filter(|_| x.dtype == dtype) {
        return usable;
    }
    // A matrix that the whole batch shares is copied once, and one that is stored by columns stays so.
    let distinct = if is_shared_by_batch(x) { first_matrix(x) } else { x.clone() };
    let by_columns = matches!(*x.strides(), [.., 1, column_stride] if column_stride > 1);
    let in_storage_order = |x: Array| if by_columns { x.transposed() } else { x };
    let distinct = in_storage_order(distinct);
    let copy = recipe.copy_to_scratch(&distinct, Spec::contiguous(dtype, distinct.shape()).expect(CHECKED));
    let copy = in_storage_order(copy);
    as_matrices(&copy.view(copy.expand(x.shape()).expect(CHECKED), 0)).expect(SIZES_FIT)
}

/// `y += x`, for floats of one kind.
fn add_to(recipe: &mut Recipe, x: &Array, y: &Array) {
    let mut builder = Builder::default();
    let [a, b] = [x, y].map(|array| builder.input(array.dtype));
    let sum = builder.push(Instr::Binary(Binary::Add, a, b));
    recipe.store(builder.finish(&[(sum, y.dtype)]), &[x.clone(), y.clone()], y);
}
