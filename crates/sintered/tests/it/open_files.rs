//! Files of weights and tokens that another program changes while they are open, and files that are not tokens at all.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use sintered::data::TokenDataset;
use sintered::io::{TokenFormat, Weights, write_tokens};
use sintered::prelude::*;

use crate::files::{assert_fails, scratch_path};

fn holding(value: f32) -> (Param,) {
    (Param::new(Tensor::full([10_000], value)),)
}

fn first_batch(data: &TokenDataset) -> sintered::Result<Vec<i64>> {
    Ok(DataLoader::new(data.clone(), 1).iter().next().unwrap()?.inputs.to_vec())
}

/// Does `change` to open files of weights in each format and of tokens, which must then refuse to be read.
fn assert_noticed(change: impl Fn(&Path)) {
    let (folder, path) = scratch_path();
    for format in ["a.safetensors", "a.pt", "a.npz"].map(|name| folder.path().join(name)) {
        save(&holding(1.0), &format).unwrap();
        fs::rename(format, &path).unwrap();
        let (weights, model) = (Weights::open(&path).unwrap(), holding(2.0));
        change(&path);
        assert_fails(weights.load_into(&model), "changed or cut short after it was opened");
        assert_eq!(model.0.tensor().min().item(), 2.0);
    }
    write_tokens(0..20_000, TokenFormat::U16, &path).unwrap();
    let data = TokenDataset::open(&path, TokenFormat::U16, 10_000).unwrap();
    change(&path);
    assert_fails(first_batch(&data), "changed or cut short after it was opened");
}

#[test]
fn a_file_that_is_cut_short_while_it_is_open_gives_an_error() {
    assert_noticed(|path| File::options().write(true).open(path).unwrap().set_len(0).unwrap());
}

#[test]
fn a_file_that_is_written_into_while_it_is_open_gives_an_error() {
    assert_noticed(|path| File::options().write(true).open(path).unwrap().write_all(&[7; 2000]).unwrap());
}

#[test]
fn an_open_file_that_is_replaced_or_deleted_gives_what_it_held() {
    let ((_folder, path), model) = (scratch_path(), holding(0.0));
    save(&holding(1.0), &path).unwrap();
    let weights = Weights::open(&path).unwrap();
    save(&holding(2.0), &path).unwrap();
    fs::remove_file(&path).unwrap();
    weights.load_into(&model).unwrap();
    assert_eq!(model.0.tensor().max().item(), 1.0);
}

/// The limit covers the whole process, so the test starts itself again under a lower one.
#[cfg(unix)]
#[test]
fn more_shards_can_be_open_than_a_process_has_file_handles() {
    const CHILD: &str = "SINTERED_TEST_FEW_HANDLES";
    if std::env::var_os(CHILD).is_none() {
        let child = crate::checks::rerun_test("ulimit -n 200 || exit").env(CHILD, "1").output();
        let report = String::from_utf8(child.unwrap().stdout).unwrap();
        return assert!(report.contains("1 passed"), "{report}");
    }
    let folder = tempfile::tempdir().unwrap();
    let state: Vec<_> = (0..250).map(|value| Param::new(Tensor::new([f64::from(value)]))).collect();
    sintered::io::save_sharded(&state, folder.path().join("model.safetensors.index.json"), 1).unwrap();
    let tensors = sintered::io::TensorFile::read(folder.path()).unwrap().tensors;
    assert!((0..250).all(|value| tensors[&value.to_string()].item() == f64::from(value)));
}

#[test]
fn a_file_of_another_kind_is_not_taken_for_tokens() {
    let (_folder, path) = scratch_path();
    let open = || TokenDataset::open(&path, TokenFormat::U16, 2);
    let mut long_shard = [20_240_520u32, 1, 9].map(u32::to_le_bytes).concat();
    long_shard.resize(1024 + 40, 0);
    let cases: [(&[u8], _); 4] = [
        ("First Citizen:\nBefore we proceed any further, hear mé\n".as_bytes(), "it is text"),
        (b"464,3290,318,257,11\n", "it is text"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", "compressed"),
        (&long_shard, "too long"),
    ];
    for (bytes, expected) in cases {
        fs::write(&path, bytes).unwrap();
        assert_fails(open(), expected);
    }
    save(&(Param::new(Tensor::zeros([100])),), &path).unwrap();
    assert_fails(open(), "a file of tensors");
    write_tokens((0..100).map(|id| id * 1500), TokenFormat::U32, &path).unwrap();
    assert_fails(open(), "open it as `TokenFormat::U32`");

    // Ids that happen to be printable, or that are all small, are still ids.
    for ids in [(20_000..20_090).collect(), [0, 1, 2, 3].repeat(50), (32..127).collect::<Vec<u32>>()] {
        write_tokens(ids.clone(), TokenFormat::U16, &path).unwrap();
        assert_eq!(open().unwrap().tokens(), ids.len());
    }
}
