//! What only the simulator can stage or count. Each test runs itself again in a process of its own.

use std::env;
use std::fs;

use sintered::ErrorKind;
use sintered::prelude::*;

use super::{batch, classifier, gpu, train_step};
use crate::checks::{assert_refused, values};

/// Runs `body` in a new process with these variables set, and with every call of the driver logged. That process runs
/// the whole test again, but only this one of its bodies.
#[track_caller]
fn alone(settings: &[(&str, &str)], body: impl FnOnce()) {
    let place = std::panic::Location::caller().to_string();
    if let Ok(chosen) = env::var("SINTERED_TEST_BODY") {
        return if chosen == place {
            body()
        };
    }
    assert!(
        env::var_os("CUDA_SIM_CACHE").is_some(),
        "this needs tools/cuda-sim/run; on a GPU, pass `--skip simulated`"
    );
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = crate::checks::rerun_test("");
    command.envs(settings.iter().copied());
    command.env("SINTERED_TEST_BODY", place).env("CUDA_SIM_CALLS", log.path());
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// The calls that `run` makes, apart from binding the context.
fn calls(run: impl FnOnce()) -> Vec<String> {
    let log = || fs::read_to_string(env::var("CUDA_SIM_CALLS").unwrap()).unwrap();
    let start = log().len();
    run();
    log()[start..].lines().filter(|&call| call != "cuCtxSetCurrent").map(str::to_owned).collect()
}

fn count(calls: &[String], name: &str) -> usize {
    calls.iter().filter(|call| call.starts_with(name)).count()
}

fn is_refused(facts: &[&str]) {
    let error = Device::cuda(0).unwrap_err().to_string();
    assert!(facts.iter().all(|fact| error.contains(fact)), "{error}");
    assert_eq!(Device::best(), Device::cpu());
}

#[test]
fn no_gpu_an_old_driver_and_an_old_gpu_are_explained() {
    alone(&[("CUDA_SIM_DEVICES", "0")], || is_refused(&["no GPU", "CUDA_VISIBLE_DEVICES"]));
    alone(&[("CUDA_SIM_DRIVER", "11080")], || is_refused(&["CUDA 11.8", "update"]));
    alone(&[("CUDA_SIM_DRIVER", "12040")], || is_refused(&["CUDA 12.4", "NVRTC 13", "NVRTC 12"]));
    alone(&[("CUDA_SIM_ARCH", "61")], || is_refused(&["compute capability 6.1", "7.5"]));
    alone(&[], || assert!(Device::cuda(7).unwrap_err().to_string().starts_with("cuda:7: there is no such GPU")));
}

/// Runs with only these of the three libraries on the path, and expects `facts` in the error. The others must not be
/// installed on the system.
fn lacks(present: &[&str], facts: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    if env::var_os("CUDA_SIM_CALLS").is_none() {
        let path = env::var_os("LD_LIBRARY_PATH").unwrap();
        let simulator =
            env::split_paths(&path).map(|folder| folder.join("libcuda.so")).find(|file| file.exists()).unwrap();
        present.iter().for_each(|name| std::os::unix::fs::symlink(&simulator, folder.path().join(name)).unwrap());
    }
    alone(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())], || {
        is_refused(facts);
        assert_eq!(Device::count(), 0);
    });
}

#[test]
fn a_missing_driver_is_explained() {
    lacks(&[], &["no NVIDIA driver"]);
}

#[test]
fn a_missing_nvrtc_is_explained() {
    lacks(&["libcuda.so", "libcublas.so"], &["NVRTC was not found", "nvidia-cuda-nvrtc", "LD_LIBRARY_PATH"]);
}

#[test]
fn a_missing_cublas_is_explained() {
    lacks(&["libcuda.so", "libnvrtc.so"], &["cuBLAS was not found", "nvidia-cublas"]);
}

#[test]
fn the_process_goes_on_after_running_out_of_memory() {
    alone(&[("CUDA_SIM_MEMORY_MIB", "8")], || {
        let mebibytes = |count: usize| Tensor::ones([count << 18]).try_to(gpu());
        let held = mebibytes(5).unwrap();
        for count in [4, 9] {
            let error = mebibytes(count).unwrap_err();
            assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("smaller batch"), "{error}");
        }
        let total = Buffer::new(Tensor::zeros([1]).to(gpu()));
        let add = compile(|x: &Tensor| total.set(total.tensor() + x.cumsum(0).narrow(0, 9, 1)));
        assert_eq!(add.try_call(&held).unwrap_err().kind(), ErrorKind::OutOfMemory);
        add.call(&held.narrow(0, 0, 10));
        assert_eq!(total.tensor().item(), 10.0);

        // What is cached makes way for a block of another size.
        drop(held);
        assert!(gpu().memory().unwrap().cached >= 5 << 20);
        assert_eq!(mebibytes(7).unwrap().narrow(0, 1 << 20, 1).item(), 1.0);
        gpu().empty_cache().unwrap();
        let memory = gpu().memory().unwrap();
        assert!(memory.cached == 0 && memory.in_use < 1 << 20 && (7 << 20..=memory.total).contains(&memory.peak));
        gpu().reset_peak_memory();
        assert_eq!(gpu().memory().unwrap().peak, memory.in_use);
    });
}

#[test]
fn two_devices_work_side_by_side() {
    alone(&[("CUDA_SIM_DEVICES", "2")], || {
        let devices = ["cuda", "cuda:1"].map(|name| name.parse::<Device>().unwrap());
        assert!(Device::count() == 2 && Device::cuda(2).unwrap_err().to_string().contains("there are 2"));
        let x = Tensor::new([1.0f32, 2.0]).to(devices[0]).with_grad();
        let y = x.square().to(devices[1]);
        assert_refused(&["cuda:0", "cuda:1"], || &x + &y);
        assert_refused(&["cuda:0", "cuda:1"], || compile(|x: &Tensor| x.to(devices[1])).call(&x));
        let slope = grad(&y.square().sum(), &[&x]).remove(0);
        assert_eq!((slope.device(), values(&slope)), (devices[0], vec![4.0, 32.0]));

        let runs = devices.map(|device| {
            manual_seed(0);
            let model = classifier(device);
            (AdamW::new(model.parameters(), 0.05).eps(1e-3), model, batch(device))
        });
        let steps =
            runs.each_ref().map(|(optimizer, model, _)| compile(|batch: &Batch| train_step(model, optimizer, batch)));
        for seed in 0..4 {
            let [a, b] = [0, 1].map(|run| with_generator(&Generator::new(seed), || steps[run].call(&runs[run].2)));
            assert!((a.item() - b.item()).abs() < 1e-5 && b.device() == devices[1]);
        }
    });
}

#[test]
fn a_warm_step_is_one_graph_launch_between_its_copies() {
    alone(&[], || {
        let model = classifier(gpu());
        let optimizer = AdamW::new(model.parameters(), 0.05).eps(1e-3);
        let step = compile(|batch: &Batch| train_step(&model, &optimizer, batch));
        let batches = [(); 5].map(|()| batch(gpu()));
        let mut losses: Vec<Tensor> = batches[..4].iter().map(|batch| step.call(batch)).collect();
        losses.truncate(1);
        optimizer.set_lr(0.01);
        let [block, copy] = ["cuMemcpyHtoDAsync_v2", "cuMemcpyDtoDAsync_v2"];
        assert_eq!(calls(|| drop(step.call(&batches[4]))), [block, copy, copy, "cuGraphLaunch", copy]);
    });
}

#[test]
fn one_launch_updates_every_parameter() {
    alone(&[], || {
        let params: Vec<Param> = (1..40).map(|len| Param::new(Tensor::ones([len * 30]).to(gpu()))).collect();
        params.iter().for_each(|param| param.set_grad(param.tensor().ones_like()));
        let optimizer = AdamW::new(params.clone(), 0.5).weight_decay(0.0);
        let step = compile(|(): &()| optimizer.step());
        step.explain(&()).unwrap();
        // One counts the steps.
        assert_eq!(count(&calls(|| step.call(&())), "cuLaunchKernel"), 2);
        assert!(params.iter().flat_map(|param| values(&param.tensor())).all(|x| (x - 0.5).abs() < 1e-6));
    });
}

#[test]
fn a_new_shape_compiles_nothing_and_an_eager_step_does_not_wait() {
    alone(&[], || {
        let run = |shape: [usize; 2]| {
            let x = Tensor::randn(shape).to(gpu());
            let f = |x: &Tensor| (x - x.mean_axis(Keep(0)) / x.numel()).tanh().sum_axis(1);
            drop((f(&x), compile(f).call(&x)));
        };
        run([5, 8]);
        let calls = calls(|| [[3, 7], [64, 33], [1000, 2]].into_iter().for_each(run));
        assert_eq!((count(&calls, "nvrtc"), count(&calls, "cuModuleLoad"), count(&calls, "cuStreamSync")), (0, 0, 0));
    });
}

#[test]
fn kernels_are_kept_on_disk_and_a_damaged_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let cache = ("SINTERED_KERNEL_CACHE", folder.path().to_str().unwrap());
    let compiles =
        || count(&calls(|| assert_eq!(Tensor::ones([3]).to(gpu()).sum().item(), 3.0)), "nvrtcCompileProgram");
    alone(&[cache], || assert_eq!(compiles(), 1));
    alone(&[cache], || assert_eq!(compiles(), 0));
    fs::read_dir(folder.path()).unwrap().for_each(|file| fs::write(file.unwrap().path(), "damaged").unwrap());
    alone(&[cache], || assert_eq!(compiles(), 1));
    alone(&[cache], || assert_eq!(compiles(), 0));
    alone(&[("SINTERED_KERNEL_CACHE", "/dev/null/kernels")], || assert_eq!(compiles(), 1));
}
