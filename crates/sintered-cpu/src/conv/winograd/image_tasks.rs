//! Cuts the forward convolution or the input gradient into tasks for the threads that exist.
//!
//! A task usually has some tiles and one block of output channels, and takes them all the way to the result. The blocks
//! of channels follow from the shapes alone, since the check of accuracy looks at a whole block. Where that leaves too
//! few tasks, the work is *staged*: one job transforms the images, one multiplies narrow *strips* of the channels, and
//! one transforms the sums into the result. Each sum has the same terms in the same order either way.

use super::tiling::ImageTiling;
use crate::matmul::view::{LINE, TILE_ROWS, tile_row_work, tile_width};
use crate::partition::{AxisSplit, CLEAR_GAIN, estimated_job_time, estimated_time, tasks_to_fill_threads};

/// A staged convolution keeps all its tiles in memory twice, so it may have only this many.
const MAX_STAGED_TILES: usize = 512;
/// Up to this many elements of transformed filters stay in a core's own cache.
pub(super) const CACHED_FILTERS: usize = 160 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct ImageTasks {
    pub tiles: AxisSplit,
    /// The strips, if the work is staged. Each lies within one unit of the filters.
    pub strips: Option<AxisSplit>,
    /// Whether the tiles are transformed in a job of their own, and likewise the filters. If not, each task transforms
    /// what it needs.
    pub shares_images: bool,
    pub shares_filters: bool,
}

/// The search for the fastest [`ImageTasks`].
pub(super) struct ImageTaskSearch<'a> {
    pub tiling: &'a ImageTiling,
    /// The blocks of output channels, and the width of a unit of the filters.
    pub columns: AxisSplit,
    pub unit_width: usize,
    /// Whether the filters have been transformed ahead of the call.
    pub is_packed: bool,
    /// Whether the transformed filters are small enough to be kept whole.
    pub can_share_filters: bool,
}

impl ImageTaskSearch<'_> {
    /// `usual` is what suits a few threads. No task gets more tiles than its tasks have.
    pub fn best(&self, usual: ImageTasks) -> ImageTasks {
        let (count, threads) = (self.tiling.count(), tasks_to_fill_threads(self.tiling.work()));
        if threads == 1 {
            return usual;
        }
        let strip_widths = [self.unit_width, 2 * LINE, LINE].into_iter().filter(|_| count <= MAX_STAGED_TILES);
        let all_strips = strip_widths.map(|width| Some(AxisSplit::by_step(self.columns.len, width)));
        let mut best = (CLEAR_GAIN * self.time(usual) - self.cost_of_leaving_one_thread(usual), usual);
        for strips in [None].into_iter().chain(all_strips) {
            for tasks_per_thread in [1, 2, 3, 4, 8] {
                let pieces = tasks_per_thread * threads / strips.unwrap_or(self.columns).count;
                let tiles = AxisSplit::by_count(count, pieces.min(count / (TILE_ROWS / 2)).max(usual.tiles.count), 1);
                for shares_filters in [usual.shares_filters, usual.shares_filters || self.can_share_filters] {
                    let shares_images = usual.shares_images || strips.is_some();
                    let tasks = ImageTasks { tiles, strips, shares_images, shares_filters };
                    if self.time(tasks) < best.0 {
                        best = (self.time(tasks), tasks);
                    }
                }
            }
        }
        best.1
    }

    /// A single task finds the transformed filters in its own cache. Other threads would have to fetch them from there.
    fn cost_of_leaving_one_thread(&self, usual: ImageTasks) -> f64 {
        /// For each element, in multiply-adds.
        const FETCH_COST: f64 = 12.0;

        let ImageTiling { tile, input, output, .. } = *self.tiling;
        let filters = tile.filter_positions() * input.channels * output.channels;
        if usual.tiles.count * self.columns.count == 1 { FETCH_COST * filters as f64 } else { 0.0 }
    }

    /// The estimated time of a call, in multiply-adds.
    fn time(&self, tasks: ImageTasks) -> f64 {
        let ImageTiling { isa, tile, input, output, .. } = *self.tiling;
        // For each element that a transform writes, and for each that is read or written once more.
        let speed = isa.lanes().div_ceil(8) as f64;
        let (image_cost, filter_cost, move_cost) = (8.0 * speed, 10.0 * speed, 4.0 * speed);

        let (positions, filter_positions) = (tile.positions() as f64, tile.filter_positions() as f64);
        let (inputs, outputs) = (input.channels as f64, output.channels as f64);
        let (all_tiles, tiles) = (positions * self.tiling.count() as f64, positions * tasks.tiles.piece_len as f64);
        let columns = tasks.strips.unwrap_or(self.columns);
        let filters = filter_positions * inputs * columns.piece_len as f64;

        let row_work = tile_row_work(isa.lanes(), tile_width(isa), columns.piece_len);
        let (mut task_work, mut other_jobs) = (tiles * inputs * row_work, 0.0);
        if tasks.shares_filters || self.is_packed {
            // They stream in while they are multiplied, so the slower of the two decides.
            let is_cached = filters <= CACHED_FILTERS as f64 && columns.count == 1;
            let reading = filters * if is_cached { move_cost / 2.0 } else { 5.0 * speed };
            task_work = task_work.max(reading) + 0.25 * task_work.min(reading);
        } else {
            task_work += filter_cost * filters;
        }
        if tasks.shares_images {
            task_work += move_cost * tiles * inputs;
            other_jobs += estimated_job_time(image_cost * all_tiles * inputs);
        } else {
            task_work += image_cost * tiles * inputs;
        }
        if tasks.shares_filters && !self.is_packed {
            other_jobs += estimated_job_time((filter_cost + 1.5 * move_cost) * filter_positions * inputs * outputs);
        }
        if tasks.strips.is_some() {
            other_jobs += estimated_job_time((image_cost + 2.0 * move_cost) * all_tiles * outputs);
        } else {
            task_work += image_cost * tiles * columns.piece_len as f64;
        }
        estimated_time(tasks.tiles.count * columns.count, task_work) + other_jobs
    }
}
