//! A small GPT learns a text byte by byte, and then writes more like it.
//!
//!     cargo run --release --example char_gpt [-- FILE.. --steps 5000 --resume]

use std::path::{Path, PathBuf};

use clap::Parser;
use sintered::prelude::*;

const VOCAB: usize = 256;
const CONTEXT: usize = 64;
const WIDTH: usize = 96;
const HEADS: usize = 4;

/// Trains a GPT on the bytes of a text.
#[derive(Parser)]
struct Args {
    /// The text [default: this repository's docs]
    files: Vec<PathBuf>,
    /// How many batches to train on
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(10..))]
    steps: u32,
    /// Where to keep checkpoints
    #[arg(long, value_name = "DIR", default_value = "runs/char_gpt")]
    out: PathBuf,
    /// Go on from the last checkpoint under --out, if there is one, instead of replacing it
    #[arg(long)]
    resume: bool,
    /// Where to run: cpu, cuda, cuda:N or best
    #[arg(long, default_value = "cpu")]
    device: Device,
}

#[derive(Module)]
struct Gpt {
    tokens: Embedding,
    body: TransformerEncoder,
    head: Linear,
}

impl Gpt {
    fn new() -> Self {
        let config = TransformerConfig::new(WIDTH, HEADS).feedforward(4 * WIDTH).activation(Tensor::gelu_tanh);
        let config = config.norm_first(true).rotary(RotaryPositions::new(WIDTH / HEADS));
        let body = TransformerEncoder::new(&config, 2).final_norm(true);
        Self { tokens: Embedding::new(VOCAB, WIDTH), body, head: Linear::new(WIDTH, VOCAB) }
    }

    /// The cross-entropy of predicting each byte of `[batch, CONTEXT + 1]` from those before it.
    fn loss(&self, windows: &Tensor) -> Tensor {
        let x =
            self.body.forward_masked(&self.tokens.forward(&windows.narrow(1, 0, CONTEXT)), &AttentionMask::causal());
        cross_entropy(&self.head.forward(&x).flatten_axes(0, 1), &windows.narrow(1, 1, CONTEXT).flatten())
    }

    /// `prompt`, continued to `len` bytes.
    fn write(&self, prompt: &[u8], len: usize, device: Device) -> Vec<u8> {
        let (cache, sampler) = (self.body.new_cache(1, CONTEXT), Sampler::new().temperature(0.7).top_p(0.95));
        let next = compile(|bytes: &Tensor| {
            let x = self.body.forward_cached(&self.tokens.forward(bytes), &cache, &AttentionMask::none());
            sampler.sample(&self.head.forward(&x.select(0, -1)))
        });
        let (mut text, mut unseen) = (prompt.to_vec(), prompt.len());
        while text.len() < len {
            // The model was not trained on a longer context, so a full KV cache is refilled from its last half.
            if cache.len() == CONTEXT {
                cache.clear();
                unseen = CONTEXT / 2;
            }
            text.push(next.call(&Tensor::from_slice(&text[text.len() - unseen..], unseen).to(device)).item() as u8);
            unseen = 1;
        }
        text
    }
}

/// Random stretches of a text.
fn windows(text: &Tensor, count: usize) -> Tensor {
    let places = Tensor::randint(0, (text.numel() - CONTEXT) as i64, [count, 1]) + Tensor::arange(CONTEXT + 1);
    text.index_select(0, &places.flatten()).reshape(places.shape())
}

fn main() -> sintered::Result<()> {
    let Args { mut files, steps, out, resume, device } = Args::parse();
    if files.is_empty() {
        let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").read_dir()?.flatten();
        files =
            docs.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|kind| kind == "md")).collect();
        files.sort();
    }
    let mut bytes = Vec::new();
    for file in &files {
        bytes.extend(std::fs::read(file).map_err(|why| sintered::Error::other(format!("{}: {why}", file.display())))?);
    }
    let (len, needed) = (bytes.len(), 100 * CONTEXT);
    if len < needed {
        return Err(sintered::Error::other(format!("the text has {len} bytes, but at least {needed} are needed")));
    }
    let text = Tensor::from_slice(&bytes, len).cast(DType::I64);
    let (train, test) = (text.narrow(0, 0, len - len / 10), text.narrow(0, len - len / 10, len / 10));

    manual_seed(0);
    let model = Gpt::new();
    model.to_device(device)?;
    let opt = AdamW::new(model.parameters(), 0.0).weight_decay(0.1);
    let step = compile(|windows: &Tensor| {
        let loss = model.loss(windows);
        opt.zero_grad();
        loss.backward();
        opt.step();
        loss
    });
    // The windows are drawn from this thread's generator, which every checkpoint holds.
    let state = RunState::new().with("model", &model).with("opt", &opt);
    let mut checkpoints = Checkpoints::open(out)?.setting("--steps", steps).setting("the length of the text", len);
    let resumed = if resume { checkpoints.resume(&state)? } else { checkpoints.set_aside().map(|()| None)? };
    let stop = StopSignal::catch()?;
    for i in resumed.map_or(0, |resumed| resumed.step() as u32) + 1..=steps {
        opt.set_lr(4e-3 * f64::from(steps + 1 - i) / f64::from(steps));
        let loss = step.call(&windows(&train, 16).to(device));
        if i % (steps / 10) == 0 {
            println!("step {i:4}: loss {:.2}", loss.item());
        }
        let stopping = stop.requested();
        if i % 100 == 0 || i == steps || stopping {
            checkpoints.save(i.into(), &state)?;
        }
        if stopping {
            return Err(sintered::Error::other("stopped by a signal; the run is saved, and --resume goes on"));
        }
    }
    drop(stop);

    model.eval();
    let written = no_grad(|| model.write(&bytes[..8], 400, device));
    // A model can write any byte, including control characters, which are not safe to print.
    let shown = String::from_utf8_lossy(&written).replace(|c: char| c.is_control() && c != '\n', " ");
    println!("\n{shown}\n");

    // A model that ignores the context can do no better than each byte's frequency.
    let counts = Tensor::ones(VOCAB).index_add(0, &train, &Tensor::ones(train.numel()));
    let baseline = -(&counts / counts.sum()).log().index_select(0, &test).mean().item();
    let loss = no_grad(|| model.loss(&windows(&test, 128).to(device))).item();
    println!("loss on unseen text {loss:.2}, against {baseline:.2} for byte frequencies");
    assert!(loss < 0.9 * baseline, "the model did not learn");
    Ok(())
}
