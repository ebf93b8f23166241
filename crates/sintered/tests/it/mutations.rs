//! Every reader of binary files, on damaged copies of good files. It may accept or refuse each, but must not panic.
//!
//! `SINTERED_MUTATIONS` sets how many copies each reader gets.

use std::fs;
use std::io::{Cursor, Read};

use fastrand::Rng;
use sintered::io::{Weights, parse_idx};

use crate::formats::{fixture, npy, zipped};

fn mutate(good: &[u8], rng: &mut Rng) -> Vec<u8> {
    const EXTREMES: [&[u8]; 7] =
        [&[0; 4], &[255; 8], &[255, 255, 255, 127], &[0, 0, 0, 128], b"-1", b"99999999999", b"(["];
    let mut bytes = good.to_vec();
    for _ in 0..rng.usize(1..4) {
        let Some(place) = rng.choice(0..bytes.len()) else { break };
        let (end, from) = ((place + rng.usize(1..24)).min(bytes.len()), rng.usize(..good.len()));
        let (extreme, piece) =
            (EXTREMES[rng.usize(..EXTREMES.len())], &good[from..(from + end - place).min(good.len())]);
        match rng.u8(..16) {
            0..4 => bytes[place] ^= 1 << rng.u8(..8),
            4..7 => bytes[place] = rng.u8(..),
            7..9 => bytes[place] = bytes[place].wrapping_add_signed(rng.i8(-2..=2)),
            9..11 => bytes[place..].iter_mut().zip(extreme).for_each(|(old, new)| *old = *new),
            11 => bytes[place..].iter_mut().zip(piece).for_each(|(old, new)| *old = *new),
            12 => drop(bytes.splice(place..place, piece.iter().copied())),
            13 => drop(bytes.splice(place..place, extreme.iter().copied())),
            14 => drop(bytes.drain(place..end)),
            _ => bytes.truncate(place),
        }
    }
    bytes
}

/// `accepts` must take the good file. Some copies must pass and some fail, or they did not reach far into the reader.
pub fn survives(good: &[u8], accepts: impl Fn(Vec<u8>) -> bool) {
    assert!(accepts(good.to_vec()));
    let count = std::env::var("SINTERED_MUTATIONS").map_or(3000, |count| count.parse().unwrap());
    let passes = |&seed: &u64| {
        let attempt = std::panic::AssertUnwindSafe(|| accepts(mutate(good, &mut Rng::with_seed(seed))));
        std::panic::catch_unwind(attempt).unwrap_or_else(|_| panic!("copy {seed} caused that panic"))
    };
    let accepted = (0..count).filter(passes).count() as u64;
    assert!(0 < accepted && accepted < count, "{accepted} of {count} copies were accepted");
}

fn reads(bytes: Vec<u8>) -> bool {
    Weights::from_bytes(bytes).and_then(|weights| weights.read_all()).is_ok()
}

#[test]
fn safetensors() {
    survives(&fs::read(fixture("checkpoint-1.safetensors")).unwrap(), reads);
}

#[test]
fn an_index_of_shards() {
    let folder = tempfile::tempdir().unwrap();
    let index = folder.path().join("m.safetensors.index.json");
    sintered::io::save_sharded(&sintered::nn::Linear::new(2, 2), &index, 16).unwrap();
    survives(&fs::read(&index).unwrap(), |bytes| {
        fs::remove_file(&index).and_then(|()| fs::write(&index, bytes)).unwrap();
        Weights::open(&index).is_ok()
    });
}

#[test]
fn npy_arrays() {
    survives(&npy("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n", &[1; 12]), reads);
}

#[test]
fn npz_archives() {
    let mut whole = zip::ZipArchive::new(fs::File::open(fixture("arrays.npz")).unwrap()).unwrap();
    let mut two = zip::ZipWriter::new(Cursor::new(Vec::new()));
    (0..2).for_each(|entry| two.raw_copy_file(whole.by_index_raw(entry).unwrap()).unwrap());
    survives(two.finish().unwrap().get_ref(), reads);
}

/// The pickle is damaged before it is zipped, since a checksum would stop it otherwise.
#[test]
fn pytorch_archives() {
    let mut whole = zip::ZipArchive::new(fs::File::open(fixture("checkpoint.pt")).unwrap()).unwrap();
    let mut entries = Vec::new();
    for index in 0..whole.len() {
        let (mut entry, mut bytes) = (whole.by_index(index).unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        entries.push((String::from_utf8(entry.name_raw().into()).unwrap(), bytes));
    }
    let (name, pickle) = entries.remove(entries.iter().position(|entry| entry.0.ends_with("data.pkl")).unwrap());
    let rest: Vec<_> = entries.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).collect();
    survives(&pickle, |pickle| reads(zipped(&[&[(name.as_str(), &pickle[..])], &rest[..]].concat())));
}

#[test]
fn pytorch_files_of_the_old_form() {
    survives(&fs::read(fixture("checkpoint-old.pt")).unwrap(), reads);
    survives(&fs::read(fixture("mixed-old.pt")).unwrap(), reads);
}

#[test]
fn fastnn_files() {
    survives(&fs::read(fixture("fastnn-training.fdl")).unwrap(), reads);
}

#[test]
fn idx_files() {
    survives(&[0, 0, 0x0B, 2, 0, 0, 0, 2, 0, 0, 0, 1, 1, 2, 3, 4], |bytes| parse_idx(&bytes).is_ok());
}
