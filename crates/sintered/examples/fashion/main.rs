//! Trains a small convolutional network on Fashion-MNIST.
//!
//!     cargo run --release --example fashion
//!     cargo run --release --example fashion -- --data FOLDER --epochs 2 --resume

mod images;
mod report;

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use sintered::prelude::*;
use sintered::train::Progress;

const BATCH_SIZE: usize = 128;
const PEAK_RATE: f64 = 2e-3;
const STEPS_A_CHECKPOINT: usize = 20;

/// Trains a small convolutional network on Fashion-MNIST.
#[derive(Parser)]
#[command(name = "fashion")]
struct Args {
    /// A folder with the four IDX files of Fashion-MNIST or MNIST [default: 12,000 embedded images]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// How many times to go through the training images
    #[arg(long, value_name = "N", default_value = "3")]
    epochs: NonZeroUsize,
    /// Fixes the first weights and the order of the images
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Where to write weights.safetensors, loss.svg and checkpoints
    #[arg(long, value_name = "DIR", default_value = "runs/fashion")]
    out: PathBuf,
    /// Go on from the last checkpoint under --out, if there is one, instead of replacing it
    #[arg(long)]
    resume: bool,
    /// Run each op as it is called, instead of compiling the step
    #[arg(long)]
    eager: bool,
    /// What products round their factors to: f32, tf32, bf16, or f16 with loss scaling
    #[arg(long, value_name = "NAME", default_value = "f32")]
    precision: Precision,
    /// Where to run: cpu, cuda, cuda:N or best
    #[arg(long, default_value = "cpu")]
    device: Device,
}

#[derive(Module)]
struct Cnn {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    fc1: Linear,
    fc2: Linear,
}

impl Cnn {
    fn new() -> Self {
        Self {
            conv1: Conv2d::new(1, 32, 3).padding(1).without_bias(),
            bn1: BatchNorm2d::new(32),
            conv2: Conv2d::new(32, 64, 3).padding(1).without_bias(),
            bn2: BatchNorm2d::new(64),
            fc1: Linear::new(64 * 7 * 7, 128),
            fc2: Linear::new(128, 10),
        }
    }

    /// Maps `[n, 28, 28]` bytes to `[n, 10]` logits.
    fn forward(&self, pixels: &Tensor) -> Tensor {
        let x = pixels.cast(DType::F32).unsqueeze(1) / 255.0;
        let x = self.bn1.forward(&self.conv1.forward(&x)).relu().max_pool2d(2);
        let x = self.bn2.forward(&self.conv2.forward(&x)).relu().max_pool2d(2);
        self.fc2.forward(&self.fc1.forward(&x.flatten_from(1)).relu())
    }
}

/// Trains the model, and returns the loss of each step, or `None` if a signal stopped it.
fn train(model: &Cnn, data: TensorDataset, args: &Args) -> sintered::Result<Option<Vec<f64>>> {
    let epochs = args.epochs.get();
    let loader = DataLoader::new(data, BATCH_SIZE).shuffle(true).device(args.device);
    let opt = AdamW::new(model.parameters(), PEAK_RATE);
    let steps = epochs.saturating_mul(loader.len());
    let scheduler = Scheduler::new(&opt, OneCycle::new(PEAK_RATE, steps));
    let scaler = (Precision::current() == Precision::F16).then(LossScaler::new);
    let step = |batch: &Batch| {
        let loss = cross_entropy(&model.forward(&batch.inputs), &batch.targets);
        opt.zero_grad();
        if let Some(scaler) = &scaler {
            scaler.scale(&loss).backward();
            scaler.step(&opt);
        } else {
            loss.backward();
            opt.step();
        }
        loss
    };
    let compiled = compile(step);

    let history = Buffer::resizable(Tensor::zeros([0]).cast(DType::F64));
    let state = (RunState::new().with("model", model).with("opt", &opt).with("scheduler", &scheduler))
        .with("scaler", &scaler)
        .with("loader", &loader)
        .with("losses", &history);
    let mut checkpoints = (Checkpoints::open(args.out.join("checkpoints"))?.setting("--epochs", epochs))
        .setting("--seed", args.seed)
        .setting("--precision", args.precision);
    if !args.resume {
        checkpoints.set_aside()?;
    } else if let Some(resumed) = checkpoints.resume(&state)? {
        println!("resuming after step {}", resumed.step());
    }

    let stop = StopSignal::catch()?;
    let mut losses = history.tensor().to_vec::<f64>();
    let mut progress = Progress::new(losses.len() as u64, Some(steps as u64));
    for epoch in loader.next_epoch() as usize..epochs {
        for batch in loader.iter() {
            let loss = if args.eager { step(&batch?) } else { compiled.call(&batch?) }.item();
            scheduler.step();
            losses.push(loss);
            let (done, stopping) = (losses.len(), stop.requested());
            progress.show(format_args!("loss {loss:.4}"));
            progress.advance_to(done as u64);
            if done % STEPS_A_CHECKPOINT == 0 || done == steps || stopping {
                history.set(Tensor::from_slice(&losses, done));
                checkpoints.save(done as u64, &state)?;
            }
            if stopping {
                return Ok(None);
            }
        }
        let loss = report::recent_mean(&losses, loader.len());
        progress.println(format_args!("epoch {}/{epochs}  step {}  loss {loss:.4}", epoch + 1, losses.len()));
    }
    Ok(Some(losses))
}

/// The share of `data` that the model gets right.
fn accuracy(model: &Cnn, data: TensorDataset, device: Device) -> sintered::Result<f64> {
    model.eval();
    let (total, mut correct) = (data.len(), 0.0);
    for batch in DataLoader::new(data, BATCH_SIZE).device(device).iter() {
        let Batch { inputs, targets } = batch?;
        let guesses = no_grad(|| model.forward(&inputs)).argmax(-1);
        correct += guesses.eq(&targets).cast(DType::F32).sum().item();
    }
    Ok(correct / total as f64)
}

fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    let [train_set, test_set] = args.data.as_deref().map_or_else(images::embedded, images::from_folder)?;
    std::fs::create_dir_all(&args.out).map_err(|cause| format!("{}: {cause}", args.out.display()))?;
    println!("training on {} images, testing on {}", train_set.len(), test_set.len());

    manual_seed(args.seed);
    let model = Cnn::new();
    model.to_device(args.device)?;
    let losses =
        train(&model, train_set, args)?.ok_or("stopped by a signal; the run is saved, and --resume goes on")?;

    save(&model, args.out.join("weights.safetensors"))?;
    report::plot(&losses, &args.out.join("loss.svg"))?;
    println!("wrote weights.safetensors and loss.svg to {}", args.out.display());
    println!("test accuracy: {:.1}%", 100.0 * accuracy(&model, test_set, args.device)?);
    Ok(())
}

fn main() -> ExitCode {
    let args = Args::parse();
    with_precision(args.precision, || run(&args))
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
