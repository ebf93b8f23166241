//! Attention and its gradient against their formulas in `f64`.

use itertools::iproduct;
use sintered_ir::op::{Attention, AttentionGrad, Causal, Distribution, Random};
use sintered_ir::{DType, Layout, Number};

use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

/// Batch, heads, heads of keys, queries, keys, and the features of a key and of a value.
const SIZES: [[usize; 7]; 8] = [
    [1, 1, 1, 1, 1, 1, 1],
    [2, 4, 2, 1, 300, 16, 32],
    [2, 2, 1, 3, 21, 5, 3],
    [3, 2, 2, 26, 7, 13, 18],
    [2, 2, 2, 50, 50, 64, 70],
    [2, 2, 1, 200, 270, 4, 3],
    [1, 1, 1, 300, 140, 3, 5],
    [1, 1, 1, 9, 20, 300, 140],
];

/// The result and the three gradients. `extras` are the mask, the key lengths and the dropout's uniform numbers.
fn reference(op: &Attention, sizes: [usize; 7], inputs: [&Array; 4], extras: [&[f64]; 3]) -> [Vec<f64>; 4] {
    let [batch, heads, groups, queries, keys, depth, width] = sizes;
    let ([g, q, k, v], [mask, lens, uniform]) = (inputs.map(Array::values), extras);
    let [mut y, mut dq, mut dk, mut dv] = [&g, &q, &k, &v].map(|x| vec![0.0; x.len()]);
    let dot = |a: &[f64], b: &[f64], len| (0..len).map(|at| a[at] * b[at]).sum::<f64>();
    let add = |to: &mut [f64], factor: f64, x: &[f64], len| (0..len).for_each(|at: usize| to[at] += factor * x[at]);
    for (row, (b, h, i)) in iproduct!(0..batch, 0..heads, 0..queries).enumerate() {
        let len = if op.limited { lens[b].clamp(0.0, keys as f64) as usize } else { keys };
        let seen = match op.causal {
            None => len,
            Some(Causal::TopLeft) => len.min(i + 1),
            Some(Causal::BottomRight) => (i + 1 + len).saturating_sub(queries),
        };
        let (key, scale) = (|j: usize| (b * groups + h / (heads / groups)) * keys + j, op.scale.to_f64());
        let (q, g) = (&q[row * depth..], &g[row * width..]);
        let bias = |j: usize| if op.masked { mask[row * keys + j] } else { 0.0 };
        let weights: Vec<_> =
            (0..seen).map(|j| (dot(q, &k[key(j) * depth..], depth) * scale + bias(j)).exp()).collect();
        let sum = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let rate = op.dropout.map_or(0.0, Number::to_f64);
        let kept = |j: usize| f64::from(uniform[row * keys.next_multiple_of(4) + j] >= rate) / (1.0 - rate);
        (0..seen).for_each(|j| add(&mut y[row * width..], weights[j] / sum * kept(j), &v[key(j) * width..], width));
        for (j, weight) in weights.iter().map(|weight| weight / sum).enumerate() {
            let d_score = weight * (dot(g, &v[key(j) * width..], width) * kept(j) - dot(g, &y[row * width..], width));
            add(&mut dq[row * depth..], d_score * scale, &k[key(j) * depth..], depth);
            add(&mut dk[key(j) * depth..], d_score * scale, q, depth);
            add(&mut dv[key(j) * width..], weight * kept(j), g, width);
        }
    }
    [y, dq, dk, dv]
}

#[test]
fn attention_and_its_gradient_follow_their_formulas() {
    let causal = [None, Some(Causal::TopLeft), Some(Causal::BottomRight)];
    let dtypes = [(DType::F32, 1e-5), (DType::F64, 1e-13)];
    for (case, ((dtype, tolerance), sizes, causal, mask)) in iproduct!(dtypes, SIZES, causal, 0..3).enumerate() {
        let mask_dtype = [None, Some(DType::Bool), Some(dtype)][mask];
        let random = |layout: Layout, seed| Array::new(dtype, layout.clone(), Array::random(layout, seed).values());
        let [batch, heads, groups, queries, keys, depth, width] = sizes;
        let mut rng = fastrand::Rng::with_seed(case as u64);
        let (limited, dropout) = (rng.bool(), rng.bool().then_some(Number::F64(0.25)));
        let (masked, precision) = (mask_dtype.is_some(), sintered_ir::op::Precision::of(dtype));
        let op = Attention { scale: Number::F64(0.75), causal, masked, limited, dropout, precision };
        let mut layout = |shape: [usize; 4], choices: usize| {
            Layout::ordered(&shape, &[[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2], [3, 2, 0, 1]][rng.usize(..choices)])
        };
        // Half of the cases keep the features together, which few queries need in order to read the keys in place.
        let choices = 2 + case % 2 * 2;
        let g = random(layout([batch, heads, queries, width], 2).unwrap(), 1);
        let q = random(layout([batch, heads, queries, depth], choices).unwrap(), 2);
        let k = random(layout([batch, groups, keys, depth], choices).unwrap(), 3);
        let v = random(layout([batch, groups, keys, width], choices).unwrap(), 4);
        let mask_layout = layout([batch, heads, queries, keys], 4).unwrap();

        // Every fifth query sees nothing, and every seventh nothing of the first block.
        let is_bool = mask_dtype == Some(DType::Bool);
        let bias = |(row, key): (usize, usize)| match row % 5 == 4 || (row % 7 == 1 && key < 256) || rng.u8(..4) == 0 {
            true => f64::NEG_INFINITY,
            false => f64::from(!is_bool) * f64::from(rng.i8(-8..8)) / 4.0,
        };
        let biases: Vec<f64> = iproduct!(0..batch * heads * queries, 0..keys).map(bias).collect();
        let stored = biases.iter().map(|&bias| if is_bool { bias.exp() } else { bias });
        let mask = mask_dtype.map(|dtype| Array::new(dtype, mask_layout, stored));
        let lens = [keys as f64 - 3.0, keys as f64 + 9.0, -1.0];
        let key_len = Array::new(DType::I64, Layout::strided(&[batch], &[2]).unwrap(), lens);
        let key = Array::new(DType::I64, Layout::contiguous(&[2]).unwrap(), [7.0, -100.0]);
        let shape = [batch, heads, queries, keys.next_multiple_of(4)];
        let random = Random { distribution: Distribution::Uniform, shape: shape[..].into(), skip: 0 };
        let uniform = run(Isa::chosen().unwrap(), random, &[&key]).unwrap()[0].values();

        let want = reference(&op, sizes, [&g, &q, &k, &v], [&biases, &lens, &uniform]);
        let extras = [mask.as_ref(), limited.then_some(&key_len), dropout.map(|_| &key)];
        let inputs: Vec<_> = [&q, &k, &v].into_iter().chain(extras.into_iter().flatten()).collect();
        for isa in Isa::available() {
            let forward = run(isa, op.clone(), &inputs).unwrap();
            let inputs = [&[&g, &forward[0], &forward[1]], &inputs[..]].concat();
            let backward = run(isa, AttentionGrad { attention: op.clone() }, &inputs).unwrap();
            for (output, (got, want)) in [&forward[0]].into_iter().chain(&backward).zip(&want).enumerate() {
                assert_close(&got.values(), want, tolerance, (isa, sizes, &op, output));
            }
        }
    }
}

#[test]
fn both_passes_find_the_same_scores_however_large() {
    let causal = [None, Some(Causal::TopLeft), Some(Causal::BottomRight)];
    let orders = [[0, 1, 2, 3], [0, 1, 3, 2]];
    for (queries, causal, order) in iproduct!([1, 2, 3, 4, 25, 192, 193, 195, 196], causal, orders) {
        let random = |rows: usize, scale: f64, seed| {
            let x = Array::random(Layout::ordered(&[1, 1, rows, 37], &order).unwrap(), seed);
            Array::new(DType::F32, x.spec.layout.clone(), x.values().iter().map(|x| x * scale))
        };
        let (q, k, v) = (random(queries, 3e4, 1), random(260, 3e4, 2), random(260, 1.0, 3));
        let g = Array::new(DType::F32, Layout::contiguous(q.spec.shape()).unwrap(), std::iter::repeat(1.0));
        let precision = sintered_ir::op::Precision::of(DType::F32);
        let op = Attention { scale: Number::F64(0.3), causal, masked: false, limited: false, dropout: None, precision };
        for isa in Isa::available() {
            let forward = run(isa, op.clone(), &[&q, &k, &v]).unwrap();
            let inputs = [&g, &forward[0], &forward[1], &q, &k, &v];
            let backward = run(isa, AttentionGrad { attention: op.clone() }, &inputs).unwrap();
            let total_weight = backward[2].values().iter().sum::<f64>() / 37.0;
            assert_close(&[total_weight], &[queries as f64], 1e-6, (isa, queries, causal, order));
        }
    }
}
