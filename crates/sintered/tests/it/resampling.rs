//! Flipping, rolling, padding and interpolating: their derivatives, their decompositions and the layouts that they keep.

use sintered::prelude::*;

use crate::checks::{assert_close, seeded, values};

const OPS: [fn(&Tensor) -> Tensor; 10] = [
    |x| x.flip([0, 3]),
    |x| x.roll([1, -2, 4], [2, 3, 3]),
    |x| x.pad([2, 1, -1, 2], PadMode::Reflect),
    |x| x.pad([-1, 6, 2, 0], PadMode::Replicate),
    |x| x.pad([-1, 3, 2, 1], PadMode::Circular),
    |x| x.pad([1, 2, 0, -1], PadMode::Constant(1.5)),
    |x| x.interpolate([7, 3], Interpolation::Nearest),
    |x| x.interpolate([5, 9], Interpolation::Bilinear { align_corners: false }),
    |x| x.interpolate([2, 11], Interpolation::Bicubic { align_corners: true }),
    |x| x.pixel_shuffle(2),
];

fn channels_last(x: &Tensor) -> Tensor {
    x.permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2])
}

#[test]
fn derivatives_match_finite_differences() {
    for op in OPS {
        sintered::gradcheck(|x| op(&x[0]), &[&seeded(&[2, 4, 3, 5], 0).cast(DType::F64)]).unwrap();
    }
}

#[test]
fn channels_last_images_stay_so_and_give_the_same_results_and_gradients() {
    for (number, op) in OPS.into_iter().enumerate() {
        let x = seeded(&[2, 20, 3, 5], 0).cast(DType::F32);
        assert!(op(&channels_last(&x)).permute([0, 2, 3, 1]).is_contiguous(), "{number}");
        let with_gradient = |x: &Tensor| {
            let x = x.with_grad();
            let y = op(&x);
            Tensor::cat(&[y.detach().flatten(), grad(&y.sin().sum(), &[&x])[0].flatten()], 0)
        };
        assert_close(&compile(with_gradient).call(&channels_last(&x)), &values(&with_gradient(&x)), 1e-5, number);
    }
}

#[test]
fn the_gradient_of_an_element_with_very_many_copies_does_not_drift() {
    let x = Tensor::ones([1, 1, 2]).with_grad();
    for mode in [Interpolation::Nearest, Interpolation::Bilinear { align_corners: false }] {
        let y = x.interpolate([1 << 20], mode);
        assert_close(&grad(&(y * 0.1).sum(), &[&x])[0], &[0.1 * f64::from(1 << 19); 2], 1e-6, mode);
    }
}
