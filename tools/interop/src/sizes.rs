//! Functions that do one thing at the example's sizes and another far from them.

use sintered::Result;
use sintered::prelude::*;

use crate::exporter::Exporter;

const BOTH: &[&[&str]] = &[&["batch", "length"]];

fn counting(batch: usize, length: usize) -> Tensor {
    Tensor::arange(batch * length).cast(DType::F32).reshape([batch, length])
}

pub fn write_all(out: &Exporter) -> Result<()> {
    out.example(1, 6).also_at(&[(1, 12)]).case("first_eight", BOTH, counting, |x| x.slice((.., ..8)).sum_axis(1))?;
    out.also_at(&[(1, 101)]).case("at_most_32", BOTH, counting, |x| x.narrow(1, 0, x.size(1).min(32)))?;
    [slices, formulas, single_entries, limits, long_sums].iter().try_for_each(|write| write(out))
}

fn noise(batch: usize, length: usize) -> Tensor {
    Tensor::randn([batch, length, 4])
}

#[expect(clippy::reversed_empty_ranges, reason = "a negative bound counts from the end")]
fn slices(out: &Exporter) -> Result<()> {
    let (linear, positions) = (Linear::new(4, 4), LearnedPositions::new(100, 4));
    let out = out.also_at(&[(0, 5), (2, 8), (2, 100), (2, 101), (1, 3001)]);
    out.case("slices", BOTH, noise, |x| {
        let length = x.size(1);
        vec![
            x.slice((.., -8..)),
            x.slice((.., 2..10)),
            x.slice((.., 1..-1)),
            x.slice((.., 4..-4)),
            x.slice((.., -30..-20)),
            x.slice((..5, ..3000)),
            x.slice((.., ..20)).slice((.., -3..)),
            x.slice_axis(1, 1.., 2),
            x.slice_axis(1, ..-1, 3),
            x.slice((.., length / 2..)),
            x.slice((.., 1..)).mean_axis(1),
            linear.forward(x).select(1, -1),
            linear.forward(&positions.forward(&x.slice((.., ..100)))).softmax(1),
            if length > 50 { x.narrow(1, 0, 50) } else { x.clone() },
        ]
    })
}

fn formulas(out: &Exporter) -> Result<()> {
    out.also_at(&[(2, 128), (3, 777)]).case("formulas", BOTH, noise, |x| {
        let (batch, length) = (x.size(0), x.size(1));
        let padding = length.next_multiple_of(8) - length;
        vec![
            x / length.min(40),
            x * length.saturating_sub(300),
            x * length.div_ceil(2),
            x * (length * length),
            x / x.numel() as f32,
            x.pad([0, 0, 0, padding as i64], PadMode::Constant(1.0)).reshape((batch, -1, 32)),
            x.pad([0, 0, 0, 20usize.saturating_sub(length) as i64], PadMode::Constant(0.0)),
            x.topk(length.min(5), 1).0,
            Tensor::linspace(0.0, 1.0, length),
            Tensor::arange(length.max(30)),
        ]
    })?;
    let (first, second) = (Conv1d::new(4, 2, 3).stride(2).padding(1), Conv1d::new(2, 2, 3).stride(3).padding(1));
    let (window, groups) = (Window::new(2).padding(1).ceil_mode(true), GroupNorm::new(2, 4));
    out.case("strides", BOTH, noise, |x| {
        let y = second.forward(&first.forward(&x.t()));
        let pooled = x.t().max_pool1d(window);
        (&y + Tensor::arange(y.size(2) as f64), y.sum() / y.numel(), pooled.flatten(), groups.forward(&x.t()))
    })
}

/// Ops that take shortcuts of their own where an axis has size 1.
fn single_entries(out: &Exporter) -> Result<()> {
    let (token, table) = (Param::new(Tensor::randn([1, 1, 4])), Tensor::randn([4, 4]));
    let (gru, narrow) = (Gru::new(4, 300).batch_first(true), Linear::new(4, 3));
    narrow.cast(DType::BF16);
    out.lengths(1..=40).case("single_entries", BOTH, noise, |x| {
        let (batch, length) = (x.size(0), x.size(1));
        let causal = Tensor::ones([length, length]).cast(DType::Bool).tril(0);
        vec![
            Tensor::cat(&[&token.tensor().repeat([batch, 1, 1]), x], 1),
            Tensor::cat(&[&token.tensor().expand([batch, 1, 4]), x], 1),
            table.repeat([batch, 1, 2]),
            Tensor::einsum("bqd,bkd->bqk", &[x, x]).masked_fill(!causal, -1.0),
            Tensor::einsum("bld,de->e", &[x, &table]),
            x.transpose(0, 1).softmax(-1).flip(2),
            x.permute([2, 0, 1]).log_softmax(1),
            x.select(2, 0).gather(1, &x.select(2, 1).argmax(Keep(1))),
            (x - x.mean_axis(Keep([0, 2]))) * x.max_axis(Keep([0, 2])) + x.min_axis(Keep([0, 2])),
            x.scaled_dot_product_attention(x, x, AttentionOptions::new().causal_bottom_right()),
            x.cast(DType::F64).softmax(1),
            x.cast(DType::BF16).t().reshape((batch, -1)).cast(DType::F32),
            Tensor::eye(length) + Tensor::full([batch, 1, 1], 2.0).exp(),
            x.repeat_interleave(2, 1),
            Tensor::cat(&[x.slice((0, 1.., 0)), Tensor::ones([1])], 0),
            gru.forward(x).0,
            narrow.forward(x),
        ]
    })
}

/// The model fails at sizes that the function does not take, and at those that were not asked for.
fn limits(out: &Exporter) -> Result<()> {
    let table = Param::new(Tensor::randn([77, 4]));
    out.lengths(3..=77).case("table", BOTH, noise, |x| table.tensor().narrow(0, 3, x.size(1) - 3) + x.sum())?;
    out.data("table", "short", noise(1, 2), ())?;
    out.data("table", "long", noise(1, 78), ())?;

    let one_side = out.lengths(4..=1000).options(|export| export.sizes("length", 4..=1000));
    one_side.case("one_side", BOTH, noise, |x| if x.size(1) > 1000 { x.clone() } else { x.roll(3, 1) })?;
    out.data("one_side", "short", noise(1, 3), ())?;
    out.data("one_side", "long", noise(1, 1001), ())?;

    let patches = out.options(|export| export.trace_at("length", [12, 24, 36]));
    let in_patches = |batch, length| noise(batch, 12 * length);
    patches.case("patches", BOTH, in_patches, |x| x.reshape((x.size(0), x.size(1) / 12, 48)).slice((.., ..50)))?;

    // The limit on one axis moves with the other.
    let pair = |batch, length| (noise(batch, length), noise(batch, 2 * length + 30));
    let axes: &[&[&str]] = &[&["batch", "queries"], &["batch", "keys"]];
    out.case("coupled", axes, pair, |(queries, keys)| queries + keys.narrow(1, 0, queries.size(1)))
}

fn long_sums(out: &Exporter) -> Result<()> {
    let tenths = |batch, length| Tensor::full([batch, length, 2], 0.1);
    out.also_at(&[(1, 200_000), (2, 0)])
        .case("long_sums", BOTH, tenths, |x| (x.sum_axis(1), x.mean_axis(1), x.cumsum(1).slice((.., -1..))))
}
