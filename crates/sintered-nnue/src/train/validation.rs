//! The validation positions as a data set.

use sintered::data::{BatchContext, DataLoader, Dataset};
use sintered::{Generator, Result, with_generator};

use super::settings::Settings;
use crate::net::device_of;
use crate::{Encoder, Inputs, PositionBatch};

pub(super) struct ValidationSet<I: Inputs> {
    positions: Vec<I::Position>,
    encoder: Encoder<I>,
    wdl: f32,
}

impl<I: Inputs> Dataset for ValidationSet<I> {
    type Batch = PositionBatch;

    fn len(&self) -> usize {
        self.positions.len()
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<PositionBatch> {
        let positions: Vec<_> = indices.iter().map(|&index| self.positions[index]).collect();
        self.encoder.batch(&positions, self.wdl)
    }
}

/// This rank's loader of `positions`, or `None` if there are none.
pub(super) fn loader<I: Inputs>(
    positions: Vec<I::Position>,
    encoder: Encoder<I>,
    settings: &Settings<'_>,
) -> Result<Option<DataLoader<ValidationSet<I>>>> {
    if positions.is_empty() {
        return Ok(None);
    }
    // Every validation has the blend that the run ends with, so that their losses can be compared.
    let wdl = settings.rates(settings.timeline.total_steps() - 1)?.wdl as f32;
    let dataset = ValidationSet { positions, encoder, wdl };
    // A new loader draws its seed, which must not disturb the network's random numbers.
    let loader = with_generator(&Generator::new(0), || DataLoader::new(dataset, settings.batch_size));
    let loader = loader.shard(settings.group.rank(), settings.group.size()).device(device_of(settings.network));
    // The blend changes when a run is extended, so the run's record has a checksum of the positions instead.
    Ok(Some(loader.without_fingerprint()))
}
