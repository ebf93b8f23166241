//! Checksums that tell whether data is still what a run was trained on.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use crc32c::crc32c_append;
use serde::{Deserialize, Serialize};

use crate::Sample;

/// How many bytes are read, of all the files together. Files of hundreds of GB are usual, so larger ones are sampled.
const BUDGET: u64 = 256 << 20;
/// A sampled file is read at this many evenly spaced places, which include its start and its end.
const SAMPLES: u64 = 64;
const MIN_SAMPLE_BYTES: u64 = 4096;

/// The checksum of one file, or of one list in memory.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checksum {
    pub name: String,
    pub crc32c: u32,
}

/// The CRC-32C of the first `size` bytes of a file that shares the budget with others, `files` in all.
pub(super) fn checksum_of_file(path: &Path, size: u64, files: usize) -> io::Result<u32> {
    let sample_bytes = (BUDGET / SAMPLES / files as u64).max(MIN_SAMPLE_BYTES).min(size);
    let samples = size.div_ceil(sample_bytes.max(1)).min(SAMPLES);
    let (mut file, mut bytes, mut sum) = (File::open(path)?, vec![0; sample_bytes as usize], 0);
    for sample in 0..samples {
        let offset = u128::from(size - sample_bytes) * u128::from(sample) / u128::from(samples - 1).max(1);
        file.seek(SeekFrom::Start(offset as u64))?;
        file.read_exact(&mut bytes)?;
        sum = crc32c_append(sum, &bytes);
    }
    Ok(sum)
}

/// The CRC-32C of the scores and the outcomes, in their order. They are all that the positions of every game have.
pub(crate) fn checksum_of_labels(positions: &[impl Sample]) -> u32 {
    let mut bytes = Vec::new();
    positions.chunks(4096).fold(0, |sum, positions| {
        bytes.clear();
        for position in positions {
            bytes.extend(position.score().to_le_bytes());
            bytes.push(position.outcome() as u8);
        }
        crc32c_append(sum, &bytes)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_within_the_budget_is_read_whole_and_a_larger_one_at_both_ends() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let sum = |size: usize, changed: Option<usize>| {
            let mut bytes = vec![0; size];
            changed.inspect(|&at| bytes[at] = 1);
            std::fs::write(&file, bytes).unwrap();
            checksum_of_file(file.path(), size as u64, 1 << 20).unwrap()
        };
        assert_eq!(sum(0, None), 0);
        for size in [1, 4097, 64 * 4096 - 1] {
            for at in (0..size).step_by(4095).chain([size - 1]) {
                assert_ne!(sum(size, Some(at)), sum(size, None), "byte {at} of {size}");
            }
        }
        let large = 1 << 20;
        assert!([0, large - 1].iter().all(|&at| sum(large, Some(at)) != sum(large, None)));
    }
}
