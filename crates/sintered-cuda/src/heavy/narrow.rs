//! A few rows of activations times narrow weights, as in generating text. With more rows the decomposition is the
//! better way: it widens the weights for cuBLAS.

use sintered_ir::Spec;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{NarrowMatmul, NarrowMatmulInputs};

use super::common::{add_partials, source, vectors_in};
use crate::recipe::{Args, Array, Launch, Recipe, Selection, THREADS, accept};

const MAX_ROWS: usize = 16;
/// The rows of activations that share one read of the weights: `ROWS` in `narrow.cu`.
const ROWS_TOGETHER: usize = 4;

pub fn select<'a>(op: &'a NarrowMatmul, inputs: &[Spec]) -> Selection<'a> {
    let NarrowMatmulInputs { x, weights, .. } = NarrowMatmulInputs::of(inputs, |spec| spec.dtype);
    NoKernel::unless(x.shape()[0] <= MAX_ROWS, "with more than 16 rows, it is better to widen the weights for cuBLAS")?;
    NoKernel::unless(weights.shape().iter().all(|&size| size < 1 << 31), "a size is 2^31 or more")?;
    accept(|recipe, inputs, outputs| write(recipe, op, NarrowMatmulInputs::of(inputs, |x| x.dtype), &outputs[0]))
}

fn write(recipe: &mut Recipe, op: &NarrowMatmul, inputs: NarrowMatmulInputs<&Array>, y: &Array) {
    let NarrowMatmulInputs { x, weights, scales, bias } = inputs;
    let (rows, columns) = (weights.shape()[0], weights.shape()[1]);
    let row_groups = x.shape()[0].div_ceil(ROWS_TOGETHER);
    let text = source(weights.dtype, &[include_str!("narrow.cu")], &[("BLOCK", &NarrowMatmul::BLOCK)]);

    let launch = if op.transposed {
        // A warp makes each output.
        Launch::new(text, "narrow_dots").grid([rows.div_ceil(THREADS / 32), row_groups, 1])
    } else {
        // A thread makes each vector of outputs, and the sum over the inputs is split to fill the device.
        let launch = Launch::new(text, "narrow_sums").threads(vectors_in(columns));
        let blocks_across = launch.grid[0];
        let splits = (4 * recipe.hardware.multiprocessors / blocks_across).clamp(1, rows.div_ceil(16));
        launch.grid([blocks_across, row_groups, splits])
    };
    let splits = launch.grid[2];
    let partials = (splits > 1).then(|| recipe.scratch_bytes(splits * y.bytes()));
    let weights =
        Args::default().with(recipe.aligned(weights).ptr).with(Array::ptr_or_null(scales)).with([rows, columns]);
    let launch = launch.arg(recipe.aligned(x).ptr).arg(weights).arg(Array::ptr_or_null(bias));
    recipe.launch(launch.arg(partials.unwrap_or(y.ptr)).arg(x.shape()[0] as i32));
    if let Some(partials) = partials {
        add_partials(recipe, partials, splits, y, None);
    }
}
