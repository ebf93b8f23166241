//! The `sintered-nnue` command: its arguments, and how it ends.

#![forbid(unsafe_code)]

mod config;
mod data;
mod files;
mod network;
mod report;
mod schedule;
mod stats;
mod train;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use sintered::Error;

/// Trains NNUE networks for chess engines, with bullet's data formats, recipes and output files.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  sintered-nnue train                             try it, on games that it plays itself
  sintered-nnue config > net.toml                 start a config of your own
  sintered-nnue data stats games.binpack          see what a file holds
  sintered-nnue train net.toml                    train, or go on after a stop
  sintered-nnue eval checkpoints/net-40 startpos  the score that your engine should give";

#[derive(Subcommand)]
enum Command {
    /// Train a network, or go on with a run that was stopped
    Train(train::Train),
    /// Print a quantised network's score of a position, in centipawns for the side to move
    Eval(network::Eval),
    /// Write quantised.bin and raw.bin from a checkpoint of ours or of bullet's
    Export(network::Export),
    /// Inspect, check, convert, shuffle and interleave files of positions
    #[command(subcommand)]
    Data(data::Command),
    /// Print an example config, with every key explained
    Config,
}

fn main() -> ExitCode {
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(u8::from(usage.use_stderr()));
        }
    };
    let out = &mut io::stdout();
    let outcome = match command {
        Command::Train(train) => train.run(),
        Command::Eval(eval) => eval.run(out),
        Command::Export(export) => export.run(),
        Command::Data(command) => command.run(out),
        Command::Config => out.write_all(config::EXAMPLE.as_bytes()).map_err(Error::from),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whatever was reading has seen enough.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref::<report::Stopped>().is_some() => ExitCode::from(130),
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
