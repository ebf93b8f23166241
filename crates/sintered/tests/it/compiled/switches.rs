//! Dumping passes and switching them off. The variables are read once, so each setting gets a process of its own.

use sintered::distributed::{DataParallel, Group};
use sintered::prelude::*;

use super::plans::sparse_views;
use super::random_graphs;
use crate::checks::{assert_close, values};

const DISABLE: &str = "SINTERED_DISABLE_PASSES";
const DUMP: &str = "SINTERED_DUMP_PASSES";

/// Tells a test that it runs in a child process, and which part of it should run.
const PART: &str = "SINTERED_TEST_PART";

/// Runs the current test again in a child process with these variables, and gives its standard error.
#[track_caller]
fn in_child(part: &str, variables: &[(&str, &str)]) -> String {
    let mut command = crate::checks::rerun_test("");
    command.arg("--include-ignored");
    command.env_remove(DISABLE).env_remove(DUMP).env_remove("SINTERED_GRAPHS");
    let output = command.env(PART, part).envs(variables.iter().copied()).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(stdout.contains("1 passed"), "{part} with {variables:?}:\n{stdout}\n{stderr}");
    stderr
}

#[track_caller]
fn assert_compiled_equals_eager<I: Tensors>(input: I, device: Device, f: impl Fn(&I) -> Vec<Tensor> + Send + Sync) {
    let input = input.into_device(device).unwrap();
    let (compiled, eager) = (compile(&f).call(&input), f(&input));
    assert_eq!(compiled.len(), eager.len());
    for (index, (got, want)) in compiled.iter().zip(&eager).enumerate() {
        assert_close(got, &values(want), 1e-4, index);
    }
}

/// Asserts that some function gives the same results compiled as eagerly.
type Program = fn(Device);

/// Each optional pass, with a program that it changes.
const PROGRAMS: &[(&str, Program)] = &[
    ("eliminate_common_subexpressions", small_ops),
    ("batch_sparse_products", sparse_layer),
    ("simplify_concats", small_ops),
    ("eliminate_bounds_checks", lookups),
    ("eliminate_dead_code", small_ops),
    ("fold_transposed_copies", small_ops),
    ("lower_vector_products", matrix_times_vector),
    ("hoist_scalars", small_ops),
    ("fuse_maps", small_ops),
    ("fuse_gathers", message_passing),
    ("rematerialise", large_activations),
    ("tile_loops", wide_hidden_layer),
    ("pack_weights", shared_weight),
    ("fuse_epilogues", sparse_layer),
    ("fuse_sparse_gradients", sparse_layer),
    ("overlap_collectives", two_ranks),
    ("hoist_constants", small_ops),
];

fn small_ops(device: Device) {
    assert_compiled_equals_eager([Tensor::randn([6, 8]), Tensor::randn(())], device, |[x, scale]| {
        let _unused = x.cos();
        let rejoined = Tensor::cat(&[x.narrow(0, 0, 2), x.narrow(0, 2, 4)], 0);
        let constant = Tensor::eye(8).to(x.device()).softmax(-1);
        let transposed = x.matmul(&constant).t().contiguous();
        vec![(x.sin() + x.sin()).sum_axis(0), rejoined.exp() * (scale + 1.0), transposed]
    });
}

fn sparse_layer(device: Device) {
    let (layer, head) = (SparseLinear::new(96, 8), Linear::new(24, 4));
    (&layer, &head).to_device(device).unwrap();
    assert_compiled_equals_eager(sparse_views(6, 3), device, |views| {
        let results: Vec<Tensor> = views.iter().map(|view| layer.forward(view)).collect();
        let loss = head.forward(&Tensor::cat(&results, 1).tanh()).square().sum();
        grad(&loss, &[layer.weight(), layer.bias().unwrap(), head.weight()])
    });
}

fn message_passing(device: Device) {
    let edges = Tensor::arange(10_000).remainder(97).reshape([2, 5000]);
    assert_compiled_equals_eager((Tensor::randn([97, 64]), edges), device, |(x, edges)| {
        vec![x.index_add(0, &edges.select(0, 1), &x.index_select(0, &edges.select(0, 0)).tanh())]
    });
}

fn lookups(device: Device) {
    let inputs = [Tensor::randn([5, 3]), Tensor::randn([5, 3]), Tensor::randint(0, 5, [7])];
    assert_compiled_equals_eager(inputs, device, |[a, b, ids]| vec![a.index_select(0, ids) + b.index_select(0, ids)]);
}

fn matrix_times_vector(device: Device) {
    let inputs = [Tensor::randn([256, 256]), Tensor::randn([256, 1])];
    assert_compiled_equals_eager(inputs, device, |[x, vector]| vec![x.tanh().matmul(vector)]);
}

/// Six activations of 32 MB each wait for the backward pass.
fn large_activations(device: Device) {
    let inputs = [Tensor::randn([32, 1 << 18]), Tensor::randn([1 << 18, 2]) * 1e-3];
    assert_compiled_equals_eager(inputs, device, |[x, weight]| {
        let weights = [(); 6].map(|()| weight.with_grad());
        let outputs = weights.iter().zip(1..).map(|(weight, scale)| (x * f64::from(scale)).tanh().matmul(weight));
        let loss = outputs.reduce(|sum, output| sum + output).unwrap().square().mean();
        grad(&loss, &weights.each_ref())
    });
}

fn wide_hidden_layer(device: Device) {
    let inputs = [Tensor::randn([4099, 16]), Tensor::randn([16, 256]) * 0.1, Tensor::randn([256, 2])];
    assert_compiled_equals_eager(inputs, device, |[x, up, down]| vec![x.matmul(up).tanh().matmul(down)]);
}

fn shared_weight(device: Device) {
    let inputs = [Tensor::randn([64, 300]), Tensor::randn([300, 300]) * 0.05];
    assert_compiled_equals_eager(inputs, device, |[x, weight]| vec![x.linear(weight, None).linear(weight, None)]);
}

fn two_ranks(device: Device) {
    let rank = |group: &Group| {
        let layer = Linear::new(4, 3);
        layer.to_device(device)?;
        let parallel = DataParallel::new(group, &layer)?;
        assert_compiled_equals_eager(Tensor::randn([5, 4]), device, |x| {
            let loss = layer.forward(x).square().sum();
            layer.parameters().iter().for_each(|(_, parameter)| parameter.set_grad(None));
            let largest = x.max();
            loss.backward();
            parallel.average_gradients(1.0);
            vec![largest, layer.weight().grad().unwrap()]
        });
        Ok(())
    };
    Group::in_threads(2, rank).unwrap();
}

/// For each optional pass but the `absent` ones, checks that it changes its program, and that results stay right
/// without it.
pub fn check_each_pass(device: Device, absent: &[&str], graphs: u64) {
    if let Ok(part) = std::env::var(PART) {
        manual_seed(0);
        for (name, program) in PROGRAMS {
            if part == *name || (part == "all" && !absent.contains(name)) {
                program(device);
            }
        }
        if std::env::var_os(DISABLE).is_some() {
            random_graphs::check_all(0..graphs, true, device);
        }
        return;
    }
    for (name, _) in PROGRAMS.iter().filter(|(name, _)| !absent.contains(name)) {
        let on = in_child(name, &[(DUMP, name)]);
        assert!(on.contains(&format!("== {name}: after ==")), "{name} changes nothing:\n{on}");
        let off = in_child(name, &[(DUMP, name), (DISABLE, name)]);
        assert!(off.contains(&format!("== {name}: switched off ==")) && !off.contains("after"), "{off}");
    }
    in_child("all", &[(DISABLE, "all")]);
}

#[test]
fn each_optional_pass_can_be_switched_off_with_the_same_results() {
    check_each_pass(Device::cpu(), &["fuse_sparse_gradients"], 40);
}

#[test]
fn a_dump_shows_the_graph_before_and_after_and_a_switch_changes_the_plan() {
    if std::env::var_os(PART).is_some() {
        let plan = compile(|x: &Tensor| x.exp().sum()).explain(&Tensor::ones([4])).unwrap();
        return eprintln!("{:?}", plan.kernels());
    }
    let fused = "\
== fuse_maps: before ==
%0: f32[4] = input
%1: f32[4] = map(%0) { t0 = exp(in0); -> t0 }
%2: f32[1] = reduce(%1) { -> in0; Sum of output 0 over [0] }
return %2 as f32[]
== fuse_maps: after ==
%0: f32[4] = input
%2: f32[1] = reduce(%0) { t0 = exp(in0); -> t0; Sum of output 0 over [0] }
return %2 as f32[]
== tile_loops: no change ==
[\"reduce\"]
";
    assert_eq!(in_child("explain", &[(DUMP, "fuse_maps, tile_loops")]), fused);
    assert_eq!(in_child("explain", &[(DISABLE, "fuse_maps")]), "[\"map\", \"reduce\"]\n");
}

#[test]
fn an_unknown_or_required_pass_is_refused() {
    if std::env::var_os(PART).is_some() {
        return eprint!("{}", compile(Tensor::exp).try_call(&Tensor::ones([4])).unwrap_err());
    }
    let optional: Vec<&str> = PROGRAMS.iter().map(|(name, _)| *name).collect();
    let choices = format!("names `fuse`, which is not a pass; the choices are: all, {}", optional.join(", "));
    assert_eq!(in_child("call", &[(DISABLE, "fuse_maps,fuse")]), format!("compile: {DISABLE} {choices}"));

    let unknown = in_child("call", &[(DUMP, "fuse")]);
    assert!(unknown.contains(DUMP) && unknown.contains("all, fold_views, "), "{unknown}");
    for required in ["fold_views", "guard_state_writes", "remove_barriers", "check_before_collectives"] {
        let refusal = in_child("call", &[(DISABLE, required)]);
        assert!(refusal.contains(&format!("`{required}`, which cannot be switched off: ")), "{refusal}");
    }
}
