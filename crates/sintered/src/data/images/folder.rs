//! Image files, and folders of them with a subfolder for each class.

use std::path::{Path, PathBuf};
use std::{fs, io};

use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, Limits};

use super::ImageTransform;
use crate::data::unicode::normalized;
use crate::data::{Batch, BatchContext, Dataset};
use crate::{Error, Result, Tensor, with_generator};

/// The extensions of image files. Some of these cannot be decoded. They are listed so that they are reported, and
/// not passed over.
const EXTENSIONS: [&str; 21] = [
    "jpg", "jpeg", "jfif", "jpe", "png", "apng", "bmp", "gif", "webp", "tif", "tiff", "heic", "heif", "avif", "jxl",
    "jp2", "tga", "ppm", "pgm", "pbm", "pnm",
];
/// What archivers, file servers and operating systems keep in a folder for themselves. Some hold thumbnails.
const SYSTEM_FOLDERS: [&str; 6] =
    ["__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found"];
const SPLITS: [&str; 8] = ["train", "training", "val", "valid", "validation", "dev", "test", "testing"];
/// How deep below a class's folder images may lie. The limit also ends a loop of links.
const MAX_DEPTH: usize = 16;

/// Reads a JPEG, PNG, BMP, GIF or WebP file as `u8` RGB, of shape `[3, height, width]`. Needs the feature `image`.
///
/// The contents decide the format. A photo is turned upright as its EXIF data says, and transparency is dropped.
///
/// # Errors
/// If the file is missing or damaged, or its pixels take more than 512 MiB.
pub fn read_image(path: impl AsRef<Path>) -> Result<Tensor> {
    let decode = || -> ImageResult<_> {
        let bytes = fs::read(&path)?;
        if is_cut_jpeg(&bytes) {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file is cut short").into());
        }
        let mut decoder = ImageReader::new(io::Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
        Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    };
    let image = decode().map_err(|cause| Error::file(&path, format!("it cannot be read as an image: {cause}")))?;
    Ok(Tensor::try_from_slice(image.as_raw(), [image.height(), image.width(), 3])?.permute([2, 0, 1]))
}

/// Whether a JPEG's pixels lack their end marker. The decoder would paint the rest grey and say nothing.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(b"\xff\xd8") else { return false };
    // The segments before the pixels may hold a whole thumbnail, with an end marker of its own.
    while let &[0xff, 0xe0..=0xef, high, low, ..] = rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == b"\xff\xd9")
}

/// The images in a folder that has a subfolder for each class. Needs the feature `image`.
///
/// Images are read when their batch is made, so give the loader several workers. A batch has `f32` inputs
/// `[count, 3, height, width]` and `i64` targets.
///
/// ```no_run
/// use sintered::data::{ImageFolder, ImageTransform};
/// use sintered::prelude::*;
///
/// let pets = ImageFolder::open("pets")?.transform(ImageTransform::new().random_resized_crop(224, 0.5));
/// println!("{:?}", pets.classes());
/// let loader = DataLoader::new(pets, 32).shuffle(true).workers(4);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ImageFolder {
    classes: Vec<String>,
    files: Vec<(PathBuf, usize)>,
    transform: ImageTransform,
}

impl ImageFolder {
    /// Lists the images at any depth in each subfolder. The classes are the subfolders' names, sorted, with their
    /// accents composed so that they are the same on every system. Hidden files and folders are passed over, and so are
    /// files whose names are not those of images.
    ///
    /// # Errors
    /// If a folder cannot be read, there is no subfolder, one holds no image, or the subfolders are splits such as
    /// `train` and `test` with the classes inside them.
    pub fn open(root: impl AsRef<Path>) -> Result<Self> {
        Self::list(root.as_ref())
    }

    fn list(root: &Path) -> Result<Self> {
        let (mut classes, mut files) = (Vec::new(), Vec::new());
        let mut folders = visible_entries(root)?;
        folders.retain(|path| path.is_dir());
        folders.sort_by_cached_key(|folder| class_name(folder));
        for folder in &folders {
            let found = images_in(folder, 0)?;
            if found.is_empty() {
                return Err(Error::file(folder, "this class holds no images"));
            }
            // Copying between systems can leave one name in two spellings.
            let name = class_name(folder);
            if classes.last() != Some(&name) {
                classes.push(name);
            }
            files.extend(found.into_iter().map(|file| (file, classes.len() - 1)));
        }
        if classes.is_empty() {
            return Err(Error::file(root, "it has no subfolders; put the images of each class in one of their own"));
        }
        let is_split = |class: &String| SPLITS.iter().any(|split| class.eq_ignore_ascii_case(split));
        let is_nested = |(file, _): &(PathBuf, usize)| !folders.iter().any(|folder| file.parent() == Some(folder));
        if classes.iter().all(is_split) && files.iter().any(is_nested) {
            let cause = format!("its subfolders {classes:?} are splits, not classes; open one of them");
            return Err(Error::file(root, cause));
        }
        Ok(Self { classes, files, transform: ImageTransform::new() })
    }

    /// Puts each image through `transform`, which must leave all of one size.
    #[must_use]
    pub fn transform(self, transform: ImageTransform) -> Self {
        Self { transform, ..self }
    }

    /// Numbers the classes as `classes` does, such as those of the folder that a model was trained on.
    ///
    /// # Errors
    /// If a subfolder's name is not among them.
    pub fn with_classes(mut self, classes: &[impl AsRef<str>]) -> Result<Self> {
        let classes: Vec<_> = classes.iter().map(|class| class.as_ref().to_owned()).collect();
        let new_number = |own: &String| classes.iter().position(|class| normalized(class) == **own);
        let new_numbers: Vec<Option<usize>> = self.classes.iter().map(new_number).collect();
        for (file, class) in &mut self.files {
            let Some(number) = new_numbers[*class] else {
                let name = &self.classes[*class];
                return Err(Error::file(file, format!("its class {name:?} is not among {classes:?}")));
            };
            *class = number;
        }
        Ok(Self { classes, ..self })
    }

    /// The names of the classes, in the order of their numbers.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// The path and the class of each item.
    pub fn files(&self) -> impl ExactSizeIterator<Item = (&Path, usize)> {
        self.files.iter().map(|(path, class)| (path.as_path(), *class))
    }
}

impl Dataset for ImageFolder {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.files.len()
    }

    fn batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<Batch> {
        let mut images: Vec<Tensor> = Vec::new();
        for (path, _) in indices.iter().map(|&index| &self.files[index]) {
            let pixels = read_image(path)?;
            let image = with_generator(context.generator(), || self.transform.apply(&pixels));
            let image = image.map_err(|cause| Error::file(path, cause))?;
            if let Some(first) = images.first().filter(|first| first.shape() != image.shape()) {
                let (shape, first_shape) = (image.shape(), first.shape());
                let first_path = self.files[indices[0]].0.display();
                let remedy = "resize or crop with a `transform`";
                let cause = format!("it has shape {shape:?}, but {first_path} has {first_shape:?}; {remedy}");
                return Err(Error::file(path, cause));
            }
            images.push(image);
        }
        let classes = indices.iter().map(|&index| self.files[index].1 as i64).collect();
        Ok(Batch { inputs: Tensor::try_stack(&images, 0)?, targets: Tensor::from_vec(classes, indices.len()) })
    }
}

fn class_name(folder: &Path) -> String {
    normalized(&folder.file_name().unwrap_or_default().to_string_lossy()).into()
}

/// What a folder holds, sorted, without what systems leave there for themselves.
fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| Error::file(folder, cause))? {
        let name = entry.map_err(|cause| Error::file(folder, cause))?.file_name();
        let is_hidden = name.as_encoded_bytes().starts_with(b".");
        if !is_hidden && !SYSTEM_FOLDERS.iter().any(|system| name == *system) {
            names.push(name);
        }
    }
    names.sort();
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

fn has_image_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

fn images_in(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    if depth > MAX_DEPTH {
        return Err(Error::file(folder, format!("folders are nested more than {MAX_DEPTH} deep; does a link loop?")));
    }
    let mut images = Vec::new();
    for path in visible_entries(folder)? {
        if path.is_dir() {
            images.extend(images_in(&path, depth + 1)?);
        } else if has_image_extension(&path) {
            images.push(path);
        }
    }
    Ok(images)
}
