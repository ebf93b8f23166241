//! The functions that are exported: three networks, and between them the other cases use every op that has an ONNX form.

use std::path::Path;

use sintered::Result;
use sintered::prelude::*;

use crate::exporter::Exporter;
use crate::{awkward, sizes};

/// Moves every float away from its first value, so that a bias or a running mean that is left out shows.
fn shaken<M: Module>(model: M) -> Result<M> {
    let shake = |x: Tensor| if x.dtype().is_float() { &x + (Tensor::rand(x.shape()) - 0.5) * 0.3 } else { x };
    model.load_state_dict(model.state_dict().into_iter().map(|(name, x)| (name, shake(x))).collect())?;
    Ok(model)
}

/// `check_files.py` has the same network.
pub fn cnn() -> Sequential {
    Sequential::new()
        .then(Conv2d::new(3, 8, 3).padding(1))
        .then(BatchNorm2d::new(8))
        .then(Relu)
        .then(MaxPool2d::new(2))
        .then(Conv2d::new(8, 6, 3).stride(2).groups(2))
        .then(Dropout::new(0.5))
        .then(Flatten)
        .then(Linear::new(54, 10))
}

pub fn write_all(folder: &Path) -> Result<()> {
    let out = Exporter::new(folder);
    let groups = [networks, spatial, pointwise, movement, sizes::write_all, awkward::write_all];
    groups.iter().try_for_each(|write| write(&out))
}

fn networks(out: &Exporter) -> Result<()> {
    let cnn = shaken(cnn())?;
    out.case("cnn", &[&["batch"]], |n, _| Tensor::randn([n, 3, 16, 16]), |x| cnn.forward(x))?;

    let tokens = |n, t| (Tensor::randint(0, 50, [n, t]), Tensor::randint(0, t as i64 + 1, [n]));
    let with_lengths: &[&[&str]] = &[&["batch", "sequence"], &["batch"]];
    let (words, head) = (Embedding::new(50, 16), Linear::new(16, 5));
    let lstm = Lstm::new(16, 8).layers(2).bidirectional(true).batch_first(true);
    out.case("lstm", with_lengths, tokens, |(ids, lengths)| {
        let (y, state) = lstm.forward_with(&words.forward(ids), None, Some(lengths));
        (head.forward(&y), state)
    })?;

    let (gru, tanh, relu) = (Gru::new(3, 4).bidirectional(true), Rnn::new(3, 4).without_bias(), Rnn::new(3, 4).relu());
    let steps = |n, t| (Tensor::randn([t, n, 3]), Tensor::randn([2, n, 4]), Tensor::arange(n).clamp_max(t));
    out.case("recurrent", &[&["steps", "batch"], &["", "batch"], &["batch"]], steps, |(x, first, lengths)| {
        (
            gru.forward_with(x, Some(first), Some(lengths)),
            tanh.forward(x),
            relu.forward(x),
            relu.step(&x.select(0, -1), None),
        )
    })?;

    let config = TransformerConfig::new(16, 4).feedforward(32).activation(Tensor::gelu);
    let (positions, encoder) = (LearnedPositions::new(32, 16), shaken(TransformerEncoder::new(&config, 2))?);
    out.lengths(1..=32).case("transformer", with_lengths, tokens, |(ids, lengths)| {
        let mask = AttentionMask::none().key_padding(&Tensor::arange(ids.size(1)).ge(lengths.unsqueeze(1)));
        head.forward(&encoder.forward_masked(&positions.forward(&words.forward(ids)), &mask))
    })?;

    let config = config.norm_first(true).kv_heads(2).rotary(RotaryPositions::new(4)).activation(Tensor::silu);
    let (decoder, norm) = (shaken(TransformerEncoder::new(&config, 2))?, shaken(RmsNorm::new(16))?);
    out.case(
        "decoder",
        &with_lengths[..1],
        |n, t| tokens(n, t).0,
        |ids| {
            let y = decoder
                .forward_masked(&SinusoidalPositions::new(16).forward(&words.forward(ids)), &AttentionMask::causal());
            norm.forward(&y).linear(&words.weight().tensor(), None).log_softmax(-1)
        },
    )?;

    let both = shaken(Transformer::new(&TransformerConfig::new(16, 2).feedforward(8), 1, 1))?;
    let pair = |n, t| (Tensor::randn([n, t, 16]), Tensor::randn([n, t / 2, 16]));
    out.lengths(2..=601)
        .case("translator", &[&["batch", "source"], &["batch", "target"]], pair, |(a, b)| both.forward(a, b, None))
}

fn spatial(out: &Exporter) -> Result<()> {
    let (up, wide) = (ConvTranspose2d::new(4, 2, 3).stride(2).padding(1).output_padding(1), Conv2d::new(4, 2, (2, 3)));
    let (wide, groups) = (wide.dilation((1, 2)).same_padding(), shaken(GroupNorm::new(2, 4))?);
    let (volume, window) = (Conv3d::new(1, 2, 2), Window::new(3).stride(2).padding(1));
    out.case(
        "images",
        &[&["batch"]],
        |n, _| Tensor::randn([n, 4, 8, 10]),
        |x| {
            vec![
                up.forward(x),
                wide.forward(x),
                volume.forward(&x.unsqueeze(1)).max_pool3d(2),
                groups.forward(x),
                x.instance_norm(None, None, 1e-3),
                x.layer_norm([8, 10], None, None, 1e-3),
                x.max_pool2d(window.ceil_mode(true)),
                x.max_pool2d(Window::new(2).dilation(2)),
                x.avg_pool2d(window),
                x.avg_pool2d(window.count_include_pad(false)),
                x.avg_pool2d(window.ceil_mode(true)),
                x.adaptive_avg_pool2d((2, 5)),
                x.adaptive_avg_pool2d(3),
                x.adaptive_max_pool2d((1, 5)),
                x.adaptive_max_pool2d(3),
                x.interpolate([16, 7], Interpolation::Nearest),
                x.interpolate([5, 13], Interpolation::Bilinear { align_corners: false }),
                x.pad([1, 2, 0, 1], PadMode::Reflect),
                x.softmax(1),
            ]
        },
    )?;

    let (first, second) = (Conv2d::new(2, 4, 3).stride(2), Conv1d::new(4, 3, 2).stride(2));
    out.lengths(3..=601).case(
        "any_size",
        &[&["batch", "", "height", "width"]],
        |n, t| Tensor::randn([n, 2, t, t + 3]),
        |x| {
            let y = first.forward(x);
            let line = second.forward(&y.flatten_from(2));
            (y.flatten_from(1), y.adaptive_avg_pool2d(1), line.adaptive_max_pool1d(1), line)
        },
    )
}

fn pointwise(out: &Exporter) -> Result<()> {
    let floats = |n, _| (Tensor::randn([n, 6]) * 2.0, Tensor::rand([6]) + 0.5);
    out.case("floats", &[&["batch"], &[]], floats, |(x, p)| {
        let unary =
            [Tensor::abs, Tensor::sign, Tensor::floor, Tensor::ceil, Tensor::round, Tensor::trunc, Tensor::expm1];
        let smooth = [Tensor::sin, Tensor::cos, Tensor::tanh, Tensor::mish, Tensor::hardswish, Tensor::gelu_tanh];
        let mut all: Vec<_> = unary.iter().chain(&smooth).map(|f| f(x)).collect();
        all.extend([p.log(), p.rsqrt(), p.pow(x), -x / p, x.remainder(p), x.remainder(-p), x.div_floor(-p)]);
        all.extend([x.clamp(-1.0, p), x.elu(0.5), x.ne(x.round()), x.le(p), x.cast(DType::F64).exp(), x / x.size(0)]);
        all.extend([x.sum(), x.mean_axis(0), x.var_axis(1), x.prod_axis(1), x.min_axis(1), x.logsumexp_axis(0)]);
        all
    })?;
    let integers = |n, _| (Tensor::randint(-300, 300, [n, 6]), Tensor::randint(0, 255, [n, 6]).cast(DType::U8));
    out.case("integers", &[&["batch"], &["batch"]], integers, |(x, bytes)| {
        let (a, b) = (x.gt(0), bytes.lt(100));
        let mut all = vec![x.remainder(-7), x.div_floor(7), x.relu(), x.pow(2), x.cast(DType::I32) - 1, bytes + bytes];
        all.extend([
            a.logical_or(&b),
            a.logical_and(&b),
            a.lt(&b),
            x.lt(99).where_cond(&a, &b),
            a.any_axis(1),
            b.sum(),
        ]);
        all.extend([x.max_axis(1), x.argmin(1), bytes.cast(DType::F32) / 255.0, bytes.cast(DType::F16)]);
        all
    })
}

fn movement(out: &Exporter) -> Result<()> {
    let inputs = |n, t| (Tensor::randn([n, t, 4]), Tensor::randint(0, 4, [n, t, 1]));
    out.lengths(2..=601).case("movement", &[&["batch", "sequence"], &["batch", "sequence"]], inputs, |(x, ids)| {
        let (batch, length) = (x.size(0), x.size(1));
        let (largest, places) = x.topk(2, 1);
        vec![
            x.clone(),
            x.narrow(1, 1, length - 2).transpose(0, 2),
            x.select(1, -1),
            Tensor::cat(&[x, &x.flip(2)], 1).reshape((batch * length, 8)),
            Tensor::ones([3]).expand([batch, 3]),
            x.pad([0, 1, 2, 0], PadMode::Constant(1.5)),
            x.gather(2, ids),
            x.index_select(2, &[3, 0]),
            x.scatter_add(2, ids, x),
            x.scatter(2, ids, x),
            x.matmul(&x.t()).tril(0),
            ids.squeeze(2).one_hot(4),
            x.argmax(1),
            x.cumsum(1),
            x.sort(2).0,
            largest,
            places,
            cross_entropy(&x.flatten_axes(0, 1), &ids.flatten()),
        ]
    })
}
