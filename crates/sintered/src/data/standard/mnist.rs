//! The four IDX files of MNIST and its look-alikes.

use std::path::Path;

use super::Split;
use crate::io::read_idx;
use crate::{DType, Error, Result, Tensor};

/// `u8` images and labels. `subfolder` is torchvision's name for the data set.
pub(super) fn read(folder: &Path, subfolder: &str, split: Split) -> Result<(Tensor, Tensor)> {
    let part = if split == Split::Train { "train" } else { "t10k" };
    let images = read_file(folder, subfolder, part, "images", 3)?;
    let labels = read_file(folder, subfolder, part, "labels", 1)?;
    let (image_count, label_count) = (images.size(0), labels.size(0));
    if image_count != label_count {
        return Err(Error::file(folder, format!("it has {image_count} {part} images, but {label_count} labels")));
    }
    Ok((images.unsqueeze(1), labels))
}

/// Finds and reads the file of the images or the labels (`what`), which must hold bytes with `rank` axes.
fn read_file(folder: &Path, subfolder: &str, part: &str, what: &str, rank: usize) -> Result<Tensor> {
    let plain = format!("{part}-{what}-idx{rank}-ubyte");
    let gzipped = format!("{plain}.gz");
    // Some unpackers name the files with a dot.
    let dotted = format!("{part}-{what}.idx{rank}-ubyte");
    for parent in [folder, &folder.join("raw"), &folder.join(subfolder).join("raw")] {
        for name in [&gzipped, &plain, &dotted] {
            let path = parent.join(name);
            if !path.is_file() {
                continue;
            }
            let values = read_idx(&path)?;
            if values.dtype() != DType::U8 || values.rank() != rank {
                return Err(Error::file(path, format!("it holds {}{:?}, not {what}", values.dtype(), values.shape())));
            }
            return Ok(values);
        }
    }
    Err(Error::file(folder, format!("it holds neither {gzipped} nor {plain}")))
}
