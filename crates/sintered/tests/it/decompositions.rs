//! The CPU has kernels for these ops in every dtype, so the decompositions that other back ends use are called directly.

use sintered::prelude::*;
use sintered_core::internal::decompose;
use sintered_ir::op::{Conv, ConvInputGrad, ConvWeightGrad, GroupedMatmul, GroupedMatmulGrad, Op, Precision};

#[test]
fn those_of_convolution_give_what_the_kernels_do() {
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

#[test]
fn those_of_the_grouped_matmul_give_what_the_kernels_do_and_refuse_bad_sizes() {
    manual_seed(0);
    let random = |shape: &[usize]| Tensor::randn(shape).cast(DType::F64);
    let (x, w, g) = (random(&[21, 5]), random(&[4, 5, 3]).with_grad(), random(&[21, 3]));
    let precision = Precision::of(DType::F64);
    let (product, gradient) = (Op::from(GroupedMatmul { precision }), Op::from(GroupedMatmulGrad { precision }));
    for sizes in [[5i64, 5, 5, 6], [0, 21, 0, 0], [0, 0, 0, 21], [7, 0, 13, 1], [1, 1, 1, 18]].map(Tensor::new) {
        let y = x.grouped_matmul(&w, &sizes);
        let dw = grad(&(&y * &g).sum(), &[&w]).remove(0);
        assert!(decompose(&product, &[&x, &w, &sizes]).unwrap()[0].allclose(&y, 1e-12, 1e-12), "{sizes}");
        assert!(decompose(&gradient, &[&x, &g, &sizes]).unwrap()[0].allclose(&dw, 1e-12, 1e-12), "{sizes}");
    }
    for (sizes, cause) in [([1i64, 2, 0, 0], "number of rows, but one is 3"), ([-1, 21, 1, 0], "but one is -1")] {
        let message = decompose(&product, &[&x, &w, &Tensor::new(sizes)]).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
