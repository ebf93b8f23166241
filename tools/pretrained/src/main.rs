//! Sintered's side of `agree.py` and `speed.py`.

mod outputs;
mod text;
mod timing;

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use sintered_models::{Source, WeightFormat};

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Resnet,
    Encoder,
    Language,
    Lora,
}

#[derive(Clone, Copy, ValueEnum)]
enum Weights {
    Stored,
    F32,
    F16,
    Int8,
}

/// Runs a pretrained model.
#[derive(Parser)]
struct Args {
    kind: Kind,
    /// The model's folder
    model: PathBuf,
    /// How to hold its matrices
    #[arg(long, value_enum, default_value = "stored")]
    weights: Weights,
    #[command(subcommand)]
    job: Job,
}

#[derive(Subcommand)]
enum Job {
    /// Reads the inputs in a folder, and writes there what the model gives, and the model itself
    Outputs { folder: PathBuf },
    /// Prints the milliseconds of a step and the memory that loading took, as JSON
    Time(timing::Workload),
    /// Answers a question about text, whose details are JSON on standard input
    Text { question: text::Question },
}

fn main() -> sintered::Result<()> {
    let args = Args::parse();
    let source = Source::new(&args.model).weights(match args.weights {
        Weights::Stored => WeightFormat::Stored,
        Weights::F32 => WeightFormat::F32,
        Weights::F16 => WeightFormat::F16,
        Weights::Int8 => WeightFormat::Int8,
    });
    match args.job {
        Job::Outputs { folder } => outputs::write(args.kind, &source, &folder),
        Job::Time(workload) => workload.time(args.kind, &source),
        Job::Text { question } => text::answer(question, &source),
    }
}
