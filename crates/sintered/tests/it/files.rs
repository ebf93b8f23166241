//! Safetensors and IDX files: whole, cut and lying.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use sintered::io::{TensorFile, parse_idx, read_idx};
use sintered::prelude::*;
use tempfile::TempDir;

use crate::checks::assert_near;

/// A path in a folder that lasts as long as the first value.
pub fn scratch_path() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sample.data");
    (folder, path)
}

pub fn contents(state: &impl Stateful) -> Vec<(String, Vec<u8>)> {
    state.state_dict().into_iter().map(|(name, value)| (name, value.to_bytes())).collect()
}

#[track_caller]
pub fn assert_fails<T>(result: sintered::Result<T>, expected: &str) {
    let message = result.err().expect("the file is refused").to_string();
    assert!(message.contains("sample.data") && message.contains(expected), "{message:?} lacks {expected:?}");
}

pub fn small_model() -> (Conv2d, BatchNorm2d) {
    (Conv2d::new(2, 2, (1, 2)), BatchNorm2d::new(2))
}

#[test]
fn every_dtype_and_layout_comes_back_and_equal_contents_give_equal_bytes() {
    let ((_folder, path), mut file) = (scratch_path(), TensorFile::default());
    let values = Tensor::new([[0.0f32, 1.0, 2.0], [3.0, 4.0, 5.0]]);
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I64, DType::I32, DType::U8, DType::Bool] {
        file.tensors.insert(format!("\"{dtype}\" é"), values.cast(dtype).t());
        file.metadata.insert(dtype.to_string(), "a\nb".into());
    }
    file.tensors.extend([("empty".into(), Tensor::zeros([0, 3])), ("scalar".into(), Tensor::ones(()))]);
    file.write(&path).unwrap();

    let (read, bytes) = (TensorFile::read(&path).unwrap(), fs::read(&path).unwrap());
    let facts = |file: &TensorFile| -> Vec<_> {
        file.tensors.iter().map(|(name, x)| (name.clone(), x.dtype(), x.shape().to_vec(), x.to_bytes())).collect()
    };
    assert_eq!((facts(&read), &read.metadata), (facts(&file), &file.metadata));
    read.write(&path).unwrap();
    assert_eq!(fs::read(&path).unwrap(), bytes);
}

/// The fixture holds `small_model()`, with a convolution weight that counts from 0 to 7, and an AdamW after one step.
#[test]
fn a_file_of_format_1_still_loads() {
    let model = small_model();
    let opt = AdamW::new(model.parameters(), 0.0);
    load(&(&model, &opt), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1.safetensors")).unwrap();
    assert_near(&model.0.weight().tensor(), &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    assert_eq!(model.state_dict()["1.num_batches_tracked"].item(), 1.0);
    assert_eq!((opt.lr(), opt.state_dict()["groups.0.state.0.weight.step"].item()), (0.5, 1.0));
}

#[test]
fn load_lists_every_misfit_at_once_and_changes_nothing() {
    let ((_folder, path), model) = (scratch_path(), small_model());
    let before = contents(&model);
    save(&small_model(), &path).unwrap();
    let mut file = TensorFile::read(&path).unwrap();
    file.tensors.retain(|name, _| !name.ends_with("bias"));
    file.tensors.insert("head".into(), Tensor::ones([1]));
    file.tensors.insert("1.weight".into(), Tensor::ones([3]));
    file.tensors.insert("1.running_var".into(), Tensor::new([1i64, 1]));
    file.write(&path).unwrap();
    let faults = r#"
  "0.bias" is missing
  "1.weight" has shape [3], but [2] is needed
  "1.bias" is missing
  "1.running_var" is i64, but f32 is needed
  "head" is extra"#;
    assert_fails(load(&model, &path), faults);

    file.metadata.insert("sintered_format".into(), "2".into());
    file.write(&path).unwrap();
    assert_fails(load(&model, &path), "version \"2\"");
    assert_eq!(contents(&model), before);
}

#[test]
fn floats_take_the_models_dtype_and_unsaved_buffers_stay_out() {
    let (_folder, path) = scratch_path();
    save(&(Param::new(Tensor::new([1.5f32]).cast(DType::BF16)), Buffer::unsaved(Tensor::ones([1]))), &path).unwrap();
    let state = (Param::new(Tensor::zeros([1])), Buffer::unsaved(Tensor::zeros([1])));
    load(&state, &path).unwrap();
    assert_eq!((state.0.tensor().to_vec::<f32>(), state.1.tensor().item()), (vec![1.5], 0.0));
}

#[test]
fn a_weights_file_cut_anywhere_is_refused() {
    let ((_folder, path), model) = (scratch_path(), small_model());
    let before = contents(&model);
    assert_fails(load(&model, &path), "os error");
    save(&small_model(), &path).unwrap();
    let whole = fs::read(&path).unwrap();
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        assert_fails(load(&model, &path), if len < 8 { "too few" } else { "cut short" });
    }
    fs::write(&path, [&whole[..], b"\n"].concat()).unwrap();
    assert_fails(load(&model, &path), "too long");
    assert_eq!(contents(&model), before);
}

#[test]
fn a_lying_safetensors_header_is_refused() {
    let (_folder, path) = scratch_path();
    let cases = [
        ("F32", "[1000000000000]", "[0,4000000000000]", "cut short"),
        ("F32", "[2]", "[0,4]", "invalid shape"),
        ("F32", "[1]", "[4,8]", "invalid offset"),
        ("F32", "[4294967296,4294967296]", "[0,4]", "overflow"),
        ("F32", "[-1]", "[0,4]", "not valid"),
        ("F4", "[8]", "[0,4]", "F4, which is not supported"),
    ];
    for (dtype, shape, offsets, expected) in cases {
        let header = format!(r#"{{"w":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}}}"#);
        fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat()).unwrap();
        assert_fails(TensorFile::read(&path), expected);
    }
    fs::write(&path, [&(1u64 << 40).to_le_bytes()[..], b"{}"].concat()).unwrap();
    assert_fails(TensorFile::read(&path), "above the limit");
}

#[test]
fn a_save_that_cannot_be_made_names_the_file() {
    let (folder, path) = scratch_path();
    assert_fails(save(&small_model(), folder.path().join("absent/sample.data")), "its folder does not exist");
    let mut file = TensorFile::default();
    file.tensors.insert("__metadata__".into(), Tensor::ones([1]));
    assert_fails(file.write(&path), "keeps the name");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn idx(kind: u8, shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, kind, shape.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_idx_type_is_read_plain_or_gzipped() {
    let cases: [(u8, &[u8], DType, f64); 6] = [
        (0x08, &[254], DType::U8, 254.0),
        (0x09, &[254], DType::I32, -2.0),
        (0x0B, &(-300i16).to_be_bytes(), DType::I32, -300.0),
        (0x0C, &70_000i32.to_be_bytes(), DType::I32, 70_000.0),
        (0x0D, &1.5f32.to_be_bytes(), DType::F32, 1.5),
        (0x0E, &0.1f64.to_be_bytes(), DType::F64, 0.1),
    ];
    for (kind, value, dtype, expected) in cases {
        let plain = idx(kind, &[2, 3], &value.repeat(6));
        for bytes in [gzip(&plain), [gzip(&plain[..9]), gzip(&plain[9..])].concat(), plain] {
            let x = parse_idx(&bytes).unwrap();
            assert_eq!((x.dtype(), x.shape(), x.cast(DType::F64).to_vec()), (dtype, &[2, 3][..], vec![expected; 6]));
        }
    }
}

#[test]
fn a_cut_or_lying_idx_file_is_refused() {
    let (_folder, path) = scratch_path();
    let plain = idx(8, &[2, 2], &[1, 2, 3, 4]);
    let (packed, mut bad_sum) = (gzip(&plain), gzip(&plain));
    bad_sum[packed.len() - 6] ^= 1;
    let mut cases = vec![
        (idx(8, &[4_000_000_000], &[0]), "needs 4000000000 bytes, but 1 follow"),
        (idx(8, &[u32::MAX; 3], &[]), "above the limit"),
        (idx(8, &[0, u32::MAX, u32::MAX, u32::MAX], &[]), "4294967295"),
        (gzip(&idx(8, &[1], &[0; 100_000])), "too long"),
        (idx(7, &[1], &[0]), "not an IDX file"),
        (bad_sum, "checksum"),
    ];
    cases.extend((0..plain.len()).map(|len| (plain[..len].to_vec(), "cut short")));
    cases.extend((0..packed.len()).map(|len| (packed[..len].to_vec(), "cut short")));
    assert_fails(read_idx(&path), "os error");
    for (bytes, expected) in cases {
        fs::write(&path, bytes).unwrap();
        assert_fails(read_idx(&path), expected);
    }
}

#[test]
fn the_embedded_samples_are_whole() {
    use sintered_samples::{TEST_IMAGES, TEST_LABELS, TRAIN_IMAGES, TRAIN_LABELS};
    for (images, labels, count, first) in
        [(TRAIN_IMAGES, TRAIN_LABELS, 10_000, [9, 0, 0, 3]), (TEST_IMAGES, TEST_LABELS, 2_000, [9, 2, 1, 1])]
    {
        let labels = parse_idx(labels).unwrap().to_vec::<u8>();
        assert_eq!(parse_idx(images).unwrap().shape(), [count, 28, 28]);
        assert_eq!((labels.len(), &labels[..4]), (count, &first[..]));
    }
}
