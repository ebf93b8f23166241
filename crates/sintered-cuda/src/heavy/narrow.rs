//! A few rows of activations times narrow weights, as in generating text. With more rows the decomposition is the
//! better way: it widens the weights for cuBLAS.

use sintered_ir::DType;
use sintered_ir::op::NarrowMatmul;

use super::{add_parts, runs, source};
use crate::recipe::{Args, Array, Launch, Recipe};

const MOST_ROWS: usize = 16;
/// As in `narrow.cu`.
const ROWS: usize = 4;

pub fn matmul(recipe: &mut Recipe, op: &NarrowMatmul, inputs: &[Array], y: &Array) -> Option<()> {
    let (count, weights) = (y.shape()[0], &inputs[1]);
    let &[rows, columns] = weights.shape() else { return None };
    (count <= MOST_ROWS && rows.max(columns) < 1 << 31).then_some(())?;
    let scales = (weights.dtype == DType::U8).then(|| inputs[2].ptr);
    let bias = inputs.get(2 + usize::from(scales.is_some())).map(|bias| bias.ptr);
    let text = source(weights.dtype, &[include_str!("narrow.cu")], &[("BLOCK", &NarrowMatmul::BLOCK)]);

    let (launch, splits) = if op.transposed {
        (Launch::new(text, "narrow_dots").grid([rows.div_ceil(8), count.div_ceil(ROWS), 1]), 1)
    } else {
        let launch = Launch::new(text, "narrow_sums").threads(runs(columns));
        let across = launch.grid[0];
        let splits = (4 * recipe.hardware.multiprocessors / across).clamp(1, rows.div_ceil(16));
        (launch.grid([across, count.div_ceil(ROWS), splits]), splits)
    };
    let parts = (splits > 1).then(|| recipe.workspace(splits * y.bytes()));
    let weights = Args::default().with(recipe.aligned(weights).ptr).with(scales).with([rows, columns]);
    let launch = launch.arg(recipe.aligned(&inputs[0]).ptr).arg(weights).arg(bias);
    recipe.launch(launch.arg(parts.unwrap_or(y.ptr)).arg(count as i32));
    parts.inspect(|&parts| add_parts(recipe, parts, splits, std::slice::from_ref(y)));
    Some(())
}
