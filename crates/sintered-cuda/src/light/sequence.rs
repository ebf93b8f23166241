//! Running sums, sorting, and finding the first value that breaks a rule.

use sintered_ir::op::{Check, CheckInputs, Scan};
use sintered_ir::{DType, MAX_RANK};

use crate::recipe::{Args, Array, Launch, Ptr, Recipe, THREADS, source};

/// The elements that one thread of a scan sums.
const CHUNK: usize = 32;
/// The runs that one pass of a sort merges.
const WAYS: usize = 4;

/// Floats are summed in `f64`.
///
/// A long axis is cut into chunks, and takes three steps, known as reduce-then-scan: sum each chunk, scan those sums,
/// and scan each chunk starting from the sum of those before it.
pub fn scan(recipe: &mut Recipe, op: &Scan, x: &Array, y: &Array) {
    let outer: usize = x.shape()[..op.axis].iter().product();
    let inner: usize = x.shape()[op.axis + 1..].iter().product();
    let len = x.shape()[op.axis];
    let (wide, sum) = if x.dtype.is_float() { (DType::F64, "f64") } else { (DType::I64, "u64") };
    let text = source(include_str!("scan.cu"), &[("T", &x.dtype), ("A", &sum)]);
    // If the lines alone fill the device, with coalesced loads, each is left to one thread.
    let lines_fill_device = inner >= 32 && outer * inner >= recipe.hardware.multiprocessors * 1024;
    let chunk = if lines_fill_device || len <= 2 * CHUNK { len.max(1) } else { CHUNK };
    let chunks = len.div_ceil(chunk);
    let scan_chunks = |y: Ptr, totals: Ptr| {
        let launch = Launch::new(text.clone(), "scan").threads(outer * chunks * inner);
        launch.arg(x.ptr).arg(y).arg(totals).arg(outer).arg(len).arg(inner).arg(chunk).arg(op.reverse)
    };
    let mut starts = Ptr::NULL;
    if chunks > 1 {
        let totals = recipe.scratch(wide, &[outer, chunks, inner]);
        recipe.launch(scan_chunks(Ptr::NULL, totals.ptr));
        scan(recipe, &Scan { axis: 1, reverse: false }, &totals, &totals);
        starts = totals.ptr;
    }
    recipe.launch(scan_chunks(y.ptr, starts));
}

/// Fills each row of `ids`, which is not empty, with the first indices that sort that row of the contiguous matrix `x`.
///
/// It is a merge sort. One launch sorts runs of up to a block's length, and each further one merges [`WAYS`] runs.
pub fn arg_sort(recipe: &mut Recipe, descending: bool, x: &Array, ids: &Array) {
    let (rows, len) = (x.shape()[0], x.shape()[1]);
    let keep = ids.shape()[1];
    let text = source(include_str!("sort.cu"), &[("T", &x.dtype), ("WAYS", &WAYS)]);
    // This is the `Runs` of `sort.cu`.
    let runs = |keys: Ptr, ids: Ptr, pitch: usize| Args::default().with(keys).with(ids).with(pitch).with(keep);
    let key_bytes = if x.dtype.is_integer() { 8 } else { x.dtype.size().max(4) };
    // The rounds write to two temporary buffers in turn, until the one whose runs are whole rows writes the result.
    let mut buffers: Vec<Args> = Vec::new();
    let mut target = |recipe: &mut Recipe, round: usize, run: usize| {
        if run >= len {
            return runs(Ptr::NULL, ids.ptr, keep);
        }
        if round < 2 {
            buffers.push(runs(recipe.scratch_bytes(x.numel() * key_bytes), recipe.scratch_bytes(x.numel() * 8), len));
        }
        buffers[round % 2].clone()
    };

    let (mut run, mut round) = (len.min(THREADS), 0);
    let mut sorted = target(recipe, round, run);
    let threads = x.numel().next_multiple_of(32).min(THREADS);
    let blocks = (rows * len.div_ceil(run)).div_ceil(threads / run);
    let launch = Launch::new(text.clone(), "sort_runs").block([threads, 1, 1]).grid([blocks, 1, 1]);
    recipe.launch(launch.arg(x.ptr).arg(sorted.clone()).arg(rows).arg(len).arg(run as i32).arg(descending));
    while run < len {
        round += 1;
        let merged = target(recipe, round, run * WAYS);
        let launch = Launch::new(text.clone(), "merge_runs").threads(x.numel());
        recipe.launch(launch.arg(sorted).arg(merged.clone()).arg(rows).arg(len).arg(run));
        sorted = merged;
        run *= WAYS;
    }
}

pub fn check(recipe: &mut Recipe, op: &Check, inputs: &[Array], result: &Array) {
    let CheckInputs { holds, x } = CheckInputs::of(inputs);
    let mut axes = [[0; 2]; MAX_RANK];
    axes.iter_mut().zip(x.axes().rev()).for_each(|(slot, axis)| *slot = axis.into());
    let launch = Launch::new(source(include_str!("check.cu"), &[("T", &x.dtype)]), "check").threads(x.numel().max(1));
    let launch = launch.arg(holds.ptr).arg(x.ptr).arg(result.ptr).arg(x.numel());
    let errors = recipe.may_fail();
    recipe.rule = op.rule;
    recipe.launch(launch.arg(Args::default().with(x.rank()).with(axes)).arg(errors));
}
