//! A call that fails changes nothing.

use sintered::ErrorKind;
use sintered::prelude::*;

use crate::checks::{assert_refused, values};

#[test]
fn a_bad_label_leaves_weights_statistics_gradients_and_randomness_as_they_were() {
    let run = |with_failure: bool| {
        manual_seed(0);
        let model = Sequential::new().then(Linear::new(4, 3)).then(BatchNorm1d::new(3)).then(Dropout::new(0.2));
        let opt = Adam::new(model.parameters(), 0.1);
        let step = compile(|(x, y): &(Tensor, Tensor)| {
            let loss = cross_entropy(&model.forward(x), y);
            opt.zero_grad();
            loss.backward();
            opt.step();
        });
        let (x, y) = (Tensor::randn([3, 4]), Tensor::arange(3));
        step.call(&(x.clone(), y.clone()));
        if with_failure {
            let error = step.try_call(&(&x * 2.0, &y + 1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Value);
            assert!(error.to_string().contains("index 3 is out of range for size 3"), "{error}");
        }
        let gradients: Vec<_> =
            model.named_parameters().iter().map(|(_, param)| values(&param.grad().unwrap())).collect();
        step.call(&(x, y));
        (gradients, (&model, &opt).state_dict().values().map(values).collect::<Vec<_>>())
    };
    assert_eq!(run(true), run(false));
}

#[test]
fn a_write_that_a_check_depends_on_is_staged() {
    let (position, table) = (Buffer::new(Tensor::new([0i64])), Tensor::arange(2.0));
    let next = compile(|(): &()| {
        position.set(position.tensor() + 1);
        table.index_select(0, &position.tensor())
    });
    assert_eq!(next.call(&()).item(), 1.0);
    assert!(next.try_call(&()).is_err());
    assert_eq!(position.tensor().item(), 1.0);
}

#[test]
fn a_check_runs_even_if_nothing_uses_its_result() {
    let f = compile(|ids: &Tensor| drop(Tensor::ones([2]).index_select(0, ids)));
    assert!(f.try_call(&Tensor::new([1i64, 0])).is_ok() && f.try_call(&Tensor::new([1i64, 2])).is_err());
}

#[test]
fn a_panic_while_tracing_leaves_the_thread_and_the_state_usable() {
    let count = Buffer::new(Tensor::zeros([2]));
    let add = compile(|x: &Tensor| {
        count.set(count.tensor() + 1.0);
        count.set(count.tensor() + x);
    });
    assert_refused(&["add", "[2]", "[3]"], || add.call(&Tensor::ones([3])));
    add.call(&Tensor::ones([2]));
    assert_eq!(values(&(count.tensor() + 1.0)), [3.0; 2]);
}
