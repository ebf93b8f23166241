//! Layer and RMS norm against their formulas in `f64`.

use itertools::{iproduct, izip};
use sintered_ir::op::{Norm, NormGrad};
use sintered_ir::{AxisSet, DType, Layout, Number};

use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

#[test]
fn rows_and_their_gradients_follow_their_formulas() {
    let shapes = [[3, 1], [1, 5], [9, 16], [700, 37], [40, 1100], [3, 20_001]];
    for (isa, shape @ [_, width], centred) in iproduct!(Isa::available(), shapes, [true, false]) {
        let (matrix, vector) = (Layout::contiguous(&shape).unwrap(), Layout::contiguous(&[width]).unwrap());
        let (g, weight, bias) =
            (Array::random(matrix.clone(), 1), Array::random(vector.clone(), 2), Array::random(vector, 3));
        let x = Array::new(DType::F32, matrix.clone(), Array::random(matrix, 4).values().iter().map(|x| x + 3.0));
        let (weights, biases, count) = (weight.values(), bias.values(), width as f64);

        let mut want = [Vec::new(), Vec::new(), vec![0.0; width], vec![0.0; width]];
        for (x, g) in x.values().chunks(width).zip(g.values().chunks(width)) {
            let centre = |sum: f64| if centred { sum / count } else { 0.0 };
            let mean = centre(x.iter().sum());
            let deviation = (x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count + 0.01).sqrt();
            let scaled: Vec<_> = x.iter().map(|x| (x - mean) / deviation).collect();
            let level = centre(izip!(g, &weights).map(|(g, w)| g * w).sum());
            let tilt = izip!(g, &weights, &scaled).map(|(g, w, z)| g * w * z).sum::<f64>() / count;
            for (at, (g, w, b, z)) in izip!(g, &weights, &biases, &scaled).enumerate() {
                want[0].push(z * w + b);
                want[1].push((g * w - level - z * tilt) / deviation);
                want[2][at] += g * z;
                want[3][at] += g;
            }
        }

        let norm = Norm { axes: AxisSet::from_iter([1]), eps: Number::F64(0.01), centred };
        let forward = run(isa, norm.clone(), &[&x, &weight, &bias]).unwrap();
        let backward = run(isa, NormGrad { norm }, &[&g, &x, &weight, &forward[1], &forward[2]]).unwrap();
        for (output, (got, want)) in [&forward[0]].into_iter().chain(&backward).zip(&want).enumerate() {
            assert_close(&got.values(), want, 2e-5, (isa, shape, centred, output));
        }
    }
}
