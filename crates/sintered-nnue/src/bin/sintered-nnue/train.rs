//! The `train` command.

use std::path::PathBuf;

use clap::Args;
use sintered::distributed::Group;
use sintered::prelude::*;
use sintered::{Error, Result};
use sintered_nnue::chess::{KingBuckets, Position};
use sintered_nnue::{BulletOptimizer, ChessNetwork, Curve, Data, Output, Status, Trainer};

use crate::config::Config;
use crate::network::{REPORT_POSITIONS, load, report_quantisation_error};
use crate::report::{Stopped, fail, in_file, say};

#[derive(Args)]
#[command(after_help = "Ctrl-C saves the run. The same command then goes on from there, as if it had not stopped.")]
pub struct Train {
    /// See `sintered-nnue config`. Without one, a small network learns from games that it plays itself
    #[arg(value_name = "CONFIG.toml")]
    config: Option<PathBuf>,
    /// cpu, cuda, cuda:<number> or best. With a list such as cuda:0,cuda:1, each device takes a part of every batch
    #[arg(long = "device", value_name = "DEVICE", default_value = "cpu", value_delimiter = ',')]
    devices: Vec<Device>,
    /// Threads for the CPU [default: every core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=512))]
    threads: Option<u16>,
    /// Start again, moving the checkpoints and exports of an earlier run of this name to NAME.old-K
    #[arg(long)]
    restart: bool,
}

/// What all ranks share.
struct SharedSetup {
    config: Config,
    devices: Vec<Device>,
    output: Output,
    /// The weights that a new run starts from, if they are not random.
    start_from: Option<PathBuf>,
    data: Data<Position>,
    validation: Vec<Position>,
}

impl Train {
    pub fn run(self) -> Result<()> {
        if let Some(threads) = self.threads {
            sintered::set_num_threads(threads.into());
        }
        let config = Config::load(self.config.as_deref())?;
        let output = config.output()?.restart(self.restart);
        let start_from = start_from(&config, &output)?;
        let (data, validation) = config.positions()?;
        let setup = SharedSetup { config, devices: self.devices, output, start_from, data, validation };

        let status = match setup.devices.len() {
            1 => setup.train_rank(&Group::solo())?,
            ranks => Group::in_threads(ranks, |group| setup.train_rank(group))?[0],
        };
        say(format!("the loss plot and report.html are in {}", setup.output.run_folder().display()));
        if status.finished { Ok(()) } else { Err(Error::other(Stopped)) }
    }
}

/// The path that `training.start_from` gives, unless there is a checkpoint to resume instead.
fn start_from(config: &Config, output: &Output) -> Result<Option<PathBuf>> {
    let Some(path) = config.training.start_from.as_ref().filter(|_| !output.resumes()) else { return Ok(None) };
    let path = config.resolve(path);
    if output.displaces(&path, config.training.first_superbatch) {
        let cause = "`start_from` names this run's own work, which training would replace";
        let remedy = "give the run another `name` or, for the export NAME-N, a `first_superbatch` above N";
        return Err(in_file(&path, format!("{cause}; {remedy}")));
    }
    Ok(Some(path))
}

impl SharedSetup {
    /// Each rank trains a network of its own, on its own device.
    fn train_rank(&self, group: &Group) -> Result<Status> {
        let config = &self.config;
        manual_seed(config.seed);
        let network = config.network.build()?;
        network.to_device(self.devices[group.rank()])?;
        let optimizer = config.optimizer(&network)?;
        if let Some(path) = &self.start_from {
            load(config, path, &network, Some(&optimizer).filter(|_| !config.training.fresh_optimizer))?;
        }

        let mut trainer = self.trainer(&network, &optimizer)?.group(group);
        if group.rank() == 0 {
            let sample = match self.validation.len().min(REPORT_POSITIONS) {
                0 => self.data.first(REPORT_POSITIONS)?,
                count => self.validation[..count].to_vec(),
            };
            let network = &network;
            trainer = trainer.on_export(move |folder| report_quantisation_error(folder, network, &sample));
            let devices = self.devices.iter().map(Device::to_string).collect::<Vec<_>>().join(", ");
            say(format!("training {}, with {} weights, on {devices}", config.network, network.parameters().numel()));
        }
        trainer.fit(&self.data)
    }

    fn trainer<'a>(
        &self,
        network: &'a ChessNetwork,
        optimizer: &'a BulletOptimizer,
    ) -> Result<Trainer<'a, KingBuckets>> {
        let (config, training) = (&self.config, &self.config.training);
        let mut trainer = Trainer::new(network, optimizer, config.encoder()?)
            .superbatches(training.superbatches)
            .first_superbatch(training.first_superbatch)
            .batches_per_superbatch(training.batches_per_superbatch)
            .batch_size(training.batch_size)
            .seed(config.seed)
            .validation(self.validation.clone())
            .output(self.output.clone());
        if let Some(lr) = &config.lr {
            trainer = trainer.lr(config.in_section("lr", lr.curve(Curve::linear))?);
        }
        if let Some(wdl) = &config.wdl {
            trainer = trainer.wdl(config.in_section("wdl", wdl.curve(Curve::ramp))?);
        }
        if let Some(workers) = config.data.workers {
            trainer = trainer.workers(workers);
        }
        match training.loss_power {
            // The default loss squares by one multiplication, which is faster than a power.
            2.0 => Ok(trainer),
            power @ 1.0..=16.0 => Ok(trainer.power(power)),
            power => config.in_section("training", fail(format!("`loss_power` must be from 1 to 16, not {power}"))),
        }
    }
}
