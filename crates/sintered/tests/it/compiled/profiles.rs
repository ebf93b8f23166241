//! A profile sums its kernels by op and by the caller's line, eagerly and compiled.

use std::time::Duration;

use sintered::prelude::*;
use sintered::{Profile, TotalTime, profile};

/// The calls on each line of this file, counted from `first`, in the order of the lines.
#[track_caller]
fn calls_by_line(profile: &Profile, first: u32) -> Vec<(u32, usize)> {
    let of_line = |total: &TotalTime| {
        let (file, line) = total.name().rsplit_once(':').unwrap();
        assert_eq!(file, file!(), "{profile}");
        (line.parse::<u32>().unwrap() - first, total.calls())
    };
    let mut calls: Vec<_> = profile.lines().iter().map(of_line).collect();
    calls.sort_unstable();
    calls
}

fn lines(profile: &Profile, first: u32) -> Vec<u32> {
    calls_by_line(profile, first).into_iter().map(|(line, _)| line).collect()
}

const PRODUCT: u32 = line!() + 2;
fn activated_product([x, w]: &[Tensor; 2]) -> Tensor {
    let y = x.matmul(w);
    y.tanh()
}

fn factors() -> [Tensor; 2] {
    [(); 2].map(|()| Tensor::ones([64, 64]).with_grad())
}

#[test]
fn the_ops_inside_a_built_in_function_belong_to_its_caller() {
    let (x, classes, layer) = (Tensor::randn([4, 32]), Tensor::arange(4), MixtureOfExperts::new(32, 4, 4, 2));
    let first = line!() + 2;
    let (_, times) = profile(|| {
        let (largest, _) = x.topk(3, 1);
        let _ = largest.exp();
        let _ = sintered::nll_loss(&x, &classes);
        let _ = layer.forward(&x);
    });
    assert_eq!(lines(&times, first), [0, 1, 2, 3]);
    assert_eq!(calls_by_line(&times, first)[..2], [(0, 2), (1, 1)]);
}

#[test]
fn a_backward_kernel_belongs_to_the_line_of_its_forward_op() {
    let (inputs, weights) = (factors(), Tensor::randn([64, 64]));
    let backward = |y: &Tensor| Backward::weighted([(y, &weights)]).grad(&inputs);
    let (_, eager) = profile(|| backward(&activated_product(&inputs)));
    assert_eq!(calls_by_line(&eager, PRODUCT), [(0, 3), (1, 2)]);

    let outside = compile(activated_product);
    backward(&outside.call(&inputs));
    let (_, compiled) = profile(|| backward(&outside.call(&inputs)));
    assert_eq!(calls_by_line(&compiled, PRODUCT), [(0, 3), (1, 2)], "{compiled}");

    let inside = compile(|inputs: &[Tensor; 2]| {
        let inputs = inputs.each_ref().map(Tensor::with_grad);
        Backward::weighted([(&activated_product(&inputs), &weights)]).grad(&inputs)
    });
    let untracked = inputs.each_ref().map(Tensor::detach);
    inside.call(&untracked);
    // The activation and its derivative are one epilogue.
    assert_eq!(calls_by_line(&profile(|| inside.call(&untracked)).1, PRODUCT), [(0, 3), (1, 1)]);
}

#[test]
fn a_fused_kernel_is_divided_among_its_lines_and_each_table_has_all_the_time() {
    let (f, inputs) = (compile(activated_product), factors().map(|x| x.detach()));
    let (_, times) =
        profile(|| [f.call(&inputs), f.call(&inputs.each_ref().map(|x| x.narrow(0, 0, 32).narrow(1, 0, 32)))]);
    assert_eq!(times.ops().iter().map(|op| (op.name(), op.calls())).collect::<Vec<_>>(), [("matmul+map", 2)]);
    assert_eq!(calls_by_line(&times, PRODUCT), [(0, 2), (1, 2)]);
    assert!(times.lines()[0].name().ends_with(&format!(":{PRODUCT}")), "{times}");

    let total: Duration = times.kernels().iter().map(|kernel| kernel.time()).sum();
    let by_lines: Duration = times.lines().iter().map(TotalTime::time).sum();
    assert!(times.ops()[0].time() == total && total.abs_diff(by_lines).as_nanos() < 10);
}

#[test]
fn the_lines_are_those_inside_your_own_layer_and_not_inside_a_built_in_one() {
    const FIRST: u32 = line!() + 6;
    #[derive(Module)]
    struct Block(Sequential, GroupNorm);

    impl Layer for Block {
        fn forward(&self, x: &Tensor) -> Tensor {
            let x = self.0.forward(x);
            self.1.forward(&x)
        }
    }

    let inner = Sequential::new().then(Conv2d::new(4, 4, 3)).then(BatchNorm2d::new(4)).then(Relu);
    let model = Sequential::new().then(Block(inner, GroupNorm::new(2, 4)));
    let opt = Adam::new(model.parameters(), 0.1);
    let step = |x: &Tensor| {
        mse_loss(&model.forward(x), &x.narrow(2, 0, 6).narrow(3, 0, 6)).backward();
        opt.step();
        opt.zero_grad();
    };
    let (x, compiled) = (Tensor::randn([2, 4, 8, 8]), compile(step));
    step(&x);
    compiled.call(&x);
    assert_eq!(lines(&profile(|| step(&x)).1, FIRST), [0, 1, 9, 10]);
    assert_eq!(lines(&profile(|| compiled.call(&x)).1, FIRST), [0, 1, 9, 10]);
}

#[test]
fn a_profile_leads_with_its_ops_and_its_lines() {
    let x = Tensor::ones([4, 4]);
    let (_, times) = profile(|| {
        _ = x.matmul(&x).softmax(1);
        _ = x.exp();
    });
    let text = times.to_string();
    let tables: Vec<_> = text.split("\n\n").map(|table| table.lines().collect::<Vec<_>>()).collect();
    let summary: Vec<_> = tables.iter().map(|table| (table[0].rsplit(' ').next().unwrap(), table.len() - 1)).collect();
    assert_eq!(summary, [("op", 3), ("line", 2), ("kernel", 4)]);
}
