//! The commands on a trained network: `eval` and `export`.

use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};
use sintered::Result;
use sintered::train::Checkpoint;
use sintered_nnue::SelfPlay;
use sintered_nnue::chess::{Board, Position};
use sintered_nnue::export::{IntegerNetwork, Weights, load_optimizer, load_weights, trained_as};
use sintered_nnue::formats::{Filter, Format};
use sintered_nnue::{Architecture, BulletOptimizer, ChessNetwork, GameResult};

use crate::config::Config;
use crate::report::{fail, in_file, say};

/// How many positions the error of quantising is measured on.
pub const REPORT_POSITIONS: usize = 10_000;
const START: &str = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1";

#[derive(Args)]
pub struct Eval {
    /// A quantised.bin, or the folder that holds it
    net: PathBuf,
    /// One or more FENs, `startpos`, or `-` to read a FEN from each line of standard input
    #[arg(required = true)]
    fen: Vec<String>,
    /// The config that describes the network, if there is no quantised.json beside it, as with bullet's
    #[arg(long)]
    config: Option<PathBuf>,
    /// Print the float network's score too, from the optimiser_state beside NET
    #[arg(long)]
    float: bool,
}

impl Eval {
    pub fn run(self, out: &mut impl Write) -> Result<()> {
        let (integers, float) = self.networks()?;
        let encoder = integers.architecture().encoder()?;
        let mut print = |line: &str| -> Result<()> {
            let fen = line.trim_start_matches('\u{feff}').trim();
            let position = parse_position(fen)?;
            let score = integers.evaluate(&position).or_else(|cause| fail(format!("{fen}: {cause}")))?;
            let Some(float) = &float else { return Ok(writeln!(out, "{score}")?) };
            let exact = encoder.evaluate(float, &[position])?.item() * f64::from(integers.architecture().scale);
            Ok(writeln!(out, "{score} {exact:.2}")?)
        };
        if self.fen == ["-"] {
            let is_fen = |line: &&str| !line.trim().is_empty() && !line.trim_start().starts_with('#');
            return io::stdin()
                .lock()
                .lines()
                .try_for_each(|line| line?.split('\r').filter(is_fen).try_for_each(&mut print));
        }
        // A FEN that was not quoted comes as several words.
        let fens = self.fen.chunk_by(|_, next| !next.contains('/') && next != "startpos");
        fens.map(|words| words.join(" ")).try_for_each(|fen| print(&fen))
    }

    fn networks(&self) -> Result<(IntegerNetwork, Option<ChessNetwork>)> {
        let file = if self.net.is_dir() { self.net.join("quantised.bin") } else { self.net.clone() };
        let integers = match &self.config {
            Some(path) => {
                let config = Config::load(Some(path))?;
                IntegerNetwork::load_as(&file, &config.save_list()?.layout(&Weights::of(&config.network.build()?))?)?
            }
            None if file.exists() && !file.with_extension("json").exists() => {
                let layout = file.with_extension("json");
                return Err(in_file(
                    &file,
                    format!("there is no {} to describe it; give its --config", layout.display()),
                ));
            }
            None => IntegerNetwork::load(&file)?,
        };
        let float = self.float.then(|| integers.architecture().build()).transpose()?;
        float.iter().try_for_each(|float| load_weights(file.with_file_name("optimiser_state/weights.bin"), float))?;
        Ok((integers, float))
    }
}

/// From `startpos`, a FEN, or a line of the text format.
fn parse_position(line: &str) -> Result<Position> {
    line.parse().or_else(|_| {
        let fen = line.split('|').next().unwrap_or(line).trim().trim_matches('"');
        let board: Board = if fen == "startpos" { START } else { fen }.parse()?;
        Ok(Position::new(&board, 0, GameResult::Draw))
    })
}

#[derive(Args)]
pub struct Export {
    /// The config with the network's shape and its [export] section [default: that of `train` without one]
    #[arg(value_name = "CONFIG.toml")]
    config: Option<PathBuf>,
    /// A folder NAME-N of ours or of bullet's, a weights.bin, a raw.bin or a checkpoint [default: the run's latest]
    #[arg(long)]
    from: Option<PathBuf>,
    /// The folder to write into [default: NAME-export, beside the run]
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// Replace the network that is in that folder
    #[arg(short, long)]
    force: bool,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let config = Config::load(self.config.as_deref())?;
        let (network, list, output) = (config.network.build()?, config.save_list()?, config.output()?);
        let run = output.run_folder();
        let none = || in_file(&run, "there is no checkpoint here; train first, or name the weights with --from");
        let from = self.from.or_else(|| output.latest_checkpoint()).ok_or_else(none)?;
        let trained = if is_checkpoint(&from) {
            recorded_network(&config, &Checkpoint::read(&from)?)
        } else {
            trained_as(&from)?
        };
        if let Some(Err(cause)) = trained.map(|trained| config.network.check_trained_as(&trained)) {
            return Err(in_file(&from, format!("{cause}; export it with the config that trained it")));
        }
        load(&config, &from, &network, None)?;
        let sample = match config.has_files() {
            true => config.training_data()?.first(REPORT_POSITIONS)?,
            false => SelfPlay::new(100, 0).positions(&Filter::usual(Format::Viri))?,
        };

        let folder = self.output.unwrap_or_else(|| run.with_file_name(format!("{}-export", config.name())));
        let weights = Weights::of(&network);
        if self.force { list.overwrite(&weights, &folder) } else { list.write(&weights, &folder) }?;
        say(format!("exported {} to {}\n{}", from.display(), folder.display(), list.layout(&weights)?));
        report_quantisation_error(&folder, &network, &sample)
    }
}

fn is_checkpoint(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors")
}

/// The network in a checkpoint's settings. What they leave out is taken from the config.
fn recorded_network(config: &Config, checkpoint: &Checkpoint) -> Option<Architecture> {
    let mut network = json!(config.network);
    for (key, value) in network.as_object_mut()? {
        if let Some(text) = checkpoint.setting(&format!("network.{key}")) {
            *value = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
        }
    }
    serde_json::from_value(network).ok()
}

/// Loads weights from wherever they may be. Only a folder has an optimiser's state in bullet's form.
pub fn load(config: &Config, path: &Path, network: &ChessNetwork, optimizer: Option<&BulletOptimizer>) -> Result<()> {
    if is_checkpoint(path) {
        let checkpoint = Checkpoint::read(path)?;
        if let Some(Err(cause)) =
            recorded_network(config, &checkpoint).map(|trained| config.network.check_can_load(&trained))
        {
            return Err(in_file(path, format!("{cause}; make them agree")));
        }
        checkpoint.load("network", network)
    } else if path.file_name().is_some_and(|name| name == "raw.bin") {
        config.save_list()?.load_raw(path, network)
    } else {
        load_weights(path, network)?;
        optimizer.filter(|_| path.is_dir()).map_or(Ok(()), |optimizer| load_optimizer(path, network, optimizer))
    }
}

/// Reads an export back, and says how far it is from the float network.
pub fn report_quantisation_error(folder: &Path, network: &ChessNetwork, positions: &[Position]) -> Result<()> {
    match IntegerNetwork::load(folder) {
        Ok(integers) => say(format!("error of quantising: {}", integers.compare(network, positions)?)),
        // A save list may well be one that only its own engine can evaluate.
        Err(cause) => say(format!("the error of quantising is not measured: {cause}")),
    }
    Ok(())
}
