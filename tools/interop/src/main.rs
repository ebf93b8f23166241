//! Sintered's side of the checks against PyTorch, NumPy and ONNX Runtime. The scripts beside it run it.

mod awkward;
mod exporter;
mod exports;
mod sizes;

use std::path::PathBuf;

use clap::Parser;
use sintered::io::{TensorFile, read_npy, write_npy};
use sintered::prelude::*;

#[derive(Parser)]
enum Command {
    /// Reads a file of tensors and writes it again. The new name decides the format.
    Convert { from: PathBuf, to: PathBuf },
    /// Loads weights into the small CNN, runs it on a .npy file, and saves the result and the weights.
    Run { weights: PathBuf, input: PathBuf, output: PathBuf, saved: PathBuf },
    /// Writes NAME.onnx for each test function, and NAME.SIZES.npz with its inputs and outputs at several sizes.
    Export { folder: PathBuf },
}

fn main() -> sintered::Result<()> {
    manual_seed(0);
    match Command::parse() {
        Command::Convert { from, to } => match to.extension().and_then(|ending| ending.to_str()) {
            Some("npy") => write_npy(&read_npy(from)?, to),
            Some("json") => TensorFile::read(from)?.write_sharded(to, 64),
            _ => TensorFile::read(from)?.write(to),
        },
        Command::Run { weights, input, output, saved } => {
            let (model, x) = (exports::cnn(), read_npy(input)?);
            load(&model, weights)?;
            write_npy(&evaluating(|| model.forward(&x)), output)?;
            save(&model, saved)
        }
        Command::Export { folder } => exports::write_all(&folder),
    }
}
