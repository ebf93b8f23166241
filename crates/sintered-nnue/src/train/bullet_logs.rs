//! bullet's log format, which has a line `superbatch,batch,loss` for every 32 batches.

use std::fmt::Write;
use std::path::Path;

use sintered::Result;

use super::timeline::{Moment, Timeline};
use crate::formats::InputFile;

/// A line has the mean loss of this many batches. The last line of a superbatch may have that of fewer.
pub(super) const BATCHES_PER_LINE: u64 = 32;

/// The log of `losses`, each of which comes with its step.
pub(super) fn format(losses: &[(u64, f64)], timeline: Timeline) -> Vec<u8> {
    let mut text = String::new();
    for &(step, loss) in losses {
        let Moment { superbatch, batches } = timeline.moment(step);
        let _ = writeln!(text, "{superbatch},{batches},{}", loss as f32);
    }
    text.into_bytes()
}

/// The losses in the log at `path` up to `last_step`, each with its step. Without a file there are none.
pub(super) fn read(path: &Path, timeline: Timeline, last_step: u64) -> Result<Vec<(u64, f64)>> {
    let mut losses = Vec::new();
    if !path.exists() {
        return Ok(losses);
    }
    let mut input = InputFile::open(path)?;
    let parse_line = |line: &str| parse(line).ok_or_else(|| "expected `superbatch,batch,loss`".to_owned());
    while let Some(((moment, loss), _)) = input.line(parse_line)? {
        losses.push((timeline.step(moment), loss));
    }
    // A run that was killed may have logged steps after its checkpoint.
    losses.retain(|&(step, _)| step <= last_step);
    Ok(losses)
}

fn parse(line: &str) -> Option<(Moment, f64)> {
    let mut fields = line.splitn(3, ',').map(str::trim);
    let moment = Moment { superbatch: fields.next()?.parse().ok()?, batches: fields.next()?.parse().ok()? };
    Some((moment, fields.next()?.parse::<f32>().ok()?.into()))
}
