//! Recurrent layers against PyTorch's results, finite differences and each other's paths.

use sintered::io::TensorFile;
use sintered::prelude::*;

use crate::checks::{assert_close, assert_near, assert_refused, seeded, values};

/// The three layers behind one call, which gives the output and then the parts of the state.
#[derive(Module)]
enum Any {
    Rnn(Rnn),
    Lstm(Lstm),
    Gru(Gru),
}

macro_rules! every_kind {
    (($inputs:expr, $hidden:expr) $($builders:tt)*) => {{
        manual_seed(0);
        [
            ("tanh", Any::Rnn(Rnn::new($inputs, $hidden) $($builders)*)),
            ("relu", Any::Rnn(Rnn::new($inputs, $hidden).relu().without_bias() $($builders)*)),
            ("lstm", Any::Lstm(Lstm::new($inputs, $hidden) $($builders)*)),
            ("gru", Any::Gru(Gru::new($inputs, $hidden) $($builders)*)),
        ]
    }};
}

impl Any {
    fn forward(&self, x: &Tensor, state: &[Tensor], lengths: Option<&Tensor>) -> Vec<Tensor> {
        match self {
            Self::Rnn(rnn) => <[_; 2]>::from(rnn.forward_with(x, state.first(), lengths)).into(),
            Self::Gru(gru) => <[_; 2]>::from(gru.forward_with(x, state.first(), lengths)).into(),
            Self::Lstm(lstm) => {
                let state = state.first().cloned().zip(state.get(1).cloned());
                let (y, (h, c)) = lstm.forward_with(x, state.as_ref(), lengths);
                vec![y, h, c]
            }
        }
    }

    /// Depends on every result, and has a second derivative even where they are linear.
    fn loss(&self, inputs: &[Tensor], lengths: Option<&Tensor>) -> Tensor {
        let terms = self.forward(&inputs[0], &inputs[1..3], lengths).into_iter().map(|y| (y + 0.5).square().sum());
        terms.reduce(|a, b| a + b).unwrap()
    }

    /// The loss, then its gradients for the input, the state and the parameters.
    fn train(&self, inputs: &[Tensor], lengths: Option<&Tensor>) -> Vec<Tensor> {
        let inputs = self.tracked(inputs);
        let loss = self.loss(&inputs, lengths);
        [vec![loss.detach()], grad(&loss, &inputs)].concat()
    }

    fn tracked(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let params = self.named_parameters().into_iter().map(|(_, param)| param.tensor());
        inputs.iter().map(Tensor::with_grad).chain(params).collect()
    }
}

/// An input and two tensors of state, for two bidirectional layers.
fn arguments([steps, batch, inputs, hidden]: [usize; 4], dtype: DType) -> Vec<Tensor> {
    let shapes = [[steps, batch, inputs], [4, batch, hidden], [4, batch, hidden]];
    shapes.iter().zip(0..).map(|(shape, seed)| (seeded(shape, seed) * 0.5).cast(dtype)).collect()
}

#[track_caller]
fn assert_all_close(got: &[Tensor], want: &[Tensor], tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(got.len(), want.len(), "{case:?}");
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert_eq!(got.shape(), want.shape(), "{case:?}");
        assert_close(got, &values(want), tolerance, (&case, index));
    }
}

#[test]
fn state_dicts_of_pytorch_load_and_give_its_results() {
    let file = TensorFile::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/recurrent.safetensors")).unwrap();
    let under = |prefix: String| {
        file.tensors.iter().filter_map(move |(name, x)| Some((name.strip_prefix(&prefix)?.to_owned(), x.clone())))
    };
    for dtype in [DType::F32, DType::F64] {
        let [x, h, c] = ["x", "h", "c"].map(|name| file.tensors[name].cast(dtype));
        for (name, layer) in every_kind!((2, 3).layers(2).bidirectional(true).batch_first(true)) {
            layer.load_state_dict(under(format!("{name}.param.")).collect()).unwrap();
            layer.cast(dtype);
            let packed = layer.forward(&x, &[h.clone(), c.clone()], Some(&file.tensors["lengths"]));
            for (case, got) in [("whole", layer.forward(&x, &[], None)), ("packed", packed)] {
                let want: Vec<_> = under(format!("{name}.{case}.")).map(|(_, y)| y).collect();
                assert_all_close(&got, &want, 2e-6, (name, case, dtype));
            }
        }
    }
}

#[test]
fn first_and_second_derivatives_match_finite_differences() {
    const STEP: f64 = 1e-6;
    let lengths = Tensor::new([2, 0, 3]);
    for lengths in [None, Some(&lengths)] {
        for (name, layer) in every_kind!((2, 3).layers(2).bidirectional(true)) {
            layer.cast(DType::F64);
            let inputs = layer.tracked(&arguments([3, 3, 2, 3], DType::F64));
            let directions: Vec<_> = inputs.iter().zip(10..).map(|(x, seed)| seeded(x.shape(), seed)).collect();
            let moved = |by: f64| {
                let point: Vec<_> =
                    inputs.iter().zip(&directions).map(|(x, along)| (x + along * by).detach()).collect();
                let copy = layer.deep_copy();
                copy.named_parameters().iter().zip(&point[3..]).for_each(|((_, param), x)| param.set(x.clone()));
                copy.train(&point[..3], lengths)
            };
            let want: Vec<_> = moved(STEP).iter().zip(moved(-STEP)).map(|(a, b)| (a - b) / (2.0 * STEP)).collect();

            let gradients = Backward::new(&layer.loss(&inputs, lengths)).create_graph(true).grad(&inputs);
            let slope = gradients.iter().zip(&directions).map(|(g, along)| (g * along).sum()).reduce(|a, b| a + b);
            let slope = slope.unwrap();
            assert_all_close(&[vec![slope.clone()], grad(&slope, &inputs)].concat(), &want, 1e-6, (name, lengths));
        }
    }
}

#[test]
fn kernels_agree_with_the_decomposition_eagerly_and_compiled() {
    // The last has a single step of a wide layer, which is a matmul and a map.
    for sizes @ [steps, batch, inputs, hidden] in [[3, 2, 2, 3], [4, 26, 5, 37], [1, 2, 3, 110]] {
        let lengths = (Tensor::arange(batch) * 3 + 1).remainder(steps + 1);
        for lengths in [None, Some(lengths)] {
            for (name, layer) in every_kind!((inputs, hidden).layers(2).bidirectional(true)) {
                let given = (arguments(sizes, DType::F32), lengths.clone());
                let train = |(inputs, lengths): &(Vec<Tensor>, Option<Tensor>)| layer.train(inputs, lengths.as_ref());
                let (eager, compiled) = (train(&given), compile(train).call(&given));
                layer.cast(DType::F64);
                let want = train(&(arguments(sizes, DType::F64), lengths.clone()));
                assert_all_close(&eager, &want, 5e-5, (name, sizes, "eager"));
                assert_all_close(&compiled, &want, 5e-5, (name, sizes, "compiled"));
            }
        }
    }
}

#[test]
fn padding_has_no_influence_even_if_it_is_nan() {
    let (mut inputs, lengths) = (arguments([3, 2, 2, 3], DType::F32), Tensor::new([3, 1]));
    let layers = every_kind!((2, 3).layers(2).bidirectional(true));
    let want = layers.each_ref().map(|(_, layer)| layer.train(&inputs, Some(&lengths)));
    let padding = Tensor::new([[false, false], [false, true], [false, true]]).unsqueeze(2);
    inputs[0] = inputs[0].masked_fill(&padding, f64::NAN);
    for ((name, layer), want) in layers.iter().zip(want) {
        assert_all_close(&layer.train(&inputs, Some(&lengths)), &want, 0.0, name);
    }
}

#[test]
fn single_steps_and_unbatched_sequences_give_what_the_batch_does() {
    let (lstm, x) = (Lstm::new(2, 5).layers(2).batch_first(true), seeded(&[3, 4, 2], 0).cast(DType::F32));
    let (y, (h, c)) = lstm.forward(&x);
    let step = compile(|(x, state): &(Tensor, Option<(Tensor, Tensor)>)| no_grad(|| lstm.step(x, state.as_ref())));
    let (mut state, mut alone) = (None, None);
    for time in 0..4 {
        let (output, next) = step.call(&(x.select(1, time), state));
        assert_near(&output, &values(&y.select(1, time)));
        (state, alone) = (Some(next), Some(lstm.step(&x.select(1, time).select(0, 1), alone.as_ref()).1));
    }
    assert_all_close(&<[_; 2]>::from(state.unwrap()), &[h.clone(), c.clone()], 1e-6, "steps");
    assert_all_close(&<[_; 2]>::from(alone.unwrap()), &[h.select(1, 1), c.select(1, 1)], 1e-6, "unbatched steps");
    let (one, (last, _)) = lstm.forward(&x.select(0, 1));
    assert_all_close(&[one, last], &[y.select(0, 1), h.select(1, 1)], 1e-6, "unbatched");
}

#[test]
fn dropout_acts_between_layers_and_only_in_training() {
    let (gru, x) = (Gru::new(2, 4).layers(2).dropout(1.0), seeded(&[3, 2, 2], 0).cast(DType::F32));
    let [(y, h), (other_y, other_h)] = [gru.forward(&x), gru.forward(&-&x)];
    assert_eq!(values(&y), values(&other_y));
    assert!(values(&y).iter().all(|&y| y != 0.0));
    assert_ne!(values(&h.select(0, 0)), values(&other_h.select(0, 0)));
    gru.eval();
    assert_ne!(values(&gru.forward(&x).0), values(&gru.forward(&-&x).0));
}

#[test]
fn weights_start_distinct_and_within_the_bound_of_the_hidden_size() {
    manual_seed(0);
    let params = Lstm::new(3, 100).bidirectional(true).named_parameters();
    let mut largest: Vec<_> = params.iter().map(|(_, param)| param.tensor().abs().max().item()).collect();
    assert!(largest.iter().all(|x| (0.095..=0.1001).contains(x)), "{largest:?}");
    largest.sort_by(f64::total_cmp);
    largest.dedup();
    assert_eq!(largest.len(), 8);
}

#[test]
fn an_empty_batch_gives_empty_results_and_gradients_of_zero() {
    for (name, layer) in every_kind!((2, 3).layers(2).bidirectional(true)) {
        let results = layer.train(&arguments([3, 0, 2, 3], DType::F32), None);
        assert!(results.iter().flat_map(values).all(|x| x == 0.0), "{name}");
    }
}

#[test]
fn bad_settings_and_arguments_are_refused_by_name() {
    let (gru, x) = (Gru::new(2, 3), Tensor::ones([4, 2, 2]));
    assert_refused(&["Lstm", "hidden size"], || Lstm::new(2, 0));
    assert_refused(&["Rnn", "number of layers"], || Rnn::new(2, 3).layers(0));
    assert_refused(&["1.5"], || Rnn::new(2, 3).dropout(1.5));
    assert_refused(&["Gru", "[steps, batch, 2]", "[4, 2, 5]"], || gru.forward(&Tensor::ones([4, 2, 5])));
    assert_refused(&["Gru", "no steps"], || gru.forward(&Tensor::ones([0, 2, 2])));
    assert_refused(&["Gru", "f64", "f32"], || gru.forward(&x.cast(DType::F64)));
    assert_refused(&["Gru", "[1, 2, 3]", "[2, 3]"], || gru.forward_with(&x, Some(&Tensor::ones([2, 3])), None));
    assert_refused(&["Gru", "integers of shape [2]"], || gru.forward_with(&x, None, Some(&Tensor::ones([2]))));
    assert_refused(&["Gru", "length 5", "4 steps"], || gru.forward_with(&x, None, Some(&Tensor::new([1, 5]))));
    assert_refused(&["Gru", "[batch, 2]"], || gru.step(&x, None));
    assert_refused(&["bidirectional"], || Gru::new(2, 3).bidirectional(true).step(&Tensor::ones([2]), None));
}
