//! The CPU has convolution kernels for every dtype, so the decompositions that other back ends use are called directly.

use sintered::prelude::*;
use sintered_core::internal::decompose;
use sintered_ir::op::{Conv, ConvInputGrad, ConvWeightGrad, Op, Precision};

#[test]
fn the_decompositions_give_what_the_kernels_do() {
    manual_seed(0);
    for (groups, stride, dilation) in [(1, 1, 1), (2, 2, 1), (6, 3, 2)] {
        let random = |shape: &[usize]| Tensor::randn(shape).cast(DType::F64).with_grad();
        let (x, weight, bias) = (random(&[2, 6, 9, 8]), random(&[12, 6 / groups, 3, 2]), random(&[12]));
        let options = ConvOptions::new().groups(groups).stride(stride).dilation(dilation).padding(1);
        let y = x.conv2d(&weight, Some(&bias), options);
        let g = random(y.shape()).detach();
        let gradients = grad(&(&y * &g).sum(), &[&x, &weight]);

        let precision = Precision::of(DType::F64);
        let conv = Conv { stride: [stride; 2], padding: [[1; 2]; 2], dilation: [dilation; 2], groups, precision };
        let cases: [(Op, &[&Tensor], &Tensor); 3] = [
            (conv.clone().into(), &[&x, &weight, &bias], &y),
            (ConvInputGrad { conv: conv.clone(), size: [9, 8] }.into(), &[&g, &weight], &gradients[0]),
            (ConvWeightGrad { conv, size: [3, 2] }.into(), &[&g, &x], &gradients[1]),
        ];
        for (op, inputs, want) in cases {
            assert!(decompose(&op, inputs).unwrap()[0].allclose(want, 1e-12, 1e-12), "{op:?}");
        }
    }
}
