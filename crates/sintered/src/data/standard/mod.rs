//! The small image data sets that everyone starts with, by name or from a folder.

mod cifar;
#[cfg(feature = "download")]
mod download;
mod mnist;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use super::ImageDataset;
use crate::{DType, Error, Result};

/// A well-known data set of small images in ten classes.
///
/// ```no_run
/// use sintered::data::{Split, StandardDataset};
/// use sintered::prelude::*;
///
/// let train = StandardDataset::Mnist.load(Split::Train)?;
/// let test = StandardDataset::Mnist.read("downloads/mnist", Split::Test)?;
/// let loader = DataLoader::new(train, 64).shuffle(true);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StandardDataset {
    /// `mnist`: handwritten digits, `[1, 28, 28]`, by LeCun, Cortes and Burges. 60,000 to train and 10,000 to test.
    Mnist,
    /// `fashion-mnist`: clothes in the same form, by Zalando Research.
    FashionMnist,
    /// `cifar-10`: photos, `[3, 32, 32]`, by Krizhevsky, Nair and Hinton. 50,000 to train and 10,000 to test.
    Cifar10,
}

/// One of the two parts of a [`StandardDataset`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Split {
    /// The images to learn from.
    Train,
    /// The images that are held out.
    Test,
}

impl StandardDataset {
    const ALL: [Self; 3] = [Self::Mnist, Self::FashionMnist, Self::Cifar10];

    /// The names of the classes, in the order of their numbers.
    pub fn classes(self) -> &'static [&'static str] {
        match self {
            Self::Mnist => &["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"],
            Self::FashionMnist => &[
                "T-shirt/top",
                "Trouser",
                "Pullover",
                "Dress",
                "Coat",
                "Sandal",
                "Shirt",
                "Sneaker",
                "Bag",
                "Ankle boot",
            ],
            Self::Cifar10 => {
                &["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
            }
        }
    }

    /// Reads the original files from a folder: IDX, plain or gzipped, or the binary version of CIFAR-10. The folders
    /// that torchvision makes for the first two are found too.
    ///
    /// # Errors
    /// If a file is missing or damaged.
    pub fn read(self, folder: impl AsRef<Path>, split: Split) -> Result<ImageDataset> {
        let folder = folder.as_ref();
        let (images, labels) = match self {
            Self::Mnist => mnist::read(folder, "MNIST", split)?,
            Self::FashionMnist => mnist::read(folder, "FashionMNIST", split)?,
            Self::Cifar10 => cifar::read(folder, split)?,
        };
        let class_count = self.classes().len();
        if let Some(label) = labels.to_vec::<u8>().into_iter().find(|&label| usize::from(label) >= class_count) {
            return Err(Error::file(folder, format!("it is not {self}: one of its labels is {label}")));
        }
        ImageDataset::new(images, labels.cast(DType::I64))
    }

    /// Reads it from the [cache](Self::cache_folder). With the feature `download`, the files are first checked, and
    /// fetched if they are missing or damaged.
    ///
    /// # Errors
    /// If a download fails or, without that feature, the cache lacks the files.
    pub fn load(self, split: Split) -> Result<ImageDataset> {
        let folder = self.cache_folder()?;
        #[cfg(feature = "download")]
        self.download(&folder, env::var("SINTERED_DATA_MIRROR").ok().filter(|url| !url.is_empty()).as_deref())?;
        if !folder.exists() {
            let cause =
                format!("{self} is not there; put its files in this folder, or build with the feature `download`");
            return Err(Error::file(folder, cause));
        }
        self.read(folder, split)
    }

    /// The subfolder with this data set's name in `$SINTERED_DATA`, or else in `sintered` in the user's cache:
    /// `$XDG_CACHE_HOME` or `~/.cache`.
    ///
    /// # Errors
    /// If the user has no home folder, and neither variable is set.
    pub fn cache_folder(self) -> Result<PathBuf> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        if let Some(root) = variable("SINTERED_DATA") {
            return Ok(root.join(self.to_string()));
        }
        match variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache"))) {
            Some(user_cache) => Ok(user_cache.join("sintered").join(self.to_string())),
            None => Err(Error::invalid("StandardDataset", "there is no home folder; set SINTERED_DATA")),
        }
    }
}

impl fmt::Display for StandardDataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mnist => "mnist",
            Self::FashionMnist => "fashion-mnist",
            Self::Cifar10 => "cifar-10",
        })
    }
}

/// Letter case and punctuation do not matter.
impl FromStr for StandardDataset {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let plain = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        Self::ALL.into_iter().find(|known| plain(&known.to_string()) == plain(name)).ok_or_else(|| {
            let known = Self::ALL.map(|known| known.to_string()).join(", ");
            Error::invalid("StandardDataset", format_args!("{name:?} is none of {known}"))
        })
    }
}
