//! Every differentiable op on `f64` against finite differences, to the second order, and on the narrower floats
//! against `f64`. Heavy ops run as their decompositions on `f64` and as kernels on `f32`, so each checks the other.

use sintered::BatchNormOptions;
use sintered::prelude::*;

use crate::checks::{assert_close, seeded, values};

struct Case {
    name: &'static str,
    shapes: &'static [&'static [usize]],
    op: fn(&[Tensor]) -> Tensor,
}

macro_rules! cases {
    ($($($input:ident $shape:tt),* => $op:expr;)*) => {
        &[$(Case {
            name: stringify!($op),
            shapes: &[$(&$shape),*],
            op: |inputs| {
                let [$($input),*] = inputs else { unreachable!() };
                $op
            },
        }),*]
    };
}

fn positive(x: &Tensor) -> Tensor {
    x.abs() + 0.5
}

fn classes(count: usize, shape: &[usize]) -> Tensor {
    (Tensor::arange(shape.iter().product::<usize>()) * 7).remainder(count).reshape(shape)
}

fn training() -> BatchNormOptions {
    BatchNormOptions::new().training(true)
}

fn evaluated_norm(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    let [mean, variance] = [0.5, 2.0].map(|value| Buffer::new(weight.full_like(value)));
    x.batch_norm(Some((&mean, &variance)), Some(weight), Some(bias), BatchNormOptions::new())
}

const SMALL: &[Case] = cases! {
    a [2, 3], b [3] => a + b - a * b;
    a [2, 1], b [2, 3] => -a / positive(b);
    a [4], b [4] => positive(a).pow(b);
    a [4] => a.pow(2) + a.pow(3) + positive(a).pow(0.5) + positive(a).pow(-1) + positive(a).pow(1.7);
    a [4], b [4] => a.remainder(positive(b).detach().floor() + 1) + a.maximum(b) * a.minimum(b);
    a [4], b [4], c [4] => a.lerp(b, c) + a.gt(0).where_cond(b * b, c) + a.masked_fill(b.lt(0), 3);
    a [6], b [6] => a.clamp(-1, 1) * a.clamp(b, 1) + a.clamp_min(b) * a.clamp_max(0.5);
    a [4] => a.exp() + a.expm1() + a.sin() + a.cos() + a.tanh() + a.erf() + a.square();
    a [4] => positive(a).log() + positive(a).log1p() + positive(a).log2() + positive(a).log10();
    a [4] => positive(a).sqrt() + positive(a).rsqrt() + positive(a).reciprocal();
    a [6] => a * (a.sign() + a.floor() + a.ceil() + a.round() + a.trunc());
    a [6] => a * (a.relu() + (a * 4).relu6() + a.leaky_relu(0.1) + a.hardtanh(-1.0, 1.0));
    a [6] => a.elu(0.7) + a.sigmoid() + a.log_sigmoid() + a.silu() + a.mish();
    a [6] => a.gelu() + a.gelu_tanh() + a.softplus() + a.softplus_with(2, 2);
    a [6] => (a * 2).hardsigmoid() + (a * 2).hardswish();
    a [2, 4] => a.glu(1);
    a [2, 3, 2] => a.sum_axis([0, 2]) * a.mean_axis([0, 2]) + a.sum() * a.mean();
    a [3, 4] => a.prod_axis(1) + a.max_axis(1) * a.min_axis(1);
    a [3, 4] => a.var_axis(0) + a.std_axis(0) + a.var_with(0, 0.0) + a.logsumexp_axis(0);
    a [2, 3, 2] => a.permute([2, 0, 1]).reshape([4, 3]).t().narrow(1, 1, 2).select(0, -1).square();
    a [2, 1] => a.expand([3, 2, 2]).repeat([1, 2, 1]).square();
    a [2, 3], b [2, 1] => Tensor::stack(&[Tensor::cat(&[a, b], 1), Tensor::cat(&[b, a], 1)], 1).square();
    a [2, 3], b [3, 4] => a.matmul(b);
    a [2, 1, 2, 3], b [2, 2, 3] => a.matmul(&b.t());
    a [3], b [2, 3, 2] => a.matmul(b).matmul(&a.narrow(0, 0, 2)).outer(a);
    x [2, 2, 3], w [4, 3], b [4] => x.linear(w, Some(b));
    x [3, 2, 2, 2], w [2], b [2] => x.batch_norm(None, Some(w), Some(b), training());
    x [3, 2], w [2], b [2] => evaluated_norm(x, w, b);
    x [2, 2, 3], w [3], b [3] => x.layer_norm(3, Some(w), Some(b), 0.1) + x.rms_norm(3, Some(w), 0.1);
    x [2, 4, 3], w [4], b [4] => x.group_norm(2, Some(w), Some(b), 0.1) + x.instance_norm(Some(w), None, 0.1);
    w [4, 2], s [2, 3] => w.embedding_bag(&classes(4, &[2, 3]), BagMode::Sum, Some(s), None).square();
    q [1, 2, 3, 2], k [1, 1, 4, 2], v [4, 3] => q.scaled_dot_product_attention(k, v, AttentionOptions::new().causal());
    q [2, 3, 2], k [2, 4, 2], m [3, 4] => q.scaled_dot_product_attention(k, k, AttentionOptions::new().mask(m));
    x [2, 2, 4, 3], w [3, 2, 2, 3], b [3] => x.conv2d(w, Some(b), ConvOptions::new().padding(1));
    x [1, 4, 5, 4], w [2, 2, 2, 2] => x.conv2d(w, None, ConvOptions::new().stride((2, 1)).dilation((1, 2)).groups(2));
    x [2, 3, 4], w [4, 1, 2, 3] => x.conv2d(w, None, ConvOptions::new().same_padding().groups(2));
    x [2, 2, 4, 5] => x.max_pool2d(2).square();
    x [2, 5, 4] => x.max_pool2d(Window::new(3).stride(2).padding(1).dilation((2, 1)).ceil_mode(true)).square();
    x [1, 2, 5, 4] => x.avg_pool2d(Window::new(3).stride(2).padding(1).ceil_mode(true)).square();
    x [1, 2, 5, 4] => x.avg_pool2d(Window::new((3, 2)).stride(1).padding(1).count_include_pad(false));
    x [1, 2, 5, 3] => x.adaptive_avg_pool2d((3, 4)) * x.adaptive_max_pool2d((3, 4)) * x.adaptive_avg_pool2d(1);
    x [2, 3, 4] => x.softmax(1) + x.softmax(-1) + x.permute([1, 2, 0]).softmax(2).permute([2, 0, 1]);
    x [2, 3, 4] => x.log_softmax(0) + x.log_softmax(-1);
    x [4, 3] => x.index_select(0, &[3, 0, 3]).index_select(1, &[2, 2]).square();
    x [4, 3] => x.gather(1, &classes(3, &[3, 5])).square();
    x [4, 3], v [3, 3] => x.index_add(0, &[3, 0, 3], v).square();
    x [4, 3], v [3, 5] => x.scatter_add(1, &classes(2, &[3, 4]), v).square();
    x [2, 3], v [2, 4] => x.scatter(1, &classes(2, &[2, 4]), v).square();
    x [4, 3] => cross_entropy(x, &classes(3, &[4]));
    x [3] => cross_entropy(x, &classes(3, &[]));
    x [2, 3, 2], w [3] => {
        let loss = CrossEntropyLoss::new().weight(positive(w)).ignore_index(1).label_smoothing(0.2);
        loss.forward(x, &classes(3, &[2, 2]))
    };
    x [4, 3] => CrossEntropyLoss::new().ignore_index(1).reduction(Reduction::None).forward(x, &classes(3, &[4]));
    x [2, 3, 2], p [2, 3, 2] => CrossEntropyLoss::new().label_smoothing(0.1).forward(x, &p.softmax(1));
    x [2, 3], y [3] => mse_loss(x, y) + MseLoss::new().reduction(Reduction::None).forward(x, y);
};

/// Sizes that cross the kernels' vector, block and thread thresholds, and tensors without elements.
const LARGE: &[Case] = cases! {
    x [6, 19, 13, 12], w [22, 19, 3, 3], b [22] => x.conv2d(w, Some(b), ConvOptions::new().padding(1));
    x [4, 1, 20, 20], w [16, 1, 5, 5] => x.conv2d(w, None, ConvOptions::new().stride(2).padding(2));
    x [3, 24, 9, 9], w [24, 1, 3, 3] => x.conv2d(w, None, ConvOptions::new().same_padding().groups(24));
    x [3, 20, 8, 8], w [36, 20, 1, 1] => x.conv2d(w, None, ConvOptions::new());
    x [6, 37, 14, 15] => x.max_pool2d(2) + x.avg_pool2d(2);
    x [6, 37, 14, 15] => x.max_pool2d(Window::new(3).stride(2).padding(1)) + x.adaptive_avg_pool2d((7, 8));
    x [2, 130, 70] => x.avg_pool2d((65, 70));
    x [700, 37] => x.softmax(1) + x.log_softmax(0);
    x [30, 2500] => cross_entropy(x, &classes(2500, &[30])) * 30;
    x [50, 300] => x.index_select(0, &classes(50, &[400]));
    x [8, 20, 15, 15], w [20], b [20] => x.batch_norm(None, Some(w), Some(b), training());
    x [0, 2, 4, 4], w [3, 2, 3, 3], b [3] => x.conv2d(w, Some(b), ConvOptions::new());
    x [0, 2, 4, 4] => x.max_pool2d(2) + x.avg_pool2d(2);
    x [1, 2, 4, 4] => x.adaptive_max_pool2d((0, 2)) + x.adaptive_avg_pool2d((0, 2));
    x [2, 0] => x.softmax(0) + x.log_softmax(1);
    x [0, 3] => CrossEntropyLoss::new().reduction(Reduction::Sum).forward(x, &classes(3, &[0]));
};

impl Case {
    /// The inputs, followed by a weight for each element of the result.
    fn point(&self) -> Vec<Tensor> {
        let mut point: Vec<_> = self.shapes.iter().zip(1..).map(|(shape, seed)| seeded(shape, seed)).collect();
        point.push(seeded((self.op)(&point).shape(), 0));
        point
    }

    /// The weighted sum of the result. With the weights among the variables, its second derivative also covers how the
    /// first depends on the incoming gradient.
    fn total(&self, point: &[Tensor]) -> Tensor {
        let (weights, inputs) = point.split_last().unwrap();
        ((self.op)(inputs) * weights).sum()
    }

    /// The slope of the total in a fixed direction, at a point whose tensors are tracked.
    fn slope(&self, point: &[Tensor]) -> Tensor {
        let slopes = Backward::new(&self.total(point)).create_graph(true).grad(point);
        let along = |(slope, seed): (&Tensor, u64)| (slope * seeded(slope.shape(), seed).cast(slope.dtype())).sum();
        slopes.iter().zip(100..).map(along).reduce(|a, b| a + b).unwrap()
    }
}

fn tracked(point: &[Tensor]) -> Vec<Tensor> {
    point.iter().map(Tensor::with_grad).collect()
}

/// Compares the gradient of `f` with central differences in each element of each variable.
fn check_gradient(name: &str, point: &[Tensor], f: impl Fn(&[Tensor]) -> Tensor) {
    const STEP: f64 = 1e-6;
    let variables = tracked(point);
    for (index, got) in grad(&f(&variables), &variables).iter().enumerate() {
        let moved = |element: usize, by: f64| {
            let (mut point, mut elements) = (point.to_vec(), values(&point[index]));
            elements[element] += by;
            point[index] = Tensor::from_vec(elements, got.shape());
            f(&tracked(&point)).item()
        };
        let slope = |element| (moved(element, STEP) - moved(element, -STEP)) / (2.0 * STEP);
        assert_close(got, &Vec::from_iter((0..got.numel()).map(slope)), 1e-6, (name, "variable", index));
    }
}

#[test]
fn first_derivatives_match_finite_differences() {
    for case in SMALL {
        check_gradient(case.name, &case.point(), |point| case.total(point));
    }
}

#[test]
fn second_derivatives_match_finite_differences() {
    for case in SMALL {
        check_gradient(case.name, &case.point(), |point| case.slope(point));
    }
}

/// Differentiates `f` for each case in `dtype`, and in `f64` on the same numbers. The gradient of a total's weights is
/// the op's result, so that is compared too. The tolerance is a share of the largest element.
fn check_against_f64(cases: &[Case], f: fn(&Case, &[Tensor]) -> Tensor, dtype: DType, tolerance: f64) {
    for case in cases {
        let gradients = |wide: DType| {
            let point = tracked(&Vec::from_iter(case.point().iter().map(|x| x.cast(dtype).cast(wide))));
            grad(&f(case, &point), &point)
        };
        for (index, (got, want)) in gradients(dtype).iter().zip(gradients(DType::F64)).enumerate() {
            assert_eq!((got.dtype(), got.shape()), (dtype, want.shape()), "{}", case.name);
            let scale = values(&want).into_iter().fold(1.0, |scale, x| x.abs().max(scale));
            assert_close(
                &(got.cast(DType::F64) / scale),
                &values(&(want / scale)),
                tolerance,
                (case.name, dtype, index),
            );
        }
    }
}

#[test]
fn f32_kernels_match_the_f64_decompositions() {
    check_against_f64(SMALL, Case::total, DType::F32, 3e-6);
    check_against_f64(SMALL, Case::slope, DType::F32, 3e-6);
    check_against_f64(LARGE, Case::total, DType::F32, 3e-6);
}

#[test]
fn sixteen_bit_floats_match_f64_to_their_precision() {
    for f in [Case::total, Case::slope] {
        check_against_f64(SMALL, f, DType::F16, 5e-3);
        check_against_f64(SMALL, f, DType::BF16, 4e-2);
    }
}
