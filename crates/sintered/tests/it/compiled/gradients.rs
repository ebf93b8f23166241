//! The results of a compiled function stand in the autograd graph as eager ones do.

use std::sync::Arc;

use sintered::prelude::*;
use sintered::{custom_grad, detect_anomaly, enable_grad};

use crate::checks::{assert_near, assert_refused, values};

/// Runs `check` on `f` itself, and then on `f` compiled.
pub fn eager_and_compiled<I: Tensors, O: Tensors>(f: impl Fn(&I) -> O + Send + Sync, check: impl Fn(&dyn Fn(&I) -> O)) {
    check(&f);
    let compiled = compile(&f);
    (0..3).for_each(|_| check(&|input| compiled.call(input)));
}

#[test]
fn an_unused_result_takes_no_part_in_the_backward_pass() {
    let (w, other) = (Param::new(Tensor::new([0.0f32, 4.0])), Param::new(Tensor::ones([2])));
    let f = |(): &()| (3.0 * w.tensor(), w.tensor().sqrt() * other.tensor());
    eager_and_compiled(f, |f| {
        w.zero_grad();
        other.zero_grad();
        f(&()).0.sum().backward();
        assert_eq!(values(&w.grad().unwrap()), [3.0, 3.0]);
        assert!(other.grad().is_none());

        w.zero_grad();
        f(&()).1.sum().backward();
        assert_eq!(values(&w.grad().unwrap()), [f64::INFINITY, 0.25]);
        assert_eq!(values(&other.grad().unwrap()), [0.0, 2.0]);
    });
}

#[test]
fn an_unused_result_of_a_formula_takes_no_part_either() {
    let both = Formula::new("both", |[w, other]| [3.0 * w, w.sqrt() * other]);
    let (w, other) = (Param::new(Tensor::new([0.0f32, 4.0])), Param::new(Tensor::ones([2])));
    eager_and_compiled(
        |(): &()| both.apply_all(&[&w.tensor(), &other.tensor()]),
        |f| {
            w.zero_grad();
            f(&())[0].sum().backward();
            assert_eq!(values(&w.grad().unwrap()), [3.0, 3.0]);
            assert!(other.grad().is_none());
        },
    );
}

#[test]
fn one_result_can_be_differentiated_with_respect_to_another() {
    let w = Param::new(Tensor::new([1.0f32, 2.0]));
    let f = |x: &Tensor| {
        let features = x * w.tensor();
        (features.square().sum(), features.clone(), features)
    };
    eager_and_compiled(f, |f| {
        let (score, features, again) = f(&Tensor::full([2], 3.0));
        let slopes = grad(&(score + again.sum()), &[&features, &w.tensor()]);
        assert_eq!([values(&slopes[0]), values(&slopes[1])], [[7.0, 13.0], [21.0, 39.0]]);
    });
}

#[test]
fn a_result_can_be_an_argument_a_parameter_or_a_new_starting_point() {
    let w = Param::new(Tensor::full([2], 3.0));
    let f = |x: &Tensor| {
        let start = x.detach().with_grad();
        [(x * w.tensor() * start.square()).sum(), x.clone(), w.tensor(), start]
    };
    eager_and_compiled(f, |f| {
        let [y, inputs @ ..] = f(&Tensor::full([2], 2.0).with_grad());
        let slopes: Vec<_> = grad(&y, &inputs).iter().map(values).collect();
        assert_eq!(slopes, [[12.0; 2], [8.0; 2], [24.0; 2]]);
    });
}

#[test]
fn a_gradient_taken_inside_follows_how_the_arguments_were_computed() {
    let w = Param::new(Tensor::new(2.0f32));
    eager_and_compiled(
        |z: &Tensor| grad(&(z * w.tensor()), &[&w]).remove(0),
        |f| {
            let arguments = [Tensor::new(6.0f32).with_grad(), w.tensor() * 3.0, w.tensor()];
            assert_eq!(arguments.each_ref().map(|z| f(z).item()), [6.0, 12.0, 4.0]);
        },
    );
    eager_and_compiled(
        |[x, y]: &[Tensor; 2]| grad(&(x * y), &[x]).remove(0),
        |f| {
            let x = Tensor::new(2.0f32).with_grad();
            assert_eq!(f(&[x.clone(), x.square()]).item(), 12.0);
            assert_eq!(f(&[x.clone(), x.square().detach()]).item(), 4.0);
        },
    );
    eager_and_compiled(
        |p: &Tensor| grad(&w.tensor().square(), &[p]).remove(0),
        |f| assert_eq!(f(&w.tensor()).item(), 4.0),
    );
}

#[test]
fn the_gradient_of_a_narrow_tensor_that_is_used_many_times_keeps_growing() {
    let w = Param::new(Tensor::ones([2]).cast(DType::BF16));
    let slope = |x: &Tensor| {
        let uses: Vec<Tensor> = (0..600).map(|_| w.tensor() * x).collect();
        grad(&Tensor::stack(&uses.iter().collect::<Vec<_>>(), 0).sum(), &[&w]).remove(0)
    };
    eager_and_compiled(slope, |slope| {
        let slope = slope(&Tensor::ones([2]).cast(DType::BF16));
        assert_eq!((slope.dtype(), values(&slope)), (DType::BF16, vec![600.0; 2]));
    });
}

#[test]
fn a_function_that_turns_recording_on_is_tracked_inside_no_grad() {
    let w = Param::new(Tensor::full([1], 3.0));
    eager_and_compiled(
        |(): &()| enable_grad(|| w.tensor().square()),
        |f| assert_eq!(grad(&(no_grad(|| f(&())) + w.tensor()), &[&w])[0].item(), 7.0),
    );
}

#[test]
fn a_result_whose_graph_the_function_has_freed_refuses_another_backward_pass() {
    let w = Param::new(Tensor::full([1], 3.0));
    let step = |(): &()| {
        let hidden = w.tensor().exp();
        let loss = hidden.square().sum();
        loss.backward();
        (loss, hidden)
    };
    eager_and_compiled(step, |step| {
        let ((loss, hidden), (_, later)) = (step(&()), step(&()));
        assert_refused(&["freed"], || (&loss + w.tensor().sum()).backward());
        assert_refused(&["freed"], || grad(&loss, &[&w]));
        assert_refused(&["freed"], || grad(&loss, &[&hidden]));
        let slopes = grad(&(&hidden * 2.0), &[&hidden, &later]);
        assert_eq!([slopes[0].item(), slopes[1].item()], [2.0, 0.0]);
    });
}

#[test]
fn a_result_without_a_derivative_matters_only_if_it_is_used() {
    let f = |x: &Tensor| {
        let opaque = custom_grad("opaque", &[x], |x| vec![x[0].clone()], |_| vec![]).remove(0);
        (x.exp().square(), opaque)
    };
    eager_and_compiled(f, |f| {
        let x = Tensor::zeros([1]).with_grad();
        assert_eq!(grad(&f(&x).0, &[&x])[0].item(), 2.0);
        assert_refused(&["opaque", "0 gradients"], || grad(&f(&x).1, &[&x]));
    });
}

#[test]
fn a_table_keeps_its_gradient_as_rows_through_a_compiled_function() {
    let train = |compiled: bool| {
        manual_seed(0);
        let table = Embedding::new(4, 2).sparse_grad(true);
        let opt = Adam::new(table.parameters(), 0.1);
        let forward = |ids: &Tensor| table.forward(ids).square().sum();
        let function = compile(forward);
        for id in [0i64, 1, 2] {
            opt.zero_grad();
            let ids = Tensor::new([id]);
            if compiled { function.call(&ids) } else { forward(&ids) }.backward();
            opt.step();
        }
        table.weight().tensor()
    };
    assert_near(&train(true), &values(&train(false)));
}

#[test]
fn a_derivative_reads_state_as_it_is_in_the_backward_pass() {
    let strength = Arc::new(Hyper::new(0.0));
    let reverse = |x: &Tensor| {
        let strength = strength.clone();
        custom_grad("reverse", &[x], |x| vec![x[0].clone()], move |at| vec![Some(-at.grad(0) * &*strength)]).remove(0)
    };
    eager_and_compiled(reverse, |reverse| {
        let x = Tensor::ones([1]).with_grad();
        strength.set(0.0);
        let y = reverse(&x);
        strength.set(0.5);
        assert_eq!(grad(&y, &[&x])[0].item(), -0.5);
    });
}

#[test]
fn the_anomaly_watch_looks_into_a_compiled_function() {
    eager_and_compiled(
        |x: &Tensor| x.sqrt().gt(0.0),
        |f| assert_refused(&["sqrt", "NaN"], || detect_anomaly(|| f(&Tensor::full([2], -1.0)))),
    );
}

#[test]
fn a_gradient_can_be_differentiated_only_if_its_graph_was_made() {
    let curvature = |create_graph: bool, f: fn(&Tensor) -> Tensor| {
        move |t: &Tensor| {
            let t = t.with_grad();
            grad(&Backward::new(&f(&t)).create_graph(create_graph).grad(&[&t])[0], &[&t]).remove(0)
        }
    };
    let t = Tensor::new([0.5f32]);
    eager_and_compiled(curvature(false, Tensor::tanh), |f| assert_refused(&["create_graph"], || f(&t)));
    eager_and_compiled(curvature(true, Tensor::tanh), |f| assert_near(&f(&t), &[-0.726862]));
    eager_and_compiled(curvature(true, |t| t * 2.0), |f| assert_near(&f(&t), &[0.0]));

    let w = Param::new(t.clone());
    assert_refused(&["create_graph", "`grad`"], || Backward::new(&w.tensor().tanh()).create_graph(true).accumulate());
}

#[test]
fn with_grad_keeps_a_tracked_tensor_connected() {
    let encoder = Linear::new(2, 1);
    let step = |x: &Tensor| {
        encoder.zero_grad();
        let code = encoder.forward(x).with_grad();
        let slope = Backward::new(&(&code * 5.0)).retain_graph(true).grad(&[&code]).remove(0);
        code.sum().backward();
        slope
    };
    eager_and_compiled(step, |step| {
        assert_eq!(step(&Tensor::new([[3.0f32, 4.0]])).item(), 5.0);
        assert_eq!(values(&encoder.weight().grad().unwrap()), [3.0, 4.0]);
    });
}
