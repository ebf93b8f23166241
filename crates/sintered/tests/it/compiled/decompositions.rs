//! The explanation of a compiled function says which ops were decomposed, and why.

use sintered::BatchNormOptions;
use sintered::prelude::*;

fn reasons(f: impl Fn(&Tensor) -> Tensor + Send + Sync, x: Tensor) -> Vec<(&'static str, &'static str)> {
    compile(f).explain(&x).unwrap().decomposition_reasons().to_vec()
}

fn self_attention(x: &Tensor) -> Tensor {
    x.scaled_dot_product_attention(x, x, AttentionOptions::new())
}

#[test]
fn an_op_with_a_kernel_is_not_listed() {
    assert_eq!(reasons(self_attention, Tensor::ones([1, 2, 5, 8])), []);
    // Widening its input gives it a kernel.
    assert_eq!(reasons(|x| x.softmax(1), Tensor::ones([3, 4]).cast(DType::BF16)), []);
}

#[test]
fn each_refusal_of_the_cpu_gives_its_own_reason() {
    let doubles = Tensor::ones([1, 2, 5, 8]).cast(DType::F64);
    assert_eq!(reasons(|x| x.layer_norm(8, None, None, 1e-5), doubles), [("norm", "the CPU kernel takes only f32")]);
    let wide_heads = Tensor::ones([1, 1, 2, 2049]);
    assert_eq!(reasons(self_attention, wide_heads), [("attention", "a head has more than 2048 features")]);
    assert_eq!(reasons(self_attention, Tensor::ones([0, 2, 5, 8])), [("attention", "a tensor is empty")]);

    let batch_norm = |x: &Tensor| x.batch_norm(None, None, None, BatchNormOptions::new().training(true));
    let [("norm", reason)] = reasons(batch_norm, Tensor::ones([4, 3, 2, 2]))[..] else { panic!("one norm") };
    assert!(reason.contains("only rows"), "{reason}");
    let [("avg_pool", reason)] = reasons(|x| x.avg_pool2d(65), Tensor::ones([1, 1, 65, 65]))[..] else {
        panic!("one pool")
    };
    assert!(reason.contains("4096 terms"), "{reason}");
}

#[test]
fn an_op_that_is_differentiated_through_its_parts_says_so() {
    let bias = Param::new(Tensor::zeros([5, 5]));
    let biased = |x: &Tensor| x.scaled_dot_product_attention(x, x, AttentionOptions::new().mask(&bias.tensor()));
    let [("attention", reason)] = reasons(biased, Tensor::ones([1, 2, 5, 8]))[..] else { panic!("one attention") };
    assert!(reason.contains("a mask that needs a gradient"), "{reason}");
}

#[test]
fn the_displayed_plan_ends_with_a_line_for_each_reason() {
    let f = compile(|[a, b]: &[Tensor; 2]| [self_attention(a), self_attention(b)]);
    let inputs = [Tensor::ones([0, 2, 5, 8]), Tensor::ones([1, 1, 2, 2049])];
    let explanation = f.explain(&inputs).unwrap();
    assert_eq!(explanation.decomposed(), ["attention"]);
    let ending = "\nDecomposed attention: a head has more than 2048 features.\n\
                  Decomposed attention: a tensor is empty.\n";
    assert!(explanation.to_string().ends_with(ending), "{explanation}");
}
