//! The grouped matmul and the mixture of experts, against a loop over the groups and a dense mixture.

use sintered::gradcheck;
use sintered::prelude::*;

#[track_caller]
fn assert_near(got: &Tensor, want: &Tensor, tolerance: f64) {
    assert_eq!(got.shape(), want.shape());
    assert!(got.cast(want.dtype()).allclose(want, tolerance, tolerance), "{got} is not {want}");
}

fn group_by_group(x: &Tensor, w: &Tensor, sizes: &[i64]) -> Tensor {
    let start = |group: usize| sizes[..group].iter().sum::<i64>() as usize;
    let product = |group: usize| x.narrow(0, start(group), sizes[group] as usize).matmul(&w.select(0, group));
    Tensor::cat(&(0..sizes.len()).map(product).collect::<Vec<_>>(), 0)
}

#[test]
fn one_plan_gives_the_results_and_gradients_for_any_sizes() {
    manual_seed(0);
    for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F64, 1e-10)] {
        let [x, w] = [Tensor::randn([21, 19]), Tensor::randn([4, 35, 19])].map(|value| Param::new(value.cast(dtype)));
        let with_gradients = |product: &dyn Fn(&Tensor, &Tensor) -> Tensor| {
            [&x, &w].into_iter().for_each(Param::zero_grad);
            let y = product(&x.tensor(), &w.tensor().t());
            y.sin().sum().backward();
            [y.detach(), x.grad().unwrap(), w.grad().unwrap()]
        };
        let grouped = |sizes: &Tensor| with_gradients(&|x, w| x.grouped_matmul(w, sizes));
        let compiled = compile(grouped);
        for sizes in [[5i64, 5, 5, 6], [0, 21, 0, 0], [0, 0, 0, 21], [7, 0, 13, 1], [1, 1, 1, 18]] {
            let want = with_gradients(&|x, w| group_by_group(x, w, &sizes));
            for got in [grouped(&Tensor::new(sizes)), compiled.call(&Tensor::new(sizes))] {
                got.iter().zip(&want).for_each(|(got, want)| assert_near(got, want, tolerance));
            }
        }
        assert_eq!(compiled.stats().traces(), 1);
    }
}

#[test]
fn first_and_second_derivatives_match_finite_differences() {
    manual_seed(1);
    let [x, w] = [Tensor::randn([5, 2]), Tensor::randn([3, 2, 3])].map(|value| value.cast(DType::F64));
    let product = |inputs: &[Tensor]| inputs[0].grouped_matmul(&inputs[1], &Tensor::new([4i64, 0, 1]));
    gradcheck(product, &[&x, &w]).unwrap();
    let gradients = |inputs: &[Tensor]| {
        let inputs: Vec<_> = inputs.iter().map(|x| if x.requires_grad() { x.clone() } else { x.with_grad() }).collect();
        let gradients = Backward::new(&product(&inputs).sin().sum()).create_graph(true).grad(&[&inputs[0], &inputs[1]]);
        Tensor::cat(&[gradients[0].flatten(), gradients[1].flatten()], 0)
    };
    gradcheck(gradients, &[&x, &w]).unwrap();
}

#[test]
fn a_nan_stays_in_its_group_and_no_rows_give_zero_gradients() {
    for dtype in [DType::F32, DType::F64, DType::BF16] {
        let w = Param::new(Tensor::new([[[f32::NAN]], [[2.0]], [[f32::INFINITY]]]).cast(dtype));
        let y =
            Tensor::new([[f32::NAN], [1.0], [3.0]]).cast(dtype).grouped_matmul(&w.tensor(), &Tensor::new([1, 2, 0]));
        y.sum().backward();
        assert_eq!(y.cast(DType::F32).to_vec::<f32>()[1..], [2.0, 6.0]);
        assert_eq!(w.grad().unwrap().cast(DType::F32).to_vec::<f32>()[1..], [4.0, 0.0]);

        w.zero_grad();
        Tensor::zeros([0, 1]).cast(dtype).grouped_matmul(&w.tensor(), &Tensor::new([0, 0, 0])).sum().backward();
        assert_eq!(w.grad().unwrap().cast(DType::F32).to_vec::<f32>(), [0.0; 3]);
    }
}

#[test]
fn bad_sizes_are_errors_that_name_the_cause() {
    let error = |dtype, sizes: Tensor| {
        let (x, w) = (Tensor::ones([4, 2]).cast(dtype), Tensor::ones([2, 2, 3]).cast(dtype));
        x.try_grouped_matmul(&w, &sizes).unwrap_err().to_string()
    };
    for (dtype, sizes, cause) in [
        (DType::F32, Tensor::new([1i64, 2]), "the group sizes add up to 3, but there are 4 rows"),
        (DType::F32, Tensor::new([i64::MAX, i64::MAX]), "add up to 18446744073709551614"),
        (DType::F32, Tensor::new([5i64, -1]), "that of group 1 is -1"),
        (DType::F32, Tensor::new([4i64]), "there are 2 matrices, but 1 group sizes"),
        (DType::F32, Tensor::new([2.0f32, 2.0]), "must be integers, not f32"),
        (DType::F64, Tensor::new([1i64, 2]), "the group sizes add up to 3, but there are 4 rows"),
    ] {
        let message = error(dtype, sizes);
        assert!(message.starts_with("grouped_matmul") && message.contains(cause), "{message}");
    }
    let of_no_rows = Tensor::ones([0, 2]).try_grouped_matmul(&Tensor::ones([2, 2, 1]), &Tensor::new([5i64, -1]));
    assert!(of_no_rows.unwrap_err().to_string().contains("but one is 5"));
}

/// Every expert on every token, with weights of zero for those that were not chosen.
fn dense_mixture(layer: &MixtureOfExperts, x: &Tensor, top_k: usize) -> (Tensor, Tensor) {
    let parameters = layer.named_parameters();
    let [router, gate_up, down] = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
        .map(|name| parameters.iter().find(|(own, _)| *own == name).unwrap().1.tensor());
    let tokens = x.flatten_axes(0, 1);
    let p = tokens.linear(&router, None).softmax(-1);
    let is_chosen = p.ge(p.topk(top_k, -1).0.narrow(1, top_k - 1, 1)).cast(p.dtype());
    let weights = &p * &is_chosen / (&p * &is_chosen).sum_axis(Keep(-1));
    let halves = tokens.matmul(&gate_up.t()).chunk(2, -1);
    let outputs = (halves[0].silu() * &halves[1]).matmul(&down.t());
    let y = (outputs * weights.t().unsqueeze(-1)).sum_axis(0).reshape(x.shape());
    (y, (is_chosen.mean_axis(0) * p.mean_axis(0)).sum() * p.size(1))
}

#[test]
fn a_mixture_of_experts_matches_the_dense_mixture_eagerly_and_compiled() {
    manual_seed(2);
    for top_k in [1, 2, 5] {
        let layer = MixtureOfExperts::new(12, 20, 5, top_k);
        let with_gradients = |x: &Tensor, forward: &dyn Fn(&Tensor) -> (Tensor, Tensor)| {
            let (x, parameters) = (x.with_grad(), layer.named_parameters());
            let (y, balance) = forward(&x);
            let leaves: Vec<_> = parameters.iter().map(|(_, param)| param.tensor()).chain([x]).collect();
            let gradients = grad(&(y.sin().sum() + &balance), &leaves);
            [gradients, vec![y.detach(), balance.detach()]].concat()
        };
        let sparse = |x: &Tensor| with_gradients(x, &|x| layer.forward_with_balance_loss(x));
        let compiled = compile(sparse);
        for _ in 0..3 {
            let x = Tensor::randn([3, 7, 12]);
            let want = with_gradients(&x, &|x| dense_mixture(&layer, x, top_k));
            for got in [sparse(&x), compiled.call(&x)] {
                got.iter().zip(&want).for_each(|(got, want)| assert_near(got, want, 1e-4));
            }
        }
        assert_eq!(compiled.stats().traces(), 1);
        assert_eq!(layer.forward(&Tensor::zeros([0, 12])).shape(), [0, 12]);
    }
}
