//! Chains of crops, flips, resizes and normalisation.

use sintered_core::internal::require;

use super::picture::{Picture, ResizeFilter};
use crate::{DType, Generator, Pair, Result, Tensor};

const OP: &str = "ImageTransform";
/// For one image after a step: 1 GiB of floats.
const MAX_VALUES: usize = 1 << 28;
/// A random resized crop has proportions from the inverse of this to this, and is tried this often, as in torchvision.
const WIDEST_RATIO: f64 = 4.0 / 3.0;
const CROP_ATTEMPTS: usize = 10;

/// Steps that are applied in order to each image, with the meanings that they have in torchvision.
///
/// A size is one number or `(height, width)`. Random steps draw anew for each image.
///
/// ```
/// use sintered::data::ImageTransform;
/// use sintered::prelude::*;
///
/// let augment = ImageTransform::new().pad(4).random_crop(32).random_flip().normalize(&[0.5], &[0.25]);
/// let images = Tensor::randint(0, 256, [8, 3, 32, 32]).cast(DType::U8);
/// assert_eq!(augment.apply(&images)?.shape(), [8, 3, 32, 32]);
/// # Ok::<(), sintered::Error>(())
/// ```
///
/// # Panics
/// The builder methods panic on a size of 0.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ImageTransform {
    steps: Vec<ImageStep>,
    filter: ResizeFilter,
    whole_levels: bool,
}

#[derive(Clone, Debug)]
enum ImageStep {
    Resize([usize; 2]),
    ResizeShorter(usize),
    Pad(usize),
    CenterCrop([usize; 2]),
    CenterCropFloor([usize; 2]),
    RandomCrop([usize; 2]),
    RandomResizedCrop {
        size: [usize; 2],
        min_area: f64,
    },
    RandomFlip,
    RandomVerticalFlip,
    /// A mean and a deviation for each channel, or one pair for all.
    Normalize(Vec<(f32, f32)>),
}

#[track_caller]
fn positive(size: impl Pair) -> [usize; 2] {
    let size = size.pair();
    assert!(!size.contains(&0), "{OP}: a size must be at least 1, not {size:?}");
    size
}

impl ImageTransform {
    /// No steps: images only become `f32`.
    pub fn new() -> Self {
        Self::default()
    }

    fn then(mut self, step: ImageStep) -> Self {
        self.steps.push(step);
        self
    }

    /// Stretches to exactly this size. Resizing is bilinear, and smooths what it shrinks.
    #[track_caller]
    pub fn resize(self, size: impl Pair) -> Self {
        self.then(ImageStep::Resize(positive(size)))
    }

    /// Resizes so that the shorter side has this length, and keeps the proportions.
    #[track_caller]
    pub fn resize_shorter_side(self, length: usize) -> Self {
        self.then(ImageStep::ResizeShorter(positive(length)[0]))
    }

    /// Makes every resize of this transform bicubic. A `u8` image still stays between 0 and 1.
    pub fn bicubic(self) -> Self {
        Self { filter: ResizeFilter::Bicubic, ..self }
    }

    /// Makes every resize of a `u8` image round to whole levels after each of its two passes, as Pillow and torchvision
    /// do. It is slower and no more accurate, but gives a model the very pixels that it gets in Python.
    pub fn whole_levels(self) -> Self {
        Self { whole_levels: true, ..self }
    }

    /// Adds this many zeros on each side.
    pub fn pad(self, pixels: usize) -> Self {
        self.then(ImageStep::Pad(pixels))
    }

    /// Cuts out the middle. An image that is too small is padded with zeros.
    #[track_caller]
    pub fn center_crop(self, size: impl Pair) -> Self {
        self.then(ImageStep::CenterCrop(positive(size)))
    }

    /// As [`center_crop`](Self::center_crop), but a spare pixel always goes to the right or the bottom, as in
    /// `transformers`. torchvision rounds the corner to an even pixel.
    #[track_caller]
    pub fn center_crop_floor(self, size: impl Pair) -> Self {
        self.then(ImageStep::CenterCropFloor(positive(size)))
    }

    /// Cuts out a part at a random place. An image that is too small is an error.
    #[track_caller]
    pub fn random_crop(self, size: impl Pair) -> Self {
        self.then(ImageStep::RandomCrop(positive(size)))
    }

    /// Cuts out a random part, with at least the share `min_area` of the image and proportions from 3:4 to 4:3, and
    /// resizes that. torchvision's share is 0.08.
    ///
    /// # Panics
    /// Unless the share is above 0 and at most 1.
    #[track_caller]
    pub fn random_resized_crop(self, size: impl Pair, min_area: f64) -> Self {
        assert!(min_area > 0.0 && min_area <= 1.0, "{OP}: the area must be above 0 and at most 1, not {min_area}");
        self.then(ImageStep::RandomResizedCrop { size: positive(size), min_area })
    }

    /// Swaps left and right in half of the images.
    pub fn random_flip(self) -> Self {
        self.then(ImageStep::RandomFlip)
    }

    /// Swaps top and bottom in half of the images.
    pub fn random_vertical_flip(self) -> Self {
        self.then(ImageStep::RandomVerticalFlip)
    }

    /// `(x - mean) / std`, with a pair for each channel or one for all.
    ///
    /// # Panics
    /// Unless there are as many of one as of the other, and each deviation is above 0.
    #[track_caller]
    pub fn normalize(self, mean: &[f64], std: &[f64]) -> Self {
        let usable = mean.len() == std.len() && !std.is_empty() && std.iter().all(|&std| std > 0.0);
        assert!(usable, "{OP}: the means {mean:?} need as many positive deviations, not {std:?}");
        self.then(ImageStep::Normalize(mean.iter().zip(std).map(|(&mean, &std)| (mean as f32, std as f32)).collect()))
    }

    /// Transforms `[channels, height, width]` or a batch of those, on the CPU and without gradients. The result is
    /// `f32`; `u8` values are first divided by 255. Randomness comes from this thread's generator.
    ///
    /// # Errors
    /// If the shape is not that of an image, or does not fit a step.
    pub fn apply(&self, images: &Tensor) -> Result<Tensor> {
        let shape = images.shape();
        let image_like = matches!(shape.len(), 3 | 4) && images.numel() > 0;
        require!(image_like, OP, "expected shape [channels, height, width] or a batch of those, not {shape:?}");
        let (batch, &[channels, height, width]) = shape.split_last_chunk().expect("there are three axes");
        let is_bytes = images.dtype() == DType::U8;
        let values: Vec<f32> = match is_bytes {
            true => images.try_to_vec::<u8>()?.into_iter().map(|byte| f32::from(byte) / 255.0).collect(),
            false => images.cast(DType::F32).try_to_vec()?,
        };

        let generator = Generator::fork();
        let (mut transformed, mut size) = (Vec::new(), [height, width]);
        for values in values.chunks_exact(channels * height * width) {
            let picture = Picture { channels, size: [height, width], values: values.into() };
            let picture = self.apply_steps(picture, is_bytes, &generator)?;
            size = picture.size;
            transformed.extend(picture.values);
        }
        Tensor::try_from_slice(&transformed, [batch, &[channels], &size].concat())
    }

    fn apply_steps(&self, mut picture: Picture, was_bytes: bool, generator: &Generator) -> Result<Picture> {
        // The values of a `u8` image stay between 0 and 1 until they are normalised.
        let mut is_in_unit_range = was_bytes;
        for step in &self.steps {
            let resizer = Resizer { filter: self.filter, rounds_to_levels: is_in_unit_range && self.whole_levels };
            picture = step.apply(picture, resizer, generator)?;
            is_in_unit_range &= !matches!(step, ImageStep::Normalize(_));
            // The cubic has negative weights, so it overshoots at edges.
            if is_in_unit_range && matches!(self.filter, ResizeFilter::Bicubic) {
                picture.values.iter_mut().for_each(|value| *value = value.clamp(0.0, 1.0));
            }
        }
        Ok(picture)
    }
}

impl ImageStep {
    fn apply(&self, mut picture: Picture, resizer: Resizer, generator: &Generator) -> Result<Picture> {
        let old = picture.size;
        match *self {
            Self::Resize(size) => resizer.resize(&picture, size),
            Self::ResizeShorter(length) => {
                let shorter = old[0].min(old[1]);
                resizer.resize(&picture, old.map(|side| side.saturating_mul(length) / shorter))
            }
            Self::Pad(pixels) => {
                let size = old.map(|side| side.saturating_add(pixels).saturating_add(pixels));
                check_size(&picture, size)?;
                Ok(picture.window([-(pixels as isize); 2], size))
            }
            Self::CenterCrop(size) => {
                check_size(&picture, size)?;
                Ok(picture.window(centred_corner(old, size), size))
            }
            Self::CenterCropFloor(size) => {
                check_size(&picture, size)?;
                let margin = |axis: usize| (old[axis] as isize - size[axis] as isize) / 2;
                Ok(picture.window([margin(0), margin(1)], size))
            }
            Self::RandomCrop(size) => {
                require!(fits_in(size, old), OP, "cannot crop {size:?} from {old:?}; resize or pad first");
                Ok(picture.window(random_corner(old, size, generator), size))
            }
            Self::RandomResizedCrop { size, min_area } => {
                resizer.resize(&random_part(&picture, min_area, generator), size)
            }
            Self::RandomFlip | Self::RandomVerticalFlip if generator.below(2) == 0 => Ok(picture),
            Self::RandomFlip => {
                picture.mirror();
                Ok(picture)
            }
            Self::RandomVerticalFlip => {
                picture.turn_upside_down();
                Ok(picture)
            }
            Self::Normalize(ref pairs) => {
                let (means, channels) = (pairs.len(), picture.channels);
                require!(means == 1 || means == channels, OP, "{means} means do not fit {channels} channels");
                for (plane, (mean, std)) in picture.planes_mut().zip(pairs.iter().cycle()) {
                    plane.iter_mut().for_each(|value| *value = (*value - mean) / std);
                }
                Ok(picture)
            }
        }
    }
}

/// How a step resizes.
#[derive(Clone, Copy)]
struct Resizer {
    filter: ResizeFilter,
    rounds_to_levels: bool,
}

impl Resizer {
    fn resize(self, picture: &Picture, size: [usize; 2]) -> Result<Picture> {
        if self.rounds_to_levels {
            let after_first_pass = [picture.size[0], size[1]];
            check_size(picture, after_first_pass)?;
        }
        check_size(picture, size)?;
        let resize = if self.rounds_to_levels { Picture::resize_in_levels } else { Picture::resize };
        Ok(resize(picture, size, self.filter))
    }
}

/// Refuses to give `picture` a size that would take too much memory.
fn check_size(picture: &Picture, size: [usize; 2]) -> Result<()> {
    let (old, values) = (picture.size, size[0].saturating_mul(size[1]).saturating_mul(picture.channels));
    require!(values <= MAX_VALUES, OP, "an image of {old:?} would become {size:?}, above the limit of 1 GiB");
    Ok(())
}

fn fits_in(part: [usize; 2], whole: [usize; 2]) -> bool {
    part[0] <= whole[0] && part[1] <= whole[1]
}

/// A part with a uniform area and log-uniform proportions. If no attempt fits, it is the largest part in the middle
/// whose proportions are allowed.
fn random_part(picture: &Picture, min_area: f64, generator: &Generator) -> Picture {
    let whole @ [height, width] = picture.size;
    for _ in 0..CROP_ATTEMPTS {
        let area = (height * width) as f64 * (min_area + (1.0 - min_area) * generator.uniform());
        let ratio = WIDEST_RATIO.powf(2.0 * generator.uniform() - 1.0);
        let size = [(area / ratio).sqrt().round() as usize, (area * ratio).sqrt().round() as usize];
        if !size.contains(&0) && fits_in(size, whole) {
            return picture.window(random_corner(whole, size, generator), size);
        }
    }
    let longest_beside = |side: usize| (side as f64 * WIDEST_RATIO).round() as usize;
    let size = [height.min(longest_beside(width)), width.min(longest_beside(height))];
    picture.window(centred_corner(whole, size), size)
}

/// The corner of a window that lies anywhere inside `whole`.
fn random_corner(whole: [usize; 2], size: [usize; 2], generator: &Generator) -> [isize; 2] {
    let margin = |axis: usize| generator.below(whole[axis] - size[axis] + 1) as isize;
    [margin(0), margin(1)]
}

/// The corner of a window in the middle, rounded as torchvision does.
fn centred_corner(whole: [usize; 2], size: [usize; 2]) -> [isize; 2] {
    let margin = |axis: usize| match whole[axis] as isize - size[axis] as isize {
        spare @ 0.. => (spare as f64 / 2.0).round_ties_even() as isize,
        lacking => lacking / 2,
    };
    [margin(0), margin(1)]
}
