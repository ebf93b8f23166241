//! Flipping, rolling, padding and interpolating: their derivatives, their decompositions and the layouts that they keep.

use sintered::prelude::*;

use crate::checks::{assert_close, seeded, values};

const OPS: [fn(&Tensor) -> Tensor; 11] = [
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
    |x| x.triu(1),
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

#[test]
fn triangles_keep_what_a_mask_keeps_in_every_layout() {
    for shape in [[2, 3, 7, 5], [1, 1, 40_000, 3], [1, 2, 3, 30_000], [2, 2, 1, 4], [1, 1, 300, 300]] {
        let x = seeded(&shape, 0).cast(DType::F32);
        let wide = Tensor::cat(&[&x, &x], 3);
        let diagonals = Tensor::arange(shape[3]) - Tensor::arange(shape[2]).unsqueeze(1);
        for layout in [x.clone(), channels_last(&x), x.t().contiguous().t(), wide.narrow(3, 0, shape[3])] {
            for diagonal in [i64::MIN, -2, 0, 1, 100, i64::MAX] {
                let differences = |got: Tensor, kept: Tensor| got.ne(kept.where_cond(&x, 0.0)).sum().item();
                let wrong = differences(layout.tril(diagonal), diagonals.le(diagonal))
                    + differences(layout.triu(diagonal), diagonals.ge(diagonal));
                assert_eq!(wrong, 0.0, "{layout:?} at {diagonal}");
            }
            assert_eq!(values(&layout.diagonal()), values(&x.diagonal()));
        }
    }
}

#[test]
fn unfolded_windows_make_a_convolution_and_folding_is_their_transpose() {
    let options = ConvOptions::new().stride((2, 1)).padding((1, 2)).dilation((1, 2));
    let (x, filters) = (seeded(&[2, 3, 7, 20], 0), seeded(&[4, 3, 3, 2], 1));
    for x in [x.clone(), channels_last(&x)] {
        let columns = x.unfold((3, 2), options);
        assert_close(
            &filters.flatten_from(1).matmul(&columns),
            &values(&x.conv2d(&filters, None, options)),
            1e-12,
            "unfold",
        );
        let g = seeded(columns.shape(), 2);
        assert_close(&(g.fold((7, 20), (3, 2), options) * &x).sum(), &values(&(g * columns).sum()), 1e-12, "fold");
    }
}
