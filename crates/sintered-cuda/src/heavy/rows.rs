//! Kernels in which a group of threads takes each row of a matrix. `rows.cuh` is the kernels' side.

use super::common::{source, vectors_in};
use crate::recipe::{Array, Launch, Recipe, THREADS};

/// The kernel called `name` in `text`, on blocks that suit the rows of `x`.
pub fn launch_over_rows(recipe: &Recipe, x: &Array, text: &str, name: &'static str) -> Launch {
    let (rows, vectors) = (x.shape()[0], vectors_in(x.shape()[1]));
    // Four vectors for each thread hide the latency of their loads, but with few rows more threads do that better.
    let most_lanes = vectors.next_power_of_two().min(1024);
    let usual_lanes = most_lanes.min(vectors.div_ceil(4).next_power_of_two().max(32));
    let fills_device = rows.saturating_mul(usual_lanes) >= recipe.hardware.multiprocessors * THREADS;
    let lanes = if fills_device { usual_lanes } else { most_lanes };
    let rows_in_a_warp = 32usize.div_ceil(lanes);
    let rows_in_block = (THREADS / lanes).min(rows.next_power_of_two()).max(rows_in_a_warp);
    let launch = Launch::new(source(x.dtype, &[include_str!("rows.cuh"), text], &[]), name);
    launch.block([lanes, rows_in_block, 1]).grid([rows.div_ceil(rows_in_block).min(1 << 30), 1, 1])
}

/// The `Rows` of `rows.cuh`.
pub fn matrix_size(x: &Array) -> [usize; 2] {
    [x.shape()[0], x.shape()[1]]
}
