//! The preprocessing that turns a picture into the input that an image model was trained on.

use std::path::Path;

use serde_json::Value;
use sintered::Result;
use sintered::data::ImageTransform;

use crate::config::Config;
use crate::keys;
use crate::source::ModelFiles;

const SIDE: std::ops::RangeInclusive<usize> = 1..=4096;
const IMAGENET: [[f64; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

const PREPROCESSOR: &str = "preprocessor_config.json";
/// If this file has the section `image_processor`, that takes precedence over the other file.
const PROCESSOR: &str = "processor_config.json";
const SECTION: &str = "image_processor";
/// The names of the class that `transformers` uses for a ResNet. Others resize and crop in other ways.
const CLASSES: [(&str, ()); 4] = [
    ("ConvNextImageProcessor", ()),
    ("ConvNextImageProcessorFast", ()),
    ("ConvNextImageProcessorPil", ()),
    ("ConvNextFeatureExtractor", ()),
];

/// How a model's pictures are prepared.
#[derive(Clone, Debug)]
pub(super) struct Preprocessing {
    /// The resizes and crops of evaluation.
    framing: ImageTransform,
    /// The height and the width of a picture in training.
    size: [usize; 2],
    bicubic: bool,
    /// For values from 0 to 1.
    mean: Vec<f64>,
    std: Vec<f64>,
}

/// The mean and the standard deviation of each channel. A single number applies to all channels.
fn statistics(config: &Config, [mean, std]: [&str; 2], default: [[f64; 3]; 2]) -> Result<[Vec<f64>; 2]> {
    let mut means: Vec<f64> = config.one_or_many(mean)?.unwrap_or(default[0].into());
    let mut stds: Vec<f64> = config.one_or_many(std)?.unwrap_or(default[1].into());
    match (&means[..], &stds[..]) {
        (&[all], each) => means = vec![all; each.len()],
        (each, &[all]) => stds = vec![all; each.len()],
        _ => {}
    }
    let is_usable = |std: &f64| (1e-9..=1e9).contains(std);
    if !means.is_empty() && stds.len() == means.len() && stds.iter().all(is_usable) {
        return Ok([means, stds]);
    }
    Err(config.error(std, format!("but it needs a positive number for each of the {} means", means.len())))
}

/// The side to resize to, so that a crop of `size` keeps the fraction `crop_pct` of it.
fn side_before_crop(config: &Config, size: usize) -> Result<usize> {
    Ok((size as f64 / config.in_range("crop_pct", 0.875, 0.25..=1.0)?) as usize)
}

fn crop_size(config: &Config) -> Result<[usize; 2]> {
    if !config.value("crop_size").is_some_and(Value::is_object) {
        return Ok([config.in_range("crop_size", 0, SIDE)?; 2]);
    }
    let size = config.section("crop_size")?;
    Ok([size.in_range("height", 0, SIDE)?, size.in_range("width", 0, SIDE)?])
}

impl Preprocessing {
    pub fn of_timm(config: &Config) -> Result<Self> {
        let [_, size, width] = config.get::<[usize; 3]>("input_size")?.unwrap_or([3, 224, 224]);
        if size != width || !SIDE.contains(&size) {
            return Err(config.error("input_size", format!("but only squares of up to {} are implemented", SIDE.end())));
        }
        let squashes = config.choice("crop_mode", Some("center"), &[("center", false), ("squash", true)])?;
        let (start, side) = (ImageTransform::new(), side_before_crop(config, size)?);
        let [mean, std] = statistics(config, ["mean", "std"], IMAGENET)?;
        Ok(Self {
            framing: if squashes { start.resize(side) } else { start.resize_shorter_side(side) }.center_crop(size),
            size: [size; 2],
            bicubic: config.choice("interpolation", Some("bicubic"), &[("bilinear", false), ("bicubic", true)])?,
            mean,
            std,
        })
    }

    /// From the settings of `ConvNextImageProcessor`, with its defaults.
    pub fn of_transformers(config: &Config) -> Result<Self> {
        config.check_keys(&keys::PREPROCESSOR)?;
        let side = match config.value("size") {
            Some(Value::Object(_)) => config.section("size")?.in_range("shortest_edge", 0, SIDE)?,
            _ => config.in_range("size", 384, SIDE)?,
        };
        let start = ImageTransform::new();
        let resized = match config.flag_on_by_default("do_resize")? {
            false => start,
            true if side >= 384 => start.resize(side),
            true => start.resize_shorter_side(side_before_crop(config, side)?).center_crop_floor(side),
        };
        let (framing, size) = match config.flag("do_center_crop", false)? {
            true => crop_size(config).map(|size| (resized.center_crop_floor(size), size))?,
            false => (resized, [side; 2]),
        };

        let statistics = match config.flag_on_by_default("do_normalize")? {
            true => statistics(config, ["image_mean", "image_std"], [[0.5; 3]; 2])?,
            false => [vec![0.0], vec![1.0]],
        };
        let rescales = config.flag_on_by_default("do_rescale")?;
        let white = 255.0 * if rescales { config.in_range("rescale_factor", 1.0 / 255.0, 1e-6..=1e6)? } else { 1.0 };
        // `(white·x - mean) / deviation` is `(x - mean/white) / (deviation/white)`.
        let [mean, std] = statistics.map(|values| values.iter().map(|value| value / white).collect());
        // Pillow's numbers for bilinear and bicubic.
        let bicubic = !config.is_null("resample") && config.in_range("resample", 3, 2..=3)? == 3;
        Ok(Self { framing, size, bicubic, mean, std })
    }

    pub fn for_evaluation(&self) -> ImageTransform {
        self.finish(self.framing.clone().whole_levels())
    }

    pub fn for_training(&self) -> ImageTransform {
        self.finish(ImageTransform::new().random_resized_crop(self.size, 0.5).random_flip())
    }

    fn finish(&self, steps: ImageTransform) -> ImageTransform {
        if self.bicubic { steps.bicubic() } else { steps }.normalize(&self.mean, &self.std)
    }
}

/// The settings of a `transformers` model's image processor. A model that has none gets those of ImageNet.
pub(super) fn read_preprocessor(files: &ModelFiles, model: &Config) -> Result<Config> {
    let config = match files.optional_config(PROCESSOR)?.filter(|whole| whole.value(SECTION).is_some()) {
        Some(whole) => whole.section(SECTION)?,
        None => files.optional_config(PREPROCESSOR)?.unwrap_or_else(|| {
            Config::empty(PREPROCESSOR).with("size", 224).with("image_mean", IMAGENET[0]).with("image_std", IMAGENET[1])
        }),
    };
    let candidates =
        [(&config, "image_processor_type"), (&config, "feature_extractor_type"), (model, "image_processor_type")];
    match candidates.iter().find(|(file, key)| file.value(key).is_some()) {
        Some((file, key)) => file.choice(key, None, &CLASSES).map(|()| config.clone()),
        None => Ok(config.with("image_processor_type", CLASSES[0].0)),
    }
}

pub(super) fn write_preprocessor(config: &Config, folder: &Path) -> Result<()> {
    config.write(&folder.join(PREPROCESSOR))?;
    // A section in an existing `processor_config.json` would take precedence over what was just written.
    let whole = folder.join(PROCESSOR);
    if whole.exists() { Config::read(&whole)?.with(SECTION, config).write(&whole) } else { Ok(()) }
}
