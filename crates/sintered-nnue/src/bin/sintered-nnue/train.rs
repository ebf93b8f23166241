//! The `train` command.

use std::path::PathBuf;

use clap::Args;
use sintered::prelude::*;
use sintered::{Error, Result};
use sintered_nnue::{Curve, Trainer};

use crate::config::Config;
use crate::files::{Stopped, in_file};
use crate::network::{REPORT_POSITIONS, load, report};
use crate::{fail, say};

#[derive(Args)]
#[command(after_help = "Ctrl-C saves the run. The same command then goes on from there, as if it had not stopped.")]
pub struct Train {
    /// See `sintered-nnue config`. Without one, a small network learns from games that it plays itself
    #[arg(value_name = "CONFIG.toml")]
    config: Option<PathBuf>,
    /// cpu, cuda, cuda:<number> or best
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Threads for the CPU [default: every core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=512))]
    threads: Option<u16>,
    /// Start again, moving the checkpoints and exports of an earlier run of this name to NAME.old-K
    #[arg(long)]
    restart: bool,
}

impl Train {
    pub fn run(self) -> Result<()> {
        self.threads.into_iter().for_each(|threads| sintered::set_num_threads(threads.into()));
        let config = Config::load(self.config.as_deref())?;
        let training = &config.training;
        manual_seed(config.seed);
        let network = config.network.build()?;
        network.to_device(self.device)?;
        let optimizer = config.optimizer(&network)?;
        let output = config.output()?.restart(self.restart);
        let folder = output.run_folder();
        if let Some(path) = training.start_from.as_ref().filter(|_| !output.resumes()) {
            let path = config.resolve(path);
            if output.displaces(&path, training.first_superbatch) {
                let cause = "`start_from` names this run's own work, which training would replace";
                let remedy = "give the run another `name` or, for the export NAME-N, a `first_superbatch` above N";
                return Err(in_file(&path, format!("{cause}; {remedy}")));
            }
            load(&config, &path, &network, Some(&optimizer).filter(|_| !training.fresh_optimizer))?;
        }

        let mut trainer = Trainer::new(&network, &optimizer, config.encoder()?)
            .superbatches(training.superbatches)
            .first_superbatch(training.first_superbatch)
            .batches_per_superbatch(training.batches_per_superbatch)
            .batch_size(training.batch_size)
            .seed(config.seed)
            .output(output);
        if let Some(lr) = &config.lr {
            trainer = trainer.lr(config.blame("lr", lr.curve(Curve::linear))?);
        }
        if let Some(wdl) = &config.wdl {
            trainer = trainer.wdl(config.blame("wdl", wdl.curve(Curve::ramp))?);
        }
        if let Some(workers) = config.data.workers {
            trainer = trainer.workers(workers);
        }
        trainer = match training.loss_power {
            2.0 => trainer,
            power @ 1.0..=16.0 => trainer.power(power),
            power => config.blame("training", fail(format!("`loss_power` must be from 1 to 16, not {power}")))?,
        };

        let (data, validation) = config.positions()?;
        let sample = match validation.len().min(REPORT_POSITIONS) {
            0 => data.first(REPORT_POSITIONS)?,
            count => validation[..count].to_vec(),
        };
        say(format!("training {}, with {} weights, on {}", config.network, network.parameters().numel(), self.device));
        let end = trainer.validation(validation).on_export(|folder| report(folder, &network, &sample)).fit(&data)?;
        say(format!("the loss plot is {}", folder.join("loss.svg").display()));
        if end.finished { Ok(()) } else { Err(Error::other(Stopped)) }
    }
}
