//! The stored models, copies of them to change, and comparisons.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use sintered::io::TensorFile;
use sintered::prelude::*;
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The inputs and results that Python stored with a model.
pub fn expected(name: &str) -> BTreeMap<String, Tensor> {
    TensorFile::read(fixture(name).join("expected.safetensors")).unwrap().tensors
}

pub fn copy_of(name: &str) -> TempDir {
    fn copy(from: &Path, to: &Path) {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            let (from, to) = (entry.path(), to.join(entry.file_name()));
            if from.is_dir() { copy(&from, &to) } else { fs::copy(from, to).map(drop).unwrap() }
        }
    }
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture(name), folder.path());
    folder
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A copy in which the JSON `file` has the keys of `changes`.
pub fn edited(name: &str, file: &str, changes: Value) -> TempDir {
    let folder = copy_of(name);
    edit(&folder, file, changes, &[]);
    folder
}

/// A copy whose weights have passed through `change`.
pub fn with_weights(name: &str, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> TempDir {
    let folder = copy_of(name);
    let path = folder.path().join("model.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    change(&mut file.tensors);
    file.write(path).unwrap();
    folder
}

/// The largest difference, as a share of the largest value of `want`.
#[track_caller]
pub fn error(got: &Tensor, want: &Tensor) -> f64 {
    assert_eq!(got.shape(), want.shape());
    (got.cast(want.dtype()) - want).abs().max().item() / want.abs().max().item()
}

#[track_caller]
pub fn assert_close(got: &Tensor, want: &Tensor) {
    let error = error(got, want);
    assert!(error < 2e-5, "{got:?} is off by {error} of its scale");
}

/// Asserts that `result` is an error whose message has all of `parts`.
#[track_caller]
pub fn assert_refused<T>(result: sintered::Result<T>, parts: &[&str]) {
    let message = result.map(drop).expect_err(&format!("{parts:?} was accepted")).to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks some of {parts:?}");
}

/// Asserts that two files have the same names, shapes and values.
#[track_caller]
pub fn assert_same_weights(got: &Path, want: &Path) {
    let values = |path| -> BTreeMap<_, _> {
        let tensors = TensorFile::read(path).unwrap().tensors.into_iter();
        tensors.map(|(name, x)| (name, (x.shape().to_vec(), x.cast(DType::F32).to_vec::<f32>()))).collect()
    };
    let (got, want) = (values(got), values(want));
    assert_eq!(got.keys().collect::<Vec<_>>(), want.keys().collect::<Vec<_>>());
    assert!(got == want, "the values differ");
}

/// The rows of a matrix of ids.
pub fn rows(ids: &Tensor) -> Vec<Vec<u32>> {
    ids.to_vec::<i64>().chunks(ids.size(1)).map(|row| row.iter().map(|&id| id as u32).collect()).collect()
}

/// Gives the JSON `file` of `folder` the keys of `changes`, and takes `removed` out. The file is made if need be.
pub fn edit(folder: impl AsRef<Path>, file: &str, changes: Value, removed: &[&str]) {
    let path = folder.as_ref().join(file);
    let mut json = if path.exists() { read_json(&path).as_object().unwrap().clone() } else { Default::default() };
    json.extend(changes.as_object().unwrap().clone());
    json.retain(|key, _| !removed.contains(&key.as_str()));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, Value::from(json).to_string()).unwrap();
}
