//! Every reader on damaged files. `SINTERED_NNUE_MUTATIONS` sets how many each is given.

use sintered_nnue::chess::{KingBuckets, MaterialBuckets, Position};
use sintered_nnue::formats::{FileEntry, Filter, Format, Reader};
use sintered_nnue::{Inputs, OutputBuckets};

use crate::support::{FORMATS, games};

pub fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    for _ in 0..random.usize(1..4) {
        let Some(at) = random.choice(0..bytes.len()) else { return };
        let other = bytes[random.usize(..bytes.len())];
        match random.u8(..12) {
            0..5 => bytes[at] ^= 1 << random.u8(..8),
            5 => bytes[at] = random.u8(..),
            6 | 7 => bytes[at] = other,
            8 => bytes[at..].iter_mut().take(random.usize(1..9)).for_each(|byte| *byte = 255 * (other & 1)),
            9 => bytes.insert(at, other),
            10 => _ = bytes.remove(at),
            _ => bytes.truncate(at),
        }
    }
}

#[test]
fn a_damaged_file_gives_valid_positions_or_an_error_with_its_place() {
    let count = std::env::var("SINTERED_NNUE_MUTATIONS").map_or(4000, |count| count.parse().unwrap());
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(0));
    let (inputs, buckets) = (KingBuckets::mirrored(&[1; 32]).unwrap(), MaterialBuckets::new(32).unwrap());
    for format in FORMATS {
        let samples: Vec<Vec<u8>> = match format {
            Format::Viri | Format::Binpack => {
                (0..12).map(|seed| std::fs::read(games(&folder, format, 1, seed)).unwrap()).collect()
            }
            Format::Text => std::fs::read_to_string(games(&folder, format, 3, 0))
                .unwrap()
                .lines()
                .map(|line| format!("{line}\n").repeat(2).into())
                .collect(),
            _ => std::fs::read(games(&folder, format, 3, 0)).unwrap().chunks(64).map(Vec::from).collect(),
        };
        let mut refused = 0;
        for _ in 0..count {
            let (mut bytes, mut last) = (random.choice(&samples).unwrap().clone(), None);
            mutate(&mut bytes, &mut random);
            let visit = |entry: &FileEntry<'_>| {
                let position = *last.insert(entry.position());
                inputs.for_each(&position, |a, b| assert!(a.max(b) < inputs.features()));
                assert!(buckets.bucket(&position) < 32);
                Filter::usual(Format::Binpack).keeps(entry);
            };
            if let Err(error) =
                Reader::from_bytes("damaged", bytes, format).and_then(|mut reader| reader.for_each(visit))
            {
                let place = if format == Format::Text { "damaged: line " } else { "damaged: byte offset " };
                assert!(error.to_string().starts_with(place), "{error}");
                refused += 1;
            }
            // Text is checked by other code than the binary formats are.
            last.inspect(|last| assert_eq!(last.to_string().parse::<Position>().unwrap().kings(), last.kings()));
        }
        println!("{format}: {refused} of {count} refused");
        assert!(refused > count / 2 && refused < count, "{format}: {refused} of {count} were refused");
    }
}
