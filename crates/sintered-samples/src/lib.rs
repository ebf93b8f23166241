//! A subset of [Fashion-MNIST](https://github.com/zalandoresearch/fashion-mnist), embedded so that Sintered's examples
//! need no network and no file.
//!
//! The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf, © 2017 Zalando SE, under the MIT licence in this
//! crate's `LICENSE`. The subset is the first 10,000 training images and the first 2,000 test images with their labels,
//! unchanged and in their order. `cut.py` cuts it from the four files of Debian's package `dataset-fashion-mnist`.
//!
//! Each item is a gzipped IDX file of `u8`. Pixels run from 0, the background, to 255, and labels from 0 to 9.

/// The training images, `[10000, 28, 28]`.
pub static TRAIN_IMAGES: &[u8] = include_bytes!("../data/train-images-idx3-ubyte.gz");

/// The training labels, `[10000]`.
pub static TRAIN_LABELS: &[u8] = include_bytes!("../data/train-labels-idx1-ubyte.gz");

/// The test images, `[2000, 28, 28]`.
pub static TEST_IMAGES: &[u8] = include_bytes!("../data/t10k-images-idx3-ubyte.gz");

/// The test labels, `[2000]`.
pub static TEST_LABELS: &[u8] = include_bytes!("../data/t10k-labels-idx1-ubyte.gz");
