//! Every workload, at a small size, on a GPU or the simulator against the CPU.

use serde_json::json;
use sintered::prelude::*;

use crate::case::Case;
use crate::models::{self, Model, Nnue, Sizes, Views};

/// Asserts that three steps have the CPU's losses, eagerly and compiled, and that the plan decomposes nothing.
#[track_caller]
fn trains_alike<I: Tensors + Sync>(name: &str, precision: Precision, make: impl Fn() -> Case<I>) {
    let losses = |device: Device, compiled: bool| {
        manual_seed(0);
        let case = make().into_device(device).unwrap();
        let step = compile(|batch: &Batch<I>| case.step(batch, precision));
        if compiled {
            assert_eq!(step.explain(&case.batches[0]).unwrap().decomposed(), [""; 0], "{name} in {precision}");
        }
        [(); 3].map(|()| {
            if compiled { step.call(&case.batches[0]) } else { case.step(&case.batches[0], precision) }.item()
        })
    };
    let (want, tolerance) = (losses(Device::cpu(), false), if precision == Precision::F32 { 1e-4 } else { 5e-3 });
    assert!(want[2] < want[0], "{name} does not learn: {want:?}");
    for compiled in [false, true] {
        let got = losses(Device::cuda(0).unwrap(), compiled);
        let near = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance * want);
        assert!(near, "{name} in {precision}, compiled: {compiled}: {got:?}, not {want:?}");
    }
}

fn dense(name: &str, precision: Precision, batch: fn() -> [Tensor; 2]) {
    let sizes = json!({
        "inputs": 12, "hidden": 8, "outputs": 4, "side": 8, "width": if name == "resnet" { 2 } else { 8 },
        "vocab": 12, "context": 5, "heads": 2, "layers": 1,
    });
    trains_alike(name, precision, || {
        let Ok(Model::Dense(model)) = models::build(name, &Sizes(sizes.clone())) else { panic!("{name} is not dense") };
        let [inputs, targets] = batch();
        let optimizer = Box::new(Sgd::new(model.parameters(), 1e-3).momentum(0.9));
        Case { model, optimizer, batches: vec![Batch { inputs, targets }] }
    });
}

fn images(channels: usize, side: usize) -> [Tensor; 2] {
    [Tensor::randn([4, channels, side, side]), Tensor::randint(0, 10, [4])]
}

fn tokens() -> [Tensor; 2] {
    [(); 2].map(|()| Tensor::randint(0, 12, [2, 5]))
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn the_dense_workloads_train_as_on_the_cpu() {
    dense("tiny", Precision::F32, || [Tensor::randn([4, 12]), Tensor::randn([4, 4])]);
    dense("mlp", Precision::F32, || [Tensor::randn([4, 12]), Tensor::randint(0, 4, [4])]);
    dense("cnn", Precision::F32, || images(1, 8));
    dense("resnet", Precision::F32, || images(3, 12));
    dense("gpt", Precision::F32, tokens);
    dense("lstm", Precision::F32, tokens);
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn bf16_has_the_same_meaning_as_on_the_cpu() {
    dense("cnn", Precision::BF16, || images(1, 8));
    dense("gpt", Precision::BF16, tokens);
    dense("lstm", Precision::BF16, tokens);
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn the_sparse_workload_trains_as_on_the_cpu() {
    trains_alike::<Views>("nnue", Precision::F32, || {
        let view = |step: i32| SparseTensor::from_padded((0..18).map(|at| at * step % 20).collect::<Vec<_>>(), 3, 20);
        let (model, inputs) = (Box::new(Nnue::new(20, 8)), [3, 7].map(|step| view(step).unwrap()));
        let optimizer = Box::new(AdamW::new(model.parameters(), 1e-2));
        Case { model, optimizer, batches: vec![Batch { inputs, targets: Tensor::rand([6, 1]) }] }
    });
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn a_sparse_layer_is_fused_with_its_activation_in_both_directions() {
    let ids: Vec<i32> = (0..18).map(|at| at * 7 % 20).collect();
    let run = |device: Device| {
        manual_seed(0);
        let (layer, head) = (SparseLinear::new(20, 8), Linear::new(8, 4));
        layer.to_device(device).and(head.to_device(device)).unwrap();
        let step = compile(|x: &SparseTensor| {
            let loss = head.forward(&layer.forward(x).squared_clipped_relu()).square().sum();
            grad(&loss, &[layer.weight(), layer.bias().unwrap(), head.weight()])
        });
        let x = SparseTensor::from_padded(ids.clone(), 3, 20).unwrap().into_device(device).unwrap();
        (step.explain(&x).unwrap().kernels().to_vec(), step.call(&x))
    };
    let ((_, want), (kernels, got)) = (run(Device::cpu()), run(Device::cuda(0).unwrap()));
    let sparse: Vec<_> = kernels.iter().filter(|kernel| kernel.contains("sparse")).collect();
    assert_eq!(sparse, ["sparse_matmul+map", "reduce+sparse_matmul_grad"], "{kernels:?}");
    for (got, want) in got.iter().zip(want) {
        assert!((got.to(Device::cpu()) - &want).abs().max().item() <= 1e-5 * want.abs().max().item());
    }
}
