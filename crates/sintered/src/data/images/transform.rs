//! Chains of crops, flips, resizes and normalisation.

use sintered_core::internal::require;

use super::picture::{Filter, Picture};
use crate::{DType, Generator, Pair, Result, Tensor};

const OP: &str = "ImageTransform";
/// For one image after a step: 1 GiB of floats.
const MAX_VALUES: usize = 1 << 28;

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
    steps: Vec<Step>,
    filter: Filter,
    whole_levels: bool,
}

#[derive(Clone, Debug)]
enum Step {
    Resize([usize; 2]),
    ResizeShorter(usize),
    Pad(usize),
    CenterCrop([usize; 2]),
    CenterCropFloor([usize; 2]),
    RandomCrop([usize; 2]),
    RandomResizedCrop([usize; 2], f64),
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

    fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Stretches to exactly this size. Resizing is bilinear, and smooths what it shrinks.
    #[track_caller]
    pub fn resize(self, size: impl Pair) -> Self {
        self.then(Step::Resize(positive(size)))
    }

    /// Resizes so that the shorter side has this length, and keeps the proportions.
    #[track_caller]
    pub fn resize_shorter_side(self, length: usize) -> Self {
        self.then(Step::ResizeShorter(positive(length)[0]))
    }

    /// Makes every resize of this transform bicubic. A `u8` image still stays between 0 and 1.
    pub fn bicubic(self) -> Self {
        Self { filter: Filter::Bicubic, ..self }
    }

    /// Makes every resize of a `u8` image round to whole levels after each of its two passes, as Pillow and torchvision
    /// do. It is slower and no more accurate, but gives a model the very pixels that it gets in Python.
    pub fn whole_levels(self) -> Self {
        Self { whole_levels: true, ..self }
    }

    /// Adds this many zeros on each side.
    pub fn pad(self, pixels: usize) -> Self {
        self.then(Step::Pad(pixels))
    }

    /// Cuts out the middle. An image that is too small is padded with zeros.
    #[track_caller]
    pub fn center_crop(self, size: impl Pair) -> Self {
        self.then(Step::CenterCrop(positive(size)))
    }

    /// As [`center_crop`](Self::center_crop), but a spare pixel always goes to the right or the bottom, as in
    /// `transformers`. torchvision rounds the corner to an even pixel.
    #[track_caller]
    pub fn center_crop_floor(self, size: impl Pair) -> Self {
        self.then(Step::CenterCropFloor(positive(size)))
    }

    /// Cuts out a part at a random place. An image that is too small is an error.
    #[track_caller]
    pub fn random_crop(self, size: impl Pair) -> Self {
        self.then(Step::RandomCrop(positive(size)))
    }

    /// Cuts out a random part, with at least the share `min_area` of the image and proportions from 3:4 to 4:3, and
    /// resizes that. torchvision's share is 0.08.
    ///
    /// # Panics
    /// Unless the share is above 0 and at most 1.
    #[track_caller]
    pub fn random_resized_crop(self, size: impl Pair, min_area: f64) -> Self {
        assert!(min_area > 0.0 && min_area <= 1.0, "{OP}: the area must be above 0 and at most 1, not {min_area}");
        self.then(Step::RandomResizedCrop(positive(size), min_area))
    }

    /// Swaps left and right in half of the images.
    pub fn random_flip(self) -> Self {
        self.then(Step::RandomFlip)
    }

    /// Swaps top and bottom in half of the images.
    pub fn random_vertical_flip(self) -> Self {
        self.then(Step::RandomVerticalFlip)
    }

    /// `(x - mean) / std`, with a pair for each channel or one for all.
    ///
    /// # Panics
    /// Unless there are as many of one as of the other, and each deviation is above 0.
    #[track_caller]
    pub fn normalize(self, mean: &[f64], std: &[f64]) -> Self {
        let usable = mean.len() == std.len() && !std.is_empty() && std.iter().all(|&std| std > 0.0);
        assert!(usable, "{OP}: the means {mean:?} need as many positive deviations, not {std:?}");
        self.then(Step::Normalize(mean.iter().zip(std).map(|(&mean, &std)| (mean as f32, std as f32)).collect()))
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
        let bytes = images.dtype() == DType::U8;
        let values: Vec<f32> = match bytes {
            true => images.try_to_vec::<u8>()?.into_iter().map(|byte| f32::from(byte) / 255.0).collect(),
            false => images.cast(DType::F32).try_to_vec()?,
        };

        let (generator, mut all, mut size) = (Generator::fork(), Vec::new(), [height, width]);
        for values in values.chunks_exact(channels * height * width) {
            let (mut picture, mut bounded) =
                (Picture { channels, size: [height, width], values: values.into() }, bytes);
            for step in &self.steps {
                picture = self.step(step, picture, bounded && self.whole_levels, &generator)?;
                bounded &= !matches!(step, Step::Normalize(_));
                if bounded && matches!(self.filter, Filter::Bicubic) {
                    picture.values.iter_mut().for_each(|value| *value = value.clamp(0.0, 1.0));
                }
            }
            size = picture.size;
            all.extend(picture.values);
        }
        Tensor::try_from_slice(&all, [batch, &[channels], &size].concat())
    }

    fn step(&self, step: &Step, mut picture: Picture, rounds: bool, random: &Generator) -> Result<Picture> {
        let (have, channels) = (picture.size, picture.channels);
        let allowed = |size: [usize; 2]| {
            let values = size[0].saturating_mul(size[1]).saturating_mul(channels);
            require!(values <= MAX_VALUES, OP, "an image of {have:?} would become {size:?}, above the limit of 1 GiB");
            Ok(size)
        };
        let resize = |picture: &Picture, size: [usize; 2]| -> Result<Picture> {
            if !rounds {
                return Ok(picture.resize(allowed(size)?, self.filter));
            }
            allowed([picture.size[0], size[1]])?;
            Ok(picture.resize_in_levels(allowed(size)?, self.filter))
        };
        let anywhere = |size: [usize; 2]| [0, 1].map(|axis| random.below(have[axis] - size[axis] + 1) as isize);
        match *step {
            Step::Resize(size) => picture = resize(&picture, size)?,
            Step::ResizeShorter(length) => {
                let size = have.map(|side| side.saturating_mul(length) / have[0].min(have[1]));
                picture = resize(&picture, size)?;
            }
            Step::Pad(pixels) => {
                let size = allowed(have.map(|side| side.saturating_add(pixels).saturating_add(pixels)))?;
                picture = picture.window([-(pixels as isize); 2], size);
            }
            Step::CenterCrop(size) => picture = picture.window(centred(have, allowed(size)?), size),
            Step::CenterCropFloor(size) => {
                let size = allowed(size)?;
                picture = picture.window([0, 1].map(|axis| (have[axis] as isize - size[axis] as isize) / 2), size);
            }
            Step::RandomCrop(size) => {
                require!(
                    size[0] <= have[0] && size[1] <= have[1],
                    OP,
                    "cannot crop {size:?} from {have:?}; resize or pad first"
                );
                picture = picture.window(anywhere(size), size);
            }
            Step::RandomResizedCrop(size, min_area) => {
                let part = match (0..10).find_map(|_| random_part(have, min_area, random)) {
                    Some(part) => picture.window(anywhere(part), part),
                    None => {
                        let part = [0, 1].map(|axis| have[axis].min((have[1 - axis] as f64 * WIDEST).round() as usize));
                        picture.window(centred(have, part), part)
                    }
                };
                picture = resize(&part, size)?;
            }
            Step::RandomFlip | Step::RandomVerticalFlip if random.below(2) == 0 => {}
            Step::RandomFlip => picture.mirror(),
            Step::RandomVerticalFlip => picture.turn_upside_down(),
            Step::Normalize(ref pairs) => {
                require!(
                    [1, channels].contains(&pairs.len()),
                    OP,
                    "{} means do not fit {channels} channels",
                    pairs.len()
                );
                for (plane, (mean, std)) in picture.planes_mut().zip(pairs.iter().cycle()) {
                    plane.iter_mut().for_each(|value| *value = (*value - mean) / std);
                }
            }
        }
        Ok(picture)
    }
}

const WIDEST: f64 = 4.0 / 3.0;

/// The size of a part with a uniform area and log-uniform proportions, if it fits.
fn random_part(have: [usize; 2], min_area: f64, random: &Generator) -> Option<[usize; 2]> {
    let area = (have[0] * have[1]) as f64 * (min_area + (1.0 - min_area) * random.uniform());
    let ratio = WIDEST.powf(2.0 * random.uniform() - 1.0);
    let part = [area / ratio, area * ratio].map(|square| square.sqrt().round() as usize);
    [0, 1].iter().all(|&axis| (1..=have[axis]).contains(&part[axis])).then_some(part)
}

/// The corner of a window in the middle, rounded as torchvision does.
fn centred(have: [usize; 2], size: [usize; 2]) -> [isize; 2] {
    [0, 1].map(|axis| match have[axis] as isize - size[axis] as isize {
        spare @ 0.. => (spare as f64 / 2.0).round_ties_even() as isize,
        lacking => lacking / 2,
    })
}
