//! Norms over the rows of a matrix (layer and RMS norm) and over its columns (batch norm, channels-last). Any other is
//! two maps, which its decomposition runs.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Norm, NormGradInputs, NormInputs, NormOutputs};
use sintered_ir::{DType, Spec};

use super::common::{add_partials, source, vectors_in};
use super::rows::{launch_over_rows, matrix_size};
use crate::driver::Hardware;
use crate::recipe::{Array, Launch, Ptr, Recipe, Selection, THREADS, accept};

/// The most shared memory that a block's sums may take, which lets two blocks share a multiprocessor.
const MAX_SHARED_SUM_BYTES: usize = 48 << 10;

pub fn select_forward<'a>(hardware: Hardware, op: &'a Norm, inputs: &[Spec]) -> Selection<'a> {
    let NormInputs { x, weight, bias } = NormInputs::of(inputs);
    let columns = Columns::unless_row_wise(hardware, op, x, &[weight, bias])?;
    accept(move |recipe, inputs, outputs| {
        let NormInputs { x, weight, bias } = NormInputs::of(inputs);
        let NormOutputs { y, mean, variance } = NormOutputs::of(outputs.iter().map(|output| output.ptr));
        let [weight, bias] = [weight, bias].map(|vector| recipe.contiguous(vector, x.dtype).ptr);
        let (x, eps) = (recipe.aligned(x), op.eps.to_f64() as f32);
        let Some(columns) = columns else {
            let launch = launch_over_rows(recipe, &x, include_str!("row_norm.cu"), "row_norm");
            let launch = launch.arg(x.ptr).arg(weight).arg(bias).arg(y).arg(mean).arg(variance);
            return recipe.launch(launch.arg(matrix_size(&x)).arg(eps).arg(op.centred));
        };
        let (partials, size) = (columns.partials(recipe), columns.size());
        recipe.launch(columns.over_elements("sum_moments").arg(x.ptr).arg(partials).arg(size));
        let launch = columns.over_partials("finish_moments").arg(x.ptr).arg(partials).arg(mean).arg(variance);
        recipe.launch(launch.arg(size).arg(columns.splits as i32));
        let launch = columns.over_elements("column_norm").arg(x.ptr).arg(weight).arg(bias).arg(mean).arg(variance);
        recipe.launch(launch.arg(y).arg(size).arg(eps));
    })
}

pub fn select_backward<'a>(hardware: Hardware, op: &'a Norm, inputs: &[Spec]) -> Selection<'a> {
    let NormGradInputs { x, weight, .. } = NormGradInputs::of(inputs);
    let columns = Columns::unless_row_wise(hardware, op, x, &[weight])?;
    accept(move |recipe, inputs, outputs| {
        let (inputs, gradients) = (NormGradInputs::of(inputs), NormInputs::of(outputs));
        let readable = readable_inputs(recipe, inputs);
        match columns {
            None => backward_by_rows(recipe, op, inputs.x, readable, gradients),
            Some(columns) => backward_by_columns(recipe, op, &columns, readable, gradients),
        }
    })
}

/// The inputs as the backward kernels read them: aligned, with the gradient laid out as `x` is.
fn readable_inputs(recipe: &mut Recipe, inputs: NormGradInputs<&Array>) -> NormGradInputs<Ptr> {
    let NormGradInputs { gradient, x, weight, mean, variance } = inputs;
    let is_like_x = gradient.layout == x.layout;
    NormGradInputs {
        gradient: if is_like_x { recipe.aligned(gradient) } else { recipe.copy_to_scratch(gradient, x.spec.clone()) }
            .ptr,
        x: recipe.aligned(x).ptr,
        weight: recipe.contiguous(weight, x.dtype).ptr,
        mean: recipe.contiguous(mean, DType::F32).ptr,
        variance: recipe.contiguous(variance, DType::F32).ptr,
    }
}

fn backward_by_rows(
    recipe: &mut Recipe,
    op: &Norm,
    matrix: &Array,
    inputs: NormGradInputs<Ptr>,
    gradients: NormInputs<&Array>,
) {
    let NormGradInputs { gradient, x, weight, mean, variance } = inputs;
    let launch = launch_over_rows(recipe, matrix, include_str!("row_norm.cu"), "row_norm_grad");
    // Each block writes a partial sum for the weight and the bias, so there are no more blocks than fill the device.
    let blocks = launch.grid[0].min(4 * recipe.hardware.multiprocessors);
    let partial_bytes = 2 * matrix.shape()[1] * size_of::<f32>();
    let partials = recipe.scratch_bytes(blocks * partial_bytes);
    let shared_bytes = launch.block[1] * partial_bytes;
    let sums_are_shared = shared_bytes <= MAX_SHARED_SUM_BYTES;

    let launch = launch.grid([blocks, 1, 1]).shared(if sums_are_shared { shared_bytes } else { 0 });
    let launch = launch.arg(gradient).arg(x).arg(weight).arg(mean).arg(variance).arg(gradients.x.ptr).arg(partials);
    recipe.launch(launch.arg(matrix_size(matrix)).arg(op.eps.to_f64() as f32).arg(op.centred).arg(sums_are_shared));
    add_partials(recipe, partials, blocks, gradients.weight, Some(gradients.bias));
}

fn backward_by_columns(
    recipe: &mut Recipe,
    op: &Norm,
    columns: &Columns,
    inputs: NormGradInputs<Ptr>,
    gradients: NormInputs<&Array>,
) {
    let NormGradInputs { gradient, x, weight, mean, variance } = inputs;
    let (size, eps) = (columns.size(), op.eps.to_f64() as f32);
    let partials = columns.partials(recipe);
    let factors = recipe.scratch_bytes(columns.width * size_of::<[f32; 2]>());
    recipe.launch(columns.over_elements("sum_gradients").arg(gradient).arg(x).arg(mean).arg(partials).arg(size));
    let launch = columns.over_partials("finish_gradients").arg(partials).arg(variance).arg(factors);
    recipe
        .launch(launch.arg(gradients.weight.ptr).arg(gradients.bias.ptr).arg(size).arg(columns.splits as i32).arg(eps));
    let launch = columns.over_elements("column_norm_grad").arg(gradient).arg(x).arg(weight).arg(mean).arg(variance);
    recipe.launch(launch.arg(factors).arg(gradients.x.ptr).arg(size).arg(eps));
}

/// A tensor seen as a matrix whose columns are the groups that are normalised, and the blocks that cover it.
struct Columns {
    dtype: DType,
    rows: usize,
    width: usize,
    /// The threads of a block that lie along a row.
    lanes: usize,
    /// How many blocks share the rows.
    splits: usize,
}

impl Columns {
    /// `None` if the groups are rows, and a refusal if they are neither rows nor columns. `affine` is the weight, and
    /// any bias.
    fn unless_row_wise(hardware: Hardware, op: &Norm, x: &Spec, affine: &[&Spec]) -> Result<Option<Self>, NoKernel> {
        if affine.iter().all(|vector| op.is_row_wise(x, vector)) {
            return Ok(None);
        }
        let kept: Vec<usize> = (0..x.rank()).filter(|&axis| !op.axes.contains(axis) && x.shape()[axis] > 1).collect();
        let groups_are_columns = x.is_dense() && kept.len() <= 1 && kept.iter().all(|&axis| x.strides()[axis] == 1);
        let one_for_each_group = op.axes.collapse(x.shape());
        let is_per_group = affine.iter().all(|vector| vector.shape() == &one_for_each_group[..]);
        let is_batch_norm = op.centred && groups_are_columns && is_per_group;
        NoKernel::unless(
            is_batch_norm,
            "the CUDA kernels normalise only rows, or the channels of channels-last images",
        )?;

        let rows = op.axes.count(x.shape());
        let width = x.numel() / rows;
        let lanes = vectors_in(width).next_power_of_two().min(32);
        // A thread sums from 4 to 4096 rows, and within that there are as many blocks as fill the device.
        let (unsplit_rows_per_thread, blocks_across) =
            (rows.div_ceil(THREADS / lanes), vectors_in(width).div_ceil(lanes));
        let splits_to_fill = (4 * hardware.multiprocessors).div_ceil(blocks_across).min(unsplit_rows_per_thread / 4);
        let splits = splits_to_fill.max(unsplit_rows_per_thread.div_ceil(4096)).min(65_535);
        Ok(Some(Self { dtype: x.dtype, rows, width, lanes, splits }))
    }

    /// The `Rows` of `column_norm.cu`.
    fn size(&self) -> [usize; 2] {
        [self.rows, self.width]
    }

    /// Room for two sums of each column from each split.
    fn partials(&self, recipe: &mut Recipe) -> Ptr {
        recipe.scratch_bytes(self.splits * self.width * size_of::<[f64; 2]>())
    }

    fn launch(&self, name: &'static str, lanes: usize, grid: [usize; 3]) -> Launch {
        let launch = Launch::new(source(self.dtype, &[include_str!("column_norm.cu")], &[]), name);
        launch.block([lanes, THREADS / lanes, 1]).grid(grid)
    }

    /// A kernel that visits every element.
    fn over_elements(&self, name: &'static str) -> Launch {
        self.launch(name, self.lanes, [vectors_in(self.width).div_ceil(self.lanes), self.splits, 1])
    }

    /// A kernel that adds up each column's partial sums.
    fn over_partials(&self, name: &'static str) -> Launch {
        let lanes = THREADS / self.splits.next_power_of_two().min(64);
        self.launch(name, lanes, [self.width.div_ceil(lanes), 1, 1])
    }
}
