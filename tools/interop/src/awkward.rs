//! Every pointwise op, cast and reduction on tiny, huge, infinite and NaN values. Each element is compared by itself.

use sintered::Result;
use sintered::prelude::*;

use crate::exporter::Exporter;

type Op<I> = (&'static str, fn(&I) -> Tensor);

/// A table of ops on an argument of the given type, each named by its own text.
macro_rules! ops {
    (|$argument:pat_param| as $type:ty; $($body:expr),* $(,)?) => {
        &[$((stringify!($body), |$argument: &$type| $body)),*]
    };
}

const MAGNITUDES: [f64; 25] = [
    0.0,
    1e-30,
    1e-8,
    1e-4,
    0.3,
    0.5,
    1.0,
    1.003,
    1.5,
    2.5,
    3.0,
    5.0,
    9.0,
    18.0,
    21.0,
    80.0,
    100.0,
    257.0,
    2049.0,
    7e4,
    8388609.0,
    1e10,
    1e30,
    3e38,
    f64::INFINITY,
];

fn floats(dtype: DType) -> Tensor {
    let values: Vec<_> = MAGNITUDES.iter().flat_map(|&x| [x, -x]).chain([f64::NAN]).collect();
    Tensor::from_slice(&values, values.len()).cast(dtype)
}

fn integers() -> Tensor {
    let sizes = [1, 2, 3, 7, 39, 255, 256, 1 << 31, (1 << 32) + 5, (1 << 53) + 1, i64::MAX];
    let values: Vec<_> = sizes.iter().flat_map(|&x| [x, -x]).chain([i64::MIN, 0]).collect();
    Tensor::from_slice(&values, values.len())
}

/// Every one of `a` beside every one of `b`.
fn pairs(a: &Tensor, b: &Tensor) -> (Tensor, Tensor) {
    (a.repeat_interleave(b.numel(), 0), b.repeat([a.numel()]))
}

/// Rows of 20 that hold every pair of `values`, at the start and at the end.
fn rows(values: &Tensor) -> Tensor {
    let (a, b) = pairs(values, values);
    Tensor::stack(&[vec![&a], vec![&b; 18], vec![&a]].concat(), 1)
}

fn table<I: Tensors>(out: &Exporter, name: &str, inputs: I, arity: usize, ops: &[Op<I>]) -> Result<()> {
    let name = format!("awkward_{name}");
    let all = |x: &I| ops.iter().map(|(_, op)| op(x)).collect::<Vec<_>>();
    let out = out.options(|export| ops.iter().fold(export, |export, (text, _)| export.output(text)));
    out.model(&name, &vec![&[][..]; arity], &inputs, all)?;
    let results = all(&inputs);
    out.data(&name, "values", inputs, results)
}

pub fn write_all(out: &Exporter) -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let x = floats(dtype);
        table(out, &format!("unary_{dtype}"), x.clone(), 1, UNARY)?;
        table(out, &format!("casts_{dtype}"), x.clone(), 1, CASTS)?;
        table(out, &format!("binary_{dtype}"), pairs(&x, &x), 2, BINARY)?;
        let few = Tensor::new([0.0, 1.0, -2.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN]).cast(dtype);
        table(out, &format!("orders_{dtype}"), rows(&few), 1, ORDERS)?;
        table(out, &format!("sums_{dtype}"), rows(&few), 1, FLOAT_SUMS)?;
    }
    table(out, "narrow", floats(DType::F32), 1, NARROW)?;

    let x = integers();
    table(out, "casts_i64", x.clone(), 1, CASTS)?;
    table(out, "integers", pairs(&x, &x), 2, INTEGERS)?;
    table(out, "divisions", pairs(&x, &x.slice(..-1)), 2, DIVISIONS)?;
    table(out, "orders_i64", rows(&x), 1, ORDERS)?;
    failures(out)
}

/// Where there is no right result, or ONNX cannot give it, the model fails.
fn failures(out: &Exporter) -> Result<()> {
    let (table, ids) = (Tensor::arange(4.0), Tensor::new([3i64, 0]));
    out.model("index", &[&["ids"]], &ids, |ids| table.index_select(0, ids))?;
    out.data("index", "within", ids.clone(), table.index_select(0, &ids))?;
    out.data("index", "negative", Tensor::new([-1i64]), ())?;

    let factors = Tensor::new([-94_906_265i64, 94_906_265]);
    out.model("product", &[&["factors"]], &factors, Tensor::prod)?;
    out.data("product", "exact", factors.clone(), factors.prod())?;
    out.data("product", "inexact", factors + 2i64 * Tensor::new([-1i64, 1]), ())
}

const UNARY: &[Op<Tensor>] = ops! { |x| as Tensor;
    -x, x.abs(), x.sign(), x.floor(), x.ceil(), x.round(), x.trunc(), x.square(), x.sqrt(), x.rsqrt(), x.reciprocal(),
    x.exp(), x.expm1(), x.log(), x.log1p(), x.log2(), x.log10(), x.sin(), x.cos(), x.tan(), x.sinh(), x.cosh(),
    x.tanh(), x.erf(), x.is_nan(), x.is_inf(), x.is_finite(), x.logical_not(), x.fake_quantize(4.0),
    x.clamp(-1.0, 2.0), x.clamp_min(0.5), x.clamp_max(0.5), x.clamp_straight_through(-1.0, 2.0), x.pow(3), x.pow(1.5),
    x.relu(), x.relu6(), x.clipped_relu(), x.squared_clipped_relu(), x.leaky_relu(0.1), x.elu(0.5), x.sigmoid(),
    x.log_sigmoid(), x.silu(), x.gelu_tanh(), x.softplus(), x.softplus_with(2.0, 10.0), x.mish(), x.hardsigmoid(),
    x.hardswish(),
    // Between these, `1 + erf` cancels, and what is left is the last bit of `erf`.
    x.clamp_min(-1.5).gelu(), x.clamp_max(-9.0).gelu(),
};

/// NumPy has no `bf16`, so that is widened again.
const CASTS: &[Op<Tensor>] = ops! { |x| as Tensor;
    x.cast(DType::BF16).cast(DType::F32), x.cast(DType::F16).cast(DType::F32), x.cast(DType::F16), x.cast(DType::F32),
    x.cast(DType::F64), x.cast(DType::I64), x.cast(DType::I32), x.cast(DType::U8), x.cast(DType::Bool),
    x.cast(DType::U8).cast(DType::F32), x.cast(DType::F32).cast(DType::F64),
};

/// Each op on 16-bit floats rounds its result.
const NARROW: &[Op<Tensor>] = ops! { |x| as Tensor;
    (x.cast(DType::BF16) + 1.0 - 1.0).cast(DType::F32), (x.cast(DType::F16) * 3.0 / 3.0).cast(DType::F32),
    x.cast(DType::F16).eq(0.3), x.cast(DType::BF16).slice(..20).abs().cumsum(0).cast(DType::F32),
    x.cast(DType::BF16).outer(&x.cast(DType::BF16)).slice((4..40, 4..40)).cast(DType::F32),
    x.cast(DType::BF16).slice(8..20).unsqueeze(1).matmul(&x.cast(DType::BF16).slice(8..20).unsqueeze(0)).cast(DType::F32),
};

const BINARY: &[Op<(Tensor, Tensor)>] = ops! { |(a, b)| as (Tensor, Tensor);
    a + b, a - b, a * b, a / b, a.div_floor(b), a.div_trunc(b), a.remainder(b), a.pow(b), a.maximum(b), a.minimum(b),
    a.lt(b), a.le(b), a.gt(b), a.ge(b), a.eq(b), a.ne(b), a.logical_and(b), a.logical_or(b), a.logical_xor(b),
    a.clamp(-1.0, b), a.lt(1.0).where_cond(a, b), a.lerp(b, 0.25),
};

const INTEGERS: &[Op<(Tensor, Tensor)>] = ops! { |(a, b)| as (Tensor, Tensor);
    a + b, a - b, a * b, -a + b.abs(), a.sign() * b.relu(), a.pow(b), a.maximum(b), a.minimum(b), a.lt(b), a.eq(b),
    a.cast(DType::I32) * b.cast(DType::I32), a.cast(DType::U8) - b.cast(DType::U8),
    Tensor::stack(&[a, b, a], 1).sum_axis(1), Tensor::stack(&[a, b, a], 1).cumsum(1),
};

const DIVISIONS: &[Op<(Tensor, Tensor)>] = ops! { |(a, b)| as (Tensor, Tensor);
    a.div_floor(b), a.div_trunc(b), a.remainder(b), a / b,
};

const ORDERS: &[Op<Tensor>] = ops! { |x| as Tensor;
    x.max_axis(1), x.min_axis(1), x.t().max_axis(0), x.max(), x.argmax(1), x.argmin(1), x.t().argmax(0),
    x.argsort(1), x.argsort_descending(1), x.topk(1, 1).1, x.topk(3, 1).1, x.bottomk(1, 1).1, x.bottomk(3, 1).1,
    x.any_axis(1), x.all_axis(1),
};

const FLOAT_SUMS: &[Op<Tensor>] = ops! { |x| as Tensor;
    x.sum_axis(1), x.mean_axis(1), x.prod_axis(1), x.var_axis(1), x.logsumexp_axis(1), x.cumsum(1), x.softmax(1),
    x.log_softmax(1), x.slice((.., ..0)).sum_axis(1), x.slice((.., ..0)).mean_axis(1), x.slice((.., ..0)).prod_axis(1),
    x.slice((.., ..0)).var_axis(1), x.slice((.., ..0)).logsumexp_axis(1), x.slice((.., ..0)).all_axis(1),
    x.max_pool1d(4), x.max_pool1d(Window::new(3).stride(2).padding(1).ceil_mode(true)),
    x.clamp_min(f32::MIN).max_pool1d(4), x.max_pool1d(Window::new(2).dilation(2)),
    x.adaptive_max_pool1d(1), x.adaptive_max_pool1d(3), x.avg_pool1d(4),
};
