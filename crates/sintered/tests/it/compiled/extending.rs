//! A user's own derivatives, kernels and rewrites, and recomputation, in both modes.

use sintered::prelude::*;
use sintered::{CpuInput, CpuOutput, CustomOp, Error, GradContext, Result, Rewrite, TensorType, custom_grad};

use crate::checks::{assert_near, assert_refused, values};

/// Runs `f` eagerly and compiled, asserts that the results agree, and gives them.
fn both(x: &Tensor, f: impl Fn(&Tensor) -> Vec<Tensor> + Send + Sync) -> Vec<Vec<f64>> {
    let eager: Vec<_> = f(x).iter().map(values).collect();
    compile(f).call(x).iter().zip(&eager).for_each(|(got, want)| assert_near(got, want));
    eager
}

/// A running sum that refuses NaN.
struct RunningSum {
    differentiable: bool,
}

impl CustomOp for RunningSum {
    fn name(&self) -> &'static str {
        "running \"sum\""
    }

    fn output_types(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>> {
        if inputs[0].shape().len() == 1 { Ok(inputs.into()) } else { Err(Error::other("needs a vector")) }
    }

    fn run_cpu(&self, inputs: &[CpuInput], outputs: &mut [CpuOutput]) -> Result<()> {
        let mut sum = 0.0;
        for (x, y) in inputs[0].data::<f32>()?.iter().zip(outputs[0].data_mut::<f32>()?) {
            sum += x;
            *y = sum;
        }
        if sum.is_nan() { Err(Error::other(std::fmt::Error)) } else { Ok(()) }
    }

    fn backward(&self, context: &GradContext) -> Result<Vec<Option<Tensor>>> {
        let g = context.grad(0);
        let before = Self { differentiable: true }.apply(&[g])?.remove(0) - g;
        if self.differentiable { Ok(vec![Some(g.sum() - before)]) } else { Err(Error::other("not differentiable")) }
    }
}

fn running_sum(x: &Tensor) -> Tensor {
    RunningSum { differentiable: true }.apply(&[x]).unwrap().remove(0)
}

#[test]
fn a_custom_op_runs_and_differentiates_on_strided_input() {
    let results = both(&Tensor::arange(6.0).reshape([3, 2]), |x| {
        let x = x.select(1, 1).with_grad();
        let y = running_sum(&x);
        vec![grad(&y.square().sum(), &[&x]).remove(0), y]
    });
    assert_eq!(results, [[28.0, 26.0, 18.0], [1.0, 4.0, 9.0]]);
}

#[test]
fn a_custom_op_can_fail_with_its_own_error_and_changes_nothing() {
    let total = Buffer::new(Tensor::zeros([2]));
    let f = compile(|x: &Tensor| {
        total.set(total.tensor() + 1.0);
        running_sum(x)
    });
    let error = f.try_call(&Tensor::full([2], f64::NAN)).unwrap_err();
    assert!(error.downcast_ref::<std::fmt::Error>().is_some() && error.to_string().starts_with("running \"sum\": "));
    assert_eq!(values(&total.tensor()), [0.0; 2]);
    assert_refused(&["running", "needs a vector"], || running_sum(&Tensor::ones([2, 2])));
    assert!(f.explain(&Tensor::ones([2])).unwrap().traced_dot().contains(r#"label="running \"sum\"""#));
}

#[test]
fn a_missing_derivative_is_an_error_only_when_it_is_needed() {
    let w = Param::new(Tensor::ones([2]));
    let f = |x: &Tensor| RunningSum { differentiable: false }.apply(&[&(x * w.tensor())]).unwrap()[0].sum();
    for y in [f(&Tensor::ones([2])), compile(f).call(&Tensor::ones([2]))] {
        assert_eq!(y.item(), 3.0);
        assert_refused(&["not differentiable"], || y.backward());
    }
}

#[test]
fn a_custom_derivative_is_used_checked_and_differentiated_again() {
    let cube = |x: &Tensor| {
        custom_grad("cube", &[x], |x| vec![x[0].pow(3)], |at| vec![Some(at.grad(0) * at.output(0) / at.input(0) * 3.0)])
            .remove(0)
    };
    let results = both(&Tensor::new([1.0f32, 2.0]), |x| {
        let x = x.with_grad();
        let slope = Backward::new(&cube(&x).sum()).create_graph(true).grad(&[&x]).remove(0);
        vec![grad(&slope.sum(), &[&x]).remove(0), slope]
    });
    assert_eq!(results, [[6.0, 12.0], [3.0, 12.0]]);

    let x = Tensor::ones([2]).with_grad();
    let y = custom_grad("wrong", &[&x], |x| x.to_vec(), |at| vec![Some(at.grad(0).sum())]).remove(0);
    assert_refused(&["wrong", "gradient of input 0"], || grad(&y.sum(), &[&x]));
}

#[test]
fn a_rewrite_applies_at_any_size_but_only_where_it_matches_exactly() {
    // Deliberately false, so that the results show where it was applied.
    let rewrite =
        || Rewrite::new([&Tensor::zeros([2, 2])], |[x]| (x.t() * 2.0).sum_axis(0), |[x]| x.sum_axis(1) * 100.0);
    let f = |x: &Tensor| [(x.t() * 2.0).sum_axis(0) + 1.0, (x.t() * 3.0).sum_axis(0), (x.t() * 2.0).sum_axis(1)];
    let results = compile(f).rewrite(rewrite()).call(&Tensor::ones([1, 3]));
    assert_eq!(results.each_ref().map(values), [vec![301.0], vec![9.0], vec![2.0; 3]]);

    let misfit = Rewrite::new([&Tensor::zeros([2])], |[x]| x.exp(), |[x]| x.sum());
    let error = compile(|x: &Tensor| x.exp()).rewrite(misfit).try_call(&Tensor::ones([3])).unwrap_err();
    assert!(error.to_string().contains("the replacement gives"), "{error}");
}

#[test]
fn a_checkpoint_changes_no_bit_of_results_gradients_state_or_randomness() {
    let run = |recompute: bool| {
        manual_seed(0);
        let block =
            Sequential::new().then(Linear::new(6, 6)).then(BatchNorm1d::new(6)).then(Tanh).then(Dropout::new(0.3));
        let x = Tensor::randn([5, 6]).with_grad();
        let twice = || block.forward(&if recompute { checkpoint(|| block.forward(&x)) } else { block.forward(&x) });
        let loss = if recompute { checkpoint(twice) } else { twice() }.square().sum();
        let slope = Backward::new(&loss).create_graph(true).grad(&[&x]).remove(0);
        (slope.square().sum() + &loss).backward();
        let gradients = block.named_parameters().into_iter().filter_map(|(_, param)| param.grad());
        gradients
            .chain(block.state_dict().into_values())
            .chain([loss, slope, Tensor::rand(2)])
            .map(|x| values(&x))
            .collect::<Vec<_>>()
    };
    assert_eq!(run(true), run(false));
}
