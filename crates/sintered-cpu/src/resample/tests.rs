//! The resampling kernels against one plain loop for each axis.

use itertools::iproduct;
use sintered_ir::op::{Pad, Resample, ResampledAxis, Sampling};
use sintered_ir::{DType, Dims, Layout, Number};

use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

fn reference(op: &Resample, x: &Array) -> Vec<f64> {
    let (mut values, mut shape) = (x.values(), x.spec.shape().to_vec());
    for axis in &op.axes {
        let (from, to) = if op.transposed { (axis.new, axis.old) } else { (axis.old, axis.new) };
        let inner: usize = shape[axis.axis + 1..].iter().product();
        let mut result = vec![0.0; values.len() / from * to];
        for at in 0..axis.new {
            for (tap, outer, element) in iproduct!(axis.taps(at), 0..values.len() / from / inner, 0..inner) {
                let (read, written) = if op.transposed { (at, tap.source) } else { (tap.source, at) };
                result[(outer * to + written) * inner + element] +=
                    tap.weight * values[(outer * from + read) * inner + element];
            }
        }
        (values, shape[axis.axis]) = (result, to);
    }
    values
}

/// A few small sizes and one that may be long, in a random order, perhaps with gaps or broadcast.
fn random_shape(rng: &mut fastrand::Rng) -> Vec<usize> {
    let mut shape: Vec<usize> = (0..rng.usize(..4)).map(|_| rng.usize(1..6)).collect();
    let long = rng.choice([1, 9, 37, 70, 600, 5000]).unwrap();
    shape.push(long);
    shape.push(if long < 100 { rng.choice([1, 17, 83]).unwrap() } else { 1 });
    rng.shuffle(&mut shape);
    shape
}

fn random_array(rng: &mut fastrand::Rng, dtype: DType, shape: &[usize]) -> Array {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    rng.shuffle(&mut order);
    let (mut strides, mut stride) = (vec![0; shape.len()], rng.choice([1, 1, 1, 2]).unwrap());
    for axis in order {
        strides[axis] = if rng.u8(..12) == 0 { 0 } else { stride };
        stride = stride * shape[axis] + usize::from(rng.u8(..6) == 0);
    }
    Array::new(dtype, Layout::strided(shape, &strides).unwrap(), std::iter::repeat_with(|| rng.u8(..100).into()))
}

fn random_axis(rng: &mut fastrand::Rng, axis: usize, old: usize) -> ResampledAxis {
    let (before, after, any) = (rng.usize(..old), rng.usize(..old), rng.usize(1..=2 * old + 1));
    let (sampling, new) = match rng.u8(..9) {
        0 => (Sampling::Flip, old),
        1 => (Sampling::Roll(before), old),
        2 => (Sampling::Reflect(before as i64), before + old + after),
        3 => (Sampling::Replicate(before as i64 - 2), any),
        4 => (Sampling::Wrap(before), before + old + after),
        5 => (Sampling::Nearest, any),
        6 => (Sampling::Linear(rng.bool()), any),
        7 => (Sampling::Windows { count: old.div_ceil(2), stride: 2, dilation: 1 }, 2 * old.div_ceil(2)),
        _ => (Sampling::Cubic(rng.bool()), any),
    };
    ResampledAxis { axis, old, new, sampling }
}

#[test]
fn resampling_and_its_transpose_match_the_reference() {
    for seed in 0..400 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (mut shape, mut op) = (random_shape(rng), Resample { axes: Vec::new(), transposed: rng.bool() });
        for (axis, size) in shape.iter_mut().enumerate() {
            if op.axes.len() < 3 && rng.bool() {
                let resampled = random_axis(rng, axis, *size);
                *size = if op.transposed { resampled.new } else { resampled.old };
                op.axes.push(resampled);
            }
        }
        let dtypes = [DType::F32, DType::F64, DType::U8, DType::BF16];
        let dtype = dtypes[rng.usize(..if op.only_copies() { 4 } else { 2 })];
        let x = random_array(rng, dtype, &shape);
        let want = reference(&op, &x);
        for isa in Isa::available() {
            let got = run(isa, op.clone(), &[&x]).unwrap();
            assert_close(&got[0].values(), &want, if dtype == DType::F32 { 1e-4 } else { 1e-11 }, (&op, &x.spec, isa));
        }
    }
}

#[test]
fn padding_fills_all_but_the_interior() {
    for seed in 0..200 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (shape, dtype) = (random_shape(rng), rng.choice([DType::F32, DType::U8, DType::F16, DType::I64]).unwrap());
        let x = random_array(rng, dtype, &shape);
        let mut amounts = || shape.iter().map(|_| rng.usize(..5).saturating_sub(2)).collect::<Dims>();
        let (starts, ends) = (amounts(), amounts());
        let padded: Dims = (0..shape.len()).map(|axis| starts[axis] + shape[axis] + ends[axis]).collect();
        let op =
            Pad { shape: padded, starts, steps: Dims::from_elem(1, shape.len()), value: Number::I64(101).cast(dtype) };
        let (interior, first) = op.interior(&Layout::contiguous(&op.shape).unwrap(), &shape).unwrap();
        let mut want = vec![101.0; op.shape.iter().product()];
        interior.offsets().zip(x.values()).for_each(|(offset, value)| want[first + offset] = value);
        let got = run(Isa::chosen().unwrap(), op.clone(), &[&x]).unwrap();
        assert_close(&got[0].values(), &want, 0.0, (&op, &x.spec));
    }
}
