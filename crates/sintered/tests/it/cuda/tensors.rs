//! Moving, mixing and reading tensors.

use sintered::prelude::*;
use sintered::{CpuInput, CpuOutput, CudaKernel, CustomOp, Result, TensorType, set_deterministic};

use super::{agrees, gpu};
use crate::checks::{assert_near, assert_refused, seeded, values};

#[test]
fn tensors_of_any_size_and_layout_survive_a_round_trip() {
    let long = Tensor::arange(2_500_000);
    let views =
        [long.clone(), long.narrow(0, 3, 20_000).reshape((100, -1)).t(), long.narrow(0, 7, 0), Tensor::new(5i64)];
    for x in views {
        let moved = x.to(gpu());
        assert_eq!((moved.device(), moved.shape()), (gpu(), x.shape()));
        assert!(moved.to_vec::<i64>() == x.to_vec::<i64>());
    }
}

#[test]
fn single_numbers_on_the_host_mix_with_a_gpu_and_get_their_gradients_there() {
    let (scale, blend) = (Param::new(Tensor::new([1.0f32, 2.0])), Hyper::new(0.5));
    let f = |x: &Tensor| {
        let loss = (x.to(gpu()) * scale.tensor().square().sum() * &blend).sum();
        [vec![loss.detach()], grad(&loss, &[x, &scale.tensor()])].concat()
    };
    let x = Tensor::new([3.0f32, 4.0]);
    let inside = compile(|x: &Tensor| f(&x.with_grad()));
    for got in [f(&x.with_grad()), inside.call(&x), inside.call(&x)] {
        assert_eq!(got.iter().map(Tensor::device).collect::<Vec<_>>(), [gpu(), Device::cpu(), Device::cpu()]);
        assert_eq!(got.iter().flat_map(values).collect::<Vec<_>>(), [17.5, 2.5, 2.5, 7.0, 14.0]);
    }
    blend.set(1.0);
    assert_eq!((inside.call(&x)[0].item(), inside.stats().traces()), (35.0, 1));

    let x = x.with_grad();
    let slope = grad(&compile(|x: &Tensor| x.to(gpu()).square().sum()).call(&x), &[&x]).remove(0);
    assert_eq!((slope.device(), values(&slope)), (Device::cpu(), vec![6.0, 8.0]));
}

#[test]
fn mixed_devices_are_both_named() {
    let x = Tensor::ones([2]);
    assert_refused(&["add", "cpu", "cuda:0"], || &x + x.to(gpu()));
    let total = Buffer::new(x.clone());
    let add = compile(|y: &Tensor| total.set(total.tensor() + y.to(Device::cpu())));
    assert_refused(&["cuda:0", "cpu", "to_device"], || add.call(&x.to(gpu())));
}

#[test]
fn constructors_in_a_trace_run_on_the_device_that_they_are_moved_to() {
    agrees(1e-6, |device| {
        let table = Tensor::new([[1.0f32, 2.0], [3.0, 4.0]]).t();
        let f = compile(|x: &Tensor| {
            let made = Tensor::arange(2.0).to(device) + Tensor::zeros([2]).to(device) + Tensor::rand([2]).to(device);
            assert_eq!(Tensor::arange(3).to(device).sum().item(), 3.0);
            vec![x + made * table.to(device), x.clone()]
        });
        let x = Tensor::arange(9.0).to(device);
        (0..4).flat_map(|start| f.call(&x.narrow(0, start, 2))).collect()
    });
}

#[test]
fn more_rows_than_a_grid_axis_holds() {
    let rows = Tensor::new([3.0f32, 1.0, 2.0]).to(gpu()).expand([70_001, 3]).contiguous();
    let batch = SparseTensor::from_padded([0, 2].repeat(70_001), 2, 4).unwrap().to(gpu());
    let table = Param::new(Tensor::ones([4, 2]).to(gpu()));
    assert!(rows.argsort(-1).to_vec::<i64>() == [1, 2, 0].repeat(70_001));
    assert_near(&rows.softmax(-1).to(Device::cpu()), &[0.665241, 0.090031, 0.244728].repeat(70_001));
    let slope = grad(&batch.matmul(&table.tensor()).sum(), &[&table]);
    assert_eq!(values(&slope[0]), [70001., 70001., 0., 0., 70001., 70001., 0., 0.]);
}

/// The mode holds for the whole process, but no other test minds it.
#[test]
fn the_deterministic_mode_adds_in_the_order_of_the_indices() {
    let (ids, terms) = (Tensor::arange(600).remainder(2), seeded(&[600, 1], 0).cast(DType::F32) * 1e3);
    let all = terms.to_vec::<f32>();
    let in_order = [0, 1].map(|row| all.iter().skip(row).step_by(2).fold(0.0, |sum, term| sum + term));
    let add = |(ids, terms): &(Tensor, Tensor)| terms.new_zeros([2, 1]).index_add(0, ids, terms);
    let (compiled, inputs) = (compile(add), (ids.to(gpu()), terms.to(gpu())));
    (0..3).for_each(|_| drop((add(&inputs), compiled.call(&inputs))));
    set_deterministic(true);
    let sums = [add(&inputs), compiled.call(&inputs)];
    set_deterministic(false);
    sums.iter().for_each(|sums| assert_eq!(sums.to_vec::<f32>(), in_order));
}

/// Reverses a vector and scales it, with the kernel of this name.
struct Reverse(Option<&'static str>);

impl CustomOp for Reverse {
    fn name(&self) -> &'static str {
        "reverse"
    }

    fn output_types(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(inputs.to_vec())
    }

    fn run_cpu(&self, _: &[CpuInput], _: &mut [CpuOutput]) -> Result<()> {
        unreachable!("it is used only on the GPU")
    }

    fn cuda_kernel(&self, inputs: &[TensorType]) -> Option<CudaKernel> {
        let source = r#"
            extern "C" __global__ void reverse(const float* x, float* y, long long n, double scale) {
                long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
                if (i < n) y[i] += scale * x[n - 1 - i];
            }
            extern "C" __global__ void short_of_parameters(const float* x, float* y) {}"#;
        let len = inputs[0].shape()[0];
        // SAFETY: the tests give it one `f32` vector.
        let kernel = unsafe { CudaKernel::new(if self.0? == "broken" { "not C" } else { source }, self.0?) };
        Some(kernel.grid([len.div_ceil(256), 1, 1]).integer(len as i64).float(2.0))
    }
}

#[test]
fn a_users_op_runs_its_own_source() {
    let x = Tensor::arange(301.0).to(gpu()).narrow(0, 1, 300);
    let f = |x: &Tensor| Reverse(Some("reverse")).apply(&[x]).unwrap().remove(0) + 1.0;
    let compiled = compile(f);
    for y in [f(&x), compiled.call(&x), compiled.call(&x)] {
        assert_eq!(values(&y), (1..=300).rev().map(|i| f64::from(2 * i + 1)).collect::<Vec<_>>());
    }
    let faults = [
        (None, "CustomOp::cuda_kernel"),
        (Some("other"), "no kernel `other`"),
        (Some("broken"), "cannot compile"),
        (Some("short_of_parameters"), "parameters"),
    ];
    for (kernel, fact) in faults {
        let error = Reverse(kernel).apply(&[&x]).unwrap_err().to_string();
        assert!(error.starts_with("reverse: ") && error.contains(fact), "{error}");
    }
}

#[test]
fn an_explanation_says_why_the_gpu_decomposes_an_op() {
    let attend = compile(|x: &Tensor| x.scaled_dot_product_attention(x, x, AttentionOptions::new()));
    let explain = |x: Tensor| attend.explain(&x.to(gpu())).unwrap();
    assert_eq!(explain(Tensor::ones([1, 2, 3, 8])).decomposition_reasons(), []);

    let wide_heads = explain(Tensor::ones([1, 2, 3, 300]));
    assert_eq!(wide_heads.decomposition_reasons(), [("attention", "a head has more than 256 features")]);
    assert!(wide_heads.to_string().ends_with("Decomposed attention: a head has more than 256 features.\n"));
    let doubles = explain(Tensor::ones([1, 2, 3, 8]).cast(DType::F64));
    assert_eq!(doubles.decomposition_reasons(), [("attention", "the CUDA kernel does not take f64")]);
}
