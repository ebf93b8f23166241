//! From a picture to what an image model was trained on.

use std::path::Path;

use serde_json::Value;
use sintered::Result;
use sintered::data::ImageTransform;

use crate::config::Config;
use crate::keys;
use crate::source::Files;

const SIDE: std::ops::RangeInclusive<usize> = 1..=4096;
const IMAGENET: [[f64; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

const PREPROCESSOR: &str = "preprocessor_config.json";
/// Its section `image_processor` comes before the other file.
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
    deviation: Vec<f64>,
}

/// The means and the deviations of the channels. One number stands for all.
fn statistics(config: &Config, [mean, deviation]: [&str; 2], default: [[f64; 3]; 2]) -> Result<[Vec<f64>; 2]> {
    let mut means: Vec<f64> = config.one_or_many(mean)?.unwrap_or(default[0].into());
    let mut deviations: Vec<f64> = config.one_or_many(deviation)?.unwrap_or(default[1].into());
    match (&means[..], &deviations[..]) {
        (&[all], each) => means = vec![all; each.len()],
        (each, &[all]) => deviations = vec![all; each.len()],
        _ => {}
    }
    let is_usable = |deviation: &f64| (1e-9..=1e9).contains(deviation);
    if !means.is_empty() && deviations.len() == means.len() && deviations.iter().all(is_usable) {
        return Ok([means, deviations]);
    }
    Err(config.fault(deviation, format!("but it needs a positive number for each of the {} means", means.len())))
}

/// The side to resize to, so that a crop of `size` keeps the share `crop_pct` of it.
fn side_before_crop(config: &Config, size: usize) -> Result<usize> {
    Ok((size as f64 / config.within("crop_pct", 0.875, 0.25..=1.0)?) as usize)
}

fn crop_size(config: &Config) -> Result<[usize; 2]> {
    if !config.value("crop_size").is_some_and(Value::is_object) {
        return Ok([config.within("crop_size", 0, SIDE)?; 2]);
    }
    let size = config.section("crop_size")?;
    Ok([size.within("height", 0, SIDE)?, size.within("width", 0, SIDE)?])
}

impl Preprocessing {
    pub fn of_timm(config: &Config) -> Result<Self> {
        let [_, size, width] = config.get::<[usize; 3]>("input_size")?.unwrap_or([3, 224, 224]);
        if size != width || !SIDE.contains(&size) {
            return Err(config.fault("input_size", format!("but only squares of up to {} are implemented", SIDE.end())));
        }
        let squashes = config.choice("crop_mode", Some("center"), &[("center", false), ("squash", true)])?;
        let (start, side) = (ImageTransform::new(), side_before_crop(config, size)?);
        let [mean, deviation] = statistics(config, ["mean", "std"], IMAGENET)?;
        Ok(Self {
            framing: if squashes { start.resize(side) } else { start.resize_shorter_side(side) }.center_crop(size),
            size: [size; 2],
            bicubic: config.choice("interpolation", Some("bicubic"), &[("bilinear", false), ("bicubic", true)])?,
            mean,
            deviation,
        })
    }

    /// From the settings of `ConvNextImageProcessor`, with its defaults.
    pub fn of_transformers(config: &Config) -> Result<Self> {
        config.check(&keys::PREPROCESSOR)?;
        let side = match config.value("size") {
            Some(Value::Object(_)) => config.section("size")?.within("shortest_edge", 0, SIDE)?,
            _ => config.within("size", 384, SIDE)?,
        };
        let start = ImageTransform::new();
        let resized = match config.on_unless_denied("do_resize")? {
            false => start,
            true if side >= 384 => start.resize(side),
            true => start.resize_shorter_side(side_before_crop(config, side)?).center_crop_floor(side),
        };
        let (framing, size) = match config.flag("do_center_crop", false)? {
            true => crop_size(config).map(|size| (resized.center_crop_floor(size), size))?,
            false => (resized, [side; 2]),
        };

        let statistics = match config.on_unless_denied("do_normalize")? {
            true => statistics(config, ["image_mean", "image_std"], [[0.5; 3]; 2])?,
            false => [vec![0.0], vec![1.0]],
        };
        let rescales = config.on_unless_denied("do_rescale")?;
        let white = 255.0 * if rescales { config.within("rescale_factor", 1.0 / 255.0, 1e-6..=1e6)? } else { 1.0 };
        // `(white·x - mean) / deviation` is `(x - mean/white) / (deviation/white)`.
        let [mean, deviation] = statistics.map(|values| values.iter().map(|value| value / white).collect());
        // Pillow's numbers for bilinear and bicubic.
        let bicubic = !config.is_null("resample") && config.within("resample", 3, 2..=3)? == 3;
        Ok(Self { framing, size, bicubic, mean, deviation })
    }

    pub fn for_evaluation(&self) -> ImageTransform {
        self.finish(self.framing.clone().whole_levels())
    }

    pub fn for_training(&self) -> ImageTransform {
        self.finish(ImageTransform::new().random_resized_crop(self.size, 0.5).random_flip())
    }

    fn finish(&self, steps: ImageTransform) -> ImageTransform {
        if self.bicubic { steps.bicubic() } else { steps }.normalize(&self.mean, &self.deviation)
    }
}

/// The settings of a `transformers` model's image processor. A model that has none gets those of ImageNet.
pub(super) fn read_preprocessor(files: &Files, model: &Config) -> Result<Config> {
    let config = match files.optional_config(PROCESSOR)?.filter(|whole| whole.value(SECTION).is_some()) {
        Some(whole) => whole.section(SECTION)?,
        None => files.optional_config(PREPROCESSOR)?.unwrap_or_else(|| {
            Config::empty(PREPROCESSOR).with("size", 224).with("image_mean", IMAGENET[0]).with("image_std", IMAGENET[1])
        }),
    };
    let places =
        [(&config, "image_processor_type"), (&config, "feature_extractor_type"), (model, "image_processor_type")];
    match places.iter().find(|(place, key)| place.value(key).is_some()) {
        Some((place, key)) => place.choice(key, None, &CLASSES).map(|()| config.clone()),
        None => Ok(config.with("image_processor_type", CLASSES[0].0)),
    }
}

pub(super) fn write_preprocessor(config: &Config, folder: &Path) -> Result<()> {
    config.write(&folder.join(PREPROCESSOR))?;
    // An earlier one would hide what was just written.
    let whole = folder.join(PROCESSOR);
    if whole.exists() { Config::read(&whole)?.with(SECTION, config).write(&whole) } else { Ok(()) }
}
