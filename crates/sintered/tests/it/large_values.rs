//! Values far larger than the rest spoil nothing that does not depend on them.

use sintered::prelude::*;

use crate::checks::{assert_close, seeded, values};

/// What `f` gives eagerly, and compiled.
fn both_ways(inputs: &[Tensor], f: impl Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync) -> [Vec<Tensor>; 2] {
    let tracked = |inputs: &Vec<Tensor>| f(&inputs.iter().map(|x| x.detach().with_grad()).collect::<Vec<_>>());
    [tracked(&inputs.to_vec()), compile(tracked).call(&inputs.to_vec())]
}

fn noise(shape: &[usize], seed: u64) -> Tensor {
    seeded(shape, seed).cast(DType::F32)
}

/// `x` with the element at `place` replaced.
fn with_element(x: &Tensor, place: [i64; 4], value: f64) -> Tensor {
    x.index_put(&place.map(Tensor::new), &x.new_full((), value), false)
}

#[test]
fn attention_weights_sum_to_one_in_the_gradient_at_any_scale() {
    for (queries, keys) in [(1, 6), (2, 300), (3, 6), (4, 6), (193, 40), (195, 200)] {
        for (scale, options) in [(300.0, AttentionOptions::new()), (3e4, AttentionOptions::new().causal())] {
            let [q, k] = [(queries, 1), (keys, 2)].map(|(len, seed)| noise(&[1, 2, len, 32], seed) * scale);
            let sums = both_ways(&[q, k, noise(&[1, 2, keys, 32], 3)], |x| {
                let loss = x[0].scaled_dot_product_attention(&x[1], &x[2], options.clone()).mean();
                vec![grad(&loss, &[&x[2]])[0].sum()]
            });
            sums.iter().for_each(|sum| assert_close(&sum[0], &[1.0], 1e-5, (queries, keys, scale)));
        }
    }
}

#[test]
fn shares_of_a_row_sum_to_one_in_the_gradient_at_any_scale() {
    type Shares = fn(&Tensor) -> Tensor;
    let cases: [(&str, Shares); 4] = [
        ("max", |x| x.max_axis(1).sum()),
        ("logsumexp", |x| x.logsumexp_axis(1).sum()),
        ("log_softmax", |x| (x - x.log_softmax(1)).mean_axis(1).sum()),
        ("cross_entropy", |x| cross_entropy(x, &Tensor::new([0i64; 8])) * 8.0 + x.select(1, 0).sum()),
    ];
    for ((name, shares), scale) in cases.into_iter().flat_map(|case| [300.0, 3e9].map(|scale| (case, scale))) {
        let inputs = [noise(&[8, 70], 1) * scale, noise(&[8, 70], 2), noise(&[70], 3) * scale];
        // A plan may round this product and sum once in one kernel, and twice in another.
        let sums = both_ways(&inputs, |x| {
            let product = &x[0] * &x[1];
            let loss = shares(&(&product + &x[2]));
            let gradients = grad(&loss, &[&x[2], &x[0], &x[1]]);
            [vec![gradients[0].sum() / 8.0, product.detach()], gradients].concat()
        });
        sums.iter().for_each(|sum| assert_close(&sum[0], &[1.0], 1e-5, (name, scale)));
    }
}

/// The result of a padded 3x3 convolution, and the gradients of its images and filters, from the images, the filters
/// and the gradient of the result.
fn convolve(inputs: &[Tensor], stride: usize) -> Vec<Tensor> {
    let y = inputs[0].conv2d(&inputs[1], None, ConvOptions::new().padding(1).stride(stride));
    let gradients = Backward::weighted([(&y, &inputs[2].detach())]).grad(&[&inputs[0], &inputs[1]]);
    [vec![y.detach()], gradients].concat()
}

/// Checks that whatever does not depend on the element at `place` of one input stays put when that is an outlier.
#[track_caller]
fn assert_outlier_is_contained(inputs: [Tensor; 3], stride: usize, input: usize, place: [i64; 4]) {
    let run = |value: f64, dtype| {
        let mut inputs = inputs.clone().map(|x| x.cast(dtype));
        inputs[input] = with_element(&inputs[input], place, value);
        both_ways(&inputs, |inputs| convolve(inputs, stride))
    };
    let [[plain, _], [probed, _]] = [0.0, 1.0].map(|value| run(value, DType::F64));
    for outlier in [-9999.0, 1e7, 1e30] {
        for (form, got) in run(outlier, DType::F32).iter().flat_map(|forms| forms.iter().enumerate()) {
            let unaffected = plain[form].eq(&probed[form]);
            let moved = unaffected.where_cond((got.cast(DType::F64) - &plain[form]).abs(), 0.0).max().item();
            let typical = values(&plain[form].std())[0].max(1.0);
            assert!(moved < 1e-4 * typical, "form {form} moved by {moved}: {outlier} at {place:?} of input {input}");
        }
    }
}

/// Images, filters and a gradient that are large enough for Winograd's method.
fn convolution_inputs(stride: usize) -> [Tensor; 3] {
    let side = 16 / stride;
    [noise(&[4, 64, 16, 16], 1), noise(&[64, 64, 3, 3], 2) / 24.0, noise(&[4, 64, side, side], 3)]
}

#[test]
fn an_outlying_pixel_moves_only_the_results_of_a_convolution_that_see_it() {
    for stride in [1, 2] {
        assert_outlier_is_contained(convolution_inputs(stride), stride, 0, [1, 5, 6, 5]);
    }
    assert_outlier_is_contained(convolution_inputs(1), 1, 0, [0, 63, 0, 15]);
}

#[test]
fn an_outlying_gradient_or_weight_moves_only_the_results_of_a_convolution_that_see_it() {
    for stride in [1, 2] {
        let [images, filters, gradient] = convolution_inputs(stride);
        let inputs = [images.relu(), filters, gradient];
        assert_outlier_is_contained(inputs.clone(), stride, 2, [3, 7, 5, 6]);
        assert_outlier_is_contained(inputs, stride, 1, [9, 2, 0, 0]);
    }
}

#[test]
fn an_outlying_pixel_that_the_loss_ignores_leaves_the_weight_gradient_alone() {
    let [images, filters, gradient] = convolution_inputs(1);
    let is_near = |centre: i64| (Tensor::arange(16) - centre).abs().le(1);
    let masked = gradient.masked_fill(is_near(6).unsqueeze(1).logical_and(is_near(5)), 0.0);
    for gradient in [masked, gradient.relu()] {
        assert_outlier_is_contained([images.clone(), filters.clone(), gradient], 1, 0, [1, 5, 6, 5]);
    }
}
