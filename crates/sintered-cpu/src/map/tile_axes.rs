//! Chooses which two of a map's loops are the rows and the columns of its tiles.
//!
//! Usually they are the two that are innermost in memory. If those are short, every row and every tile pays its set-up for
//! a few elements, and it is faster to gather a long loop's elements into the vectors.

use super::copy::LEAST_SQUARE;
use super::loops::{LoopNest, MapLoop};
use super::totals::Reductions;

// These are rough cycles on a Zen 5.
/// To set up a tile, an operand's row, and a row's own total.
const TILE_SETUP: f64 = 400.0;
const ROW_SETUP: f64 = 3.0;
const ROW_TOTAL: f64 = 16.0;
/// To move an element in a transposed square, and by itself.
const TRANSPOSING: f64 = 0.4;
const GATHERING: f64 = 0.9;
/// To merge a value into a total.
const MERGING: f64 = 0.7;
/// For each element of a cache line that a tile fetches and does not use.
const WASTE: f64 = 0.1;
/// The usual loops are well tried, so others must promise to take at most this part of their time.
const CLEAR_GAIN: f64 = 0.7;

pub(super) fn choose(nest: &mut LoopNest, inputs: usize, reductions: &Reductions) {
    let loops = nest.all();
    let columns = loops.len() - 1;
    let usual = [usual_rows(loops, inputs, reductions), columns];
    let cost = |[rows, columns]: [usize; 2]| cost_per_element(&loops[rows], &loops[columns], reductions);
    let (mut best, mut least) = (usual, CLEAR_GAIN * cost(usual));
    for pair in (0..loops.len()).rev().flat_map(|columns| (0..loops.len()).rev().map(move |rows| [rows, columns])) {
        if pair[0] != pair[1] && !nest.is_empty() && cost(pair) < least {
            (best, least) = (pair, cost(pair));
        }
    }
    nest.make_innermost(best);
}

/// The loop that a reduction runs along, or one in which a transposed input is contiguous, or the next in memory.
fn usual_rows(loops: &[MapLoop], inputs: usize, reductions: &Reductions) -> usize {
    let (columns, outer) = loops.split_last().expect("there are two loops at least");
    let across = |operand: usize| columns.strides[operand];
    let reduced = |axis: &MapLoop| {
        axis.size > 1 && reductions.operands().any(|output| across(output) != 0 && axis.strides[output] == 0)
    };
    let transposed = |axis: &MapLoop| (0..inputs).any(|input| across(input) > 1 && axis.strides[input] == 1);
    outer.iter().rposition(reduced).or_else(|| outer.iter().rposition(transposed)).unwrap_or(outer.len() - 1)
}

fn cost_per_element(rows: &MapLoop, columns: &MapLoop, reductions: &Reductions) -> f64 {
    let (height, width) = (rows.size as f64, columns.size as f64);
    let of_operand = |(operand, (&down, &across)): (usize, (&usize, &usize))| {
        if reductions.layout(operand).is_some() {
            return match [down, across] {
                [0, 0] => 0.0,
                [_, 0] => ROW_TOTAL / width,
                [0, _] => MERGING / height,
                _ => MERGING + ROW_SETUP / width,
            };
        }
        let nearest = if down == 0 || rows.size == 1 { across } else { across.min(down) };
        let waste = WASTE * nearest.saturating_sub(1).min(16) as f64;
        match [down, across] {
            [0, 0 | 1] => 0.0,
            [_, 1] if down == columns.size => 0.0,
            [_, 0 | 1] => ROW_SETUP / width,
            [0, _] => (GATHERING + waste) / height,
            [1, _] if rows.size.min(columns.size) >= LEAST_SQUARE => TRANSPOSING,
            _ => GATHERING + waste + ROW_SETUP / width,
        }
    };
    TILE_SETUP / (height * width) + rows.strides.iter().zip(&columns.strides).enumerate().map(of_operand).sum::<f64>()
}
