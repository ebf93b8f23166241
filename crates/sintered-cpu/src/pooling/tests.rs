//! The pooling kernels against plain loops over each window.

use itertools::iproduct;
use sintered_ir::op::{AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, PoolAxis};
use sintered_ir::{DType, Layout};

use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

const DTYPES: [(DType, f64); 2] = [(DType::F32, 1e-6), (DType::F64, 1e-14)];

fn random(dtype: DType, layout: Layout, seed: u64) -> Array {
    Array::new(dtype, layout.clone(), Array::random(layout, seed).values())
}

fn cases() -> impl Iterator<Item = ([usize; 4], [PoolAxis; 2])> {
    let sliding = |size, stride, padding, dilation, ceil| PoolAxis::Sliding { size, stride, padding, dilation, ceil };
    let windows = [
        [sliding(2, 2, 0, 1, false); 2],
        [sliding(3, 2, 1, 1, true), sliding(2, 3, 1, 1, true)],
        [sliding(3, 2, 1, 3, false), sliding(2, 1, 0, 2, false)],
        [PoolAxis::Adaptive(3), PoolAxis::Adaptive(11)],
    ];
    let shapes = [1, 3, 8, 13, 21, 32, 37, 70].map(|channels| [2, channels, 7, 6]);
    // The last case has a window whose taps all miss the image.
    iproduct!(shapes.into_iter().chain([[5, 3, 29, 31], [3, 40, 20, 19]]), windows)
        .chain([([1, 2, 1, 4], [sliding(2, 1, 1, 2, false); 2])])
}

fn channels_last(shape: &[usize]) -> Layout {
    Layout::ordered(shape, &Layout::CHANNELS_LAST).unwrap()
}

/// For each window in logical order, the logical positions of its elements and its size with padding.
fn windows([n, c, h, w]: [usize; 4], [down, across]: [PoolAxis; 2]) -> Vec<(Vec<usize>, usize)> {
    let window = |(plane, y, x)| {
        let (down, across) = (down.span(y, h), across.span(x, w));
        let position = |(i, j)| (plane * h + down.start + i * down.step) * w + across.start + j * across.step;
        (iproduct!(0..down.count, 0..across.count).map(position).collect(), down.padded * across.padded)
    };
    iproduct!(0..n * c, 0..down.windows(h).unwrap(), 0..across.windows(w).unwrap()).map(window).collect()
}

#[test]
fn max_pooling_takes_the_first_largest_and_sends_the_gradient_there() {
    for (isa, (dtype, tolerance), (shape, axes)) in iproduct!(Isa::available(), DTYPES, cases().collect::<Vec<_>>()) {
        let mut rng = fastrand::Rng::with_seed(1);
        let draw = || match rng.u8(..40) {
            0 => f64::NAN,
            1..20 => f64::NEG_INFINITY,
            value => (value / 3).into(),
        };
        let x = Array::new(dtype, channels_last(&shape), std::iter::repeat_with(draw));
        let values = x.values();
        let beats = |a: usize, b: usize| !values[b].is_nan() && (values[a].is_nan() || values[a] > values[b]);
        let winner = |(window, _): (Vec<_>, _)| window.into_iter().reduce(|b, a| if beats(a, b) { a } else { b });
        let winners: Vec<_> = windows(shape, axes).into_iter().map(winner).collect();

        let got = run(isa, MaxPool { axes }, &[&x]).unwrap();
        let largest = winners.iter().map(|winner| winner.map_or(f64::NEG_INFINITY, |at| values[at]));
        let indices = winners.iter().map(|winner| winner.map_or(-1.0, |at| (at % (shape[2] * shape[3])) as f64));
        assert_close(&got[0].values(), &Vec::from_iter(largest), 0.0, (isa, shape, axes));
        assert_close(&got[1].values(), &Vec::from_iter(indices), 0.0, (isa, shape, axes));

        let (gradient, mut want) = (random(dtype, got[0].spec.layout.clone(), 2), vec![0.0; values.len()]);
        winners.iter().zip(gradient.values()).for_each(|(winner, g)| winner.iter().for_each(|&at| want[at] += g));
        let op = MaxPoolGrad { pool: MaxPool { axes }, size: [shape[2], shape[3]] };
        assert_close(&run(isa, op, &[&gradient, &got[1]]).unwrap()[0].values(), &want, tolerance, (isa, shape, axes));
    }
}

#[test]
fn average_pooling_takes_means_and_shares_the_gradient() {
    for (isa, (dtype, tolerance), count_padding, (shape, axes)) in
        iproduct!(Isa::available(), DTYPES, [true, false], cases().collect::<Vec<_>>())
    {
        let (x, pool) = (random(dtype, channels_last(&shape), 1), AvgPool { axes, count_padding });
        let got = run(isa, pool.clone(), &[&x]).unwrap();
        let gradient = random(dtype, got[0].spec.layout.clone(), 2);
        let (values, mut means, mut shares) = (x.values(), Vec::new(), vec![0.0; x.spec.numel()]);
        for ((window, padded), g) in windows(shape, axes).into_iter().zip(gradient.values()) {
            let divisor = if count_padding { padded } else { window.len() } as f64;
            means.push(window.iter().map(|&at| values[at]).sum::<f64>() / divisor);
            window.iter().for_each(|&at| shares[at] += g / divisor);
        }
        assert_close(&got[0].values(), &means, tolerance, (isa, shape, &pool));
        let op = AvgPoolGrad { pool: pool.clone(), size: [shape[2], shape[3]] };
        assert_close(&run(isa, op, &[&gradient]).unwrap()[0].values(), &shares, tolerance, (isa, shape, &pool));
    }
}
