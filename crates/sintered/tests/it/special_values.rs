//! NaN, infinities and both zeros through each pointwise op and its derivative, against PyTorch's answers.

use sintered::prelude::*;

use crate::checks::values;

/// The script beside it describes the format.
const TABLE: &str = include_str!("../fixtures/special_values.txt");
const VALUES: [f64; 8] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0, -1.0, 2.5];

fn unary(name: &str, x: &Tensor) -> Tensor {
    macro_rules! named_as_methods {
        ($($method:ident)*) => {$(
            if name == stringify!($method) {
                return x.$method();
            }
        )*};
    }
    named_as_methods!(abs sign floor ceil round trunc square sqrt rsqrt reciprocal exp expm1 log log1p log2 log10);
    named_as_methods!(sin cos tan sinh cosh tanh erf sigmoid relu relu6 silu gelu gelu_tanh softplus mish);
    named_as_methods!(hardsigmoid hardswish log_sigmoid clipped_relu squared_clipped_relu);
    match name {
        "neg" => -x,
        "leaky_relu" => x.leaky_relu(0.25),
        "elu" => x.elu(0.5),
        "softplus_with" => x.softplus_with(2.0, 4.0),
        "hardtanh" => x.hardtanh(-1.0, 1.0),
        "clamp_0_1" => x.clamp(0.0, 1.0),
        "clamp_min_0" => x.clamp_min(0.0),
        "clamp_max_0" => x.clamp_max(0.0),
        "clamp_min_nan" => x.clamp_min(f64::NAN),
        "clamp_max_nan" => x.clamp_max(f64::NAN),
        "clamp_nan_1" => x.clamp(f64::NAN, 1.0),
        "clamp_unbounded" => x.clamp(f64::NEG_INFINITY, f64::INFINITY),
        _ => x.pow(name.strip_prefix("pow_").expect(name).parse::<f64>().unwrap()),
    }
}

fn binary(name: &str, a: &Tensor, b: &Tensor) -> Tensor {
    let each = Reduction::None;
    match name {
        "add" => a + b,
        "sub" => a - b,
        "mul" => a * b,
        "div" => a / b,
        "remainder" => a.remainder(b),
        "pow" => a.pow(b),
        "maximum" => a.maximum(b),
        "minimum" => a.minimum(b),
        "div_floor" => a.div_floor(b),
        "div_trunc" => a.div_trunc(b),
        "clamp_min" => a.clamp_min(b),
        "clamp_max" => a.clamp_max(b),
        "clamp_below_1" => a.clamp(b, a.ones_like()),
        "clamp_above_0" => a.clamp(a.zeros_like(), b),
        "lerp_quarter" => a.lerp(b, 0.25),
        "lerp_whole" => a.lerp(b, 1.0),
        "glu" => Tensor::cat(&[a, b], 0).glu(0),
        "mse_loss" => MseLoss::new().reduction(each).forward(a, b),
        "l1_loss" => L1Loss::new().reduction(each).forward(a, b),
        "huber_loss" => HuberLoss::new().reduction(each).forward(a, b),
        "smooth_l1_loss" => SmoothL1Loss::new().reduction(each).forward(a, b),
        "binary_cross_entropy_with_logits" => BceWithLogitsLoss::new().reduction(each).forward(a, b),
        "weighted_positives" => BceWithLogitsLoss::new().pos_weight(a.new_full((), 2.0)).reduction(each).forward(a, b),
        "poisson_of_rates" => PoissonNllLoss::new().log_input(false).reduction(each).forward(a, b),
        "kl_div" => KlDivLoss::new().reduction(each).forward(a, b),
        "kl_div_log_target" => KlDivLoss::new().log_target(true).reduction(each).forward(a, b),
        "poisson_nll_loss" => PoissonNllLoss::new().reduction(each).forward(a, b),
        "margin_ranking_loss" => MarginRankingLoss::new().reduction(each).forward(a, b, &a.ones_like()),
        "gaussian_nll_loss" => GaussianNllLoss::new().reduction(each).forward(a, b, &a.ones_like()),
        _ => panic!("the table has an unknown op, {name}"),
    }
}

/// The result, and then the gradient of each operand.
fn evaluate(name: &str, operands: &[Tensor]) -> Vec<Tensor> {
    let operands: Vec<Tensor> = operands.iter().map(|x| x.detach().with_grad()).collect();
    let y = match &operands[..] {
        [a, b] => binary(name, a, b),
        _ => unary(name, &operands[0]),
    };
    [vec![y.detach()], grad(&y.sum(), &operands)].concat()
}

/// The sign of a zero counts in a result, but not in a gradient, where it depends on the order of a sum.
fn agrees(got: f64, want: f64, is_result: bool) -> bool {
    if want == 0.0 {
        return got == 0.0 && (!is_result || got.is_sign_negative() == want.is_sign_negative());
    }
    let near = want.is_finite() && (got - want).abs() <= 2e-5 * want.abs();
    near || got == want || (got.is_nan() && want.is_nan())
}

/// The points at which PyTorch's answer is an accident of how it is computed. `docs/ops.md` lists them.
fn is_exempt(name: &str, part: &str, point: &[f64]) -> bool {
    match name {
        "pow_1.5" => part == "0" && point[0] == f64::NEG_INFINITY,
        "binary_cross_entropy_with_logits" | "weighted_positives" => point[1].is_infinite(),
        _ => false,
    }
}

/// Compares one op with its lines of the table, and describes each difference.
fn differences(lines: &[Vec<&str>], dtype: DType, compiled: bool) -> Vec<String> {
    let (name, arity) = (lines[0][0], lines.len() - 1);
    let points: Vec<Vec<f64>> = match arity {
        1 => VALUES.iter().map(|&x| vec![x]).collect(),
        _ => VALUES.iter().flat_map(|&a| VALUES.map(|b| vec![a, b])).collect(),
    };
    // Long enough for whole vectors, with a ragged tail.
    let len = 2 * VALUES.len().pow(2) + 7;
    let operand = |at: usize| Tensor::from_vec(points.iter().cycle().take(len).map(|point| point[at]).collect(), len);
    let operands: Vec<Tensor> = (0..arity).map(|at| operand(at).cast(dtype)).collect();
    let run = |operands: &Vec<Tensor>| evaluate(name, operands);
    let results = if compiled { compile(run).call(&operands) } else { run(&operands) };

    let mut found = Vec::new();
    for (line, result) in lines.iter().zip(results) {
        let (part, cells) = (line[1], &line[2..]);
        assert_eq!(cells.len(), points.len(), "{name}");
        for (got, (cell, point)) in values(&result).into_iter().zip(cells.iter().zip(&points).cycle()) {
            let description = format!("{name} {part} at {point:?}: {got:?}, not {cell}");
            let is_right = cell.split('|').any(|want| agrees(got, want.parse().unwrap(), part == "y"));
            if !is_right && !is_exempt(name, part, point) && !found.contains(&description) {
                found.push(description);
            }
        }
    }
    found
}

#[test]
fn nan_infinities_and_zeros_give_pytorchs_results_and_gradients() {
    let lines: Vec<Vec<&str>> = TABLE.lines().skip(1).map(|line| line.split(' ').collect()).collect();
    let mut report = String::new();
    for op in lines.chunk_by(|a, b| a[0] == b[0]) {
        let mut seen = Vec::new();
        for (dtype, compiled) in [(DType::F32, false), (DType::F32, true), (DType::F64, false), (DType::F64, true)] {
            let found = differences(op, dtype, compiled);
            for difference in found.iter().filter(|difference| !seen.contains(*difference)) {
                report += &format!("{difference} ({dtype}{})\n", if compiled { ", compiled" } else { "" });
            }
            seen.extend(found);
        }
    }
    assert!(report.is_empty(), "\n{report}");
}
