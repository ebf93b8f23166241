//! The training and test sets: `[n, 28, 28]` bytes, with labels from 0 to 9.

use std::error::Error;
use std::path::{Path, PathBuf};

use sintered::io::{parse_idx, read_idx};
use sintered::prelude::*;
use sintered_samples::{TEST_IMAGES, TEST_LABELS, TRAIN_IMAGES, TRAIN_LABELS};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The first 10,000 training and 2,000 test images of Fashion-MNIST.
pub fn embedded() -> Result<[TensorDataset; 2]> {
    let read = |images, labels| labelled(parse_idx(images)?, &parse_idx(labels)?);
    Ok([read(TRAIN_IMAGES, TRAIN_LABELS)?, read(TEST_IMAGES, TEST_LABELS)?])
}

/// The four files of Fashion-MNIST or MNIST.
pub fn from_folder(folder: &Path) -> Result<[TensorDataset; 2]> {
    let read = |split: &str| -> Result<_> {
        let (images, labels) = (find(folder, split, "images", 3)?, find(folder, split, "labels", 1)?);
        labelled(read_idx(&images)?, &read_idx(&labels)?)
            .map_err(|cause| format!("{} with {}: {cause}", images.display(), labels.display()).into())
    };
    Ok([read("train")?, read("t10k")?])
}

/// The files are published gzipped, and unpack to a name with `-idx` or with `.idx`, depending on the tool.
fn find(folder: &Path, split: &str, kind: &str, rank: u8) -> Result<PathBuf> {
    let name = format!("{split}-{kind}-idx{rank}-ubyte");
    let paths = [format!("{name}.gz"), name.replace("-idx", ".idx"), name.clone()].map(|name| folder.join(name));
    let found = paths.into_iter().find(|path| path.is_file());
    found.ok_or_else(|| format!("{}: there is no such file, with or without .gz", folder.join(name).display()).into())
}

fn labelled(images: Tensor, labels: &Tensor) -> Result<TensorDataset> {
    let (DType::U8, &[count @ (1..), 28, 28]) = (images.dtype(), images.shape()) else {
        return Err(format!("expected images of 28 by 28 bytes, found {} {:?}", images.dtype(), images.shape()).into());
    };
    if labels.dtype() != DType::U8 || labels.shape() != [count] {
        return Err(
            format!("expected {count} labels of one byte, found {} {:?}", labels.dtype(), labels.shape()).into()
        );
    }
    if let Some((index, label)) = labels.to_vec::<u8>().into_iter().enumerate().find(|&(_, label)| label > 9) {
        return Err(format!("label {index} is {label}, but the classes are 0 to 9").into());
    }
    Ok(TensorDataset::new(images, labels.cast(DType::I64))?)
}
