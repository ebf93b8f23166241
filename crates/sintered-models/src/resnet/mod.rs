//! ResNet.

mod config;
mod preprocessing;

use std::collections::BTreeMap;
use std::path::Path;

use self::config::{Bottleneck, ResNetConfig, ResNetStage, SourceLibrary, name_in_transformers};
use self::preprocessing::write_preprocessor;
use sintered::Result;
use sintered::data::ImageTransform;
use sintered::io::Weights;
use sintered::prelude::*;

use crate::Pretrained;
use crate::config::Config;
use crate::layers::{converted_to, dtype_and_device_of, new_labels};
use crate::origin::{ModelTask, Origin};
use crate::pretrained::Architecture;
use crate::source::ModelFiles;

/// A ResNet, ResNeXt or wide ResNet image classifier, from `timm` or from `transformers`.
///
/// Its parameters have the names of `timm` and torchvision. As a [`Layer`], it maps normalised images
/// `[batch, channels, height, width]` of any size to logits `[batch, labels]`.
///
/// See He et al., "Deep Residual Learning for Image Recognition" (2015); Xie et al., "Aggregated Residual
/// Transformations for Deep Neural Networks" (2016); and Zagoruyko and Komodakis, "Wide Residual Networks" (2016).
#[derive(Debug, Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    #[module(flatten)]
    stages: BTreeMap<String, Vec<ResidualBlock>>,
    fc: Linear,
    #[module(flatten)]
    origin: Origin,
    #[module(skip)]
    config: ResNetConfig,
}

/// Two convolutions, or three with a bottleneck, and a skip connection around them.
#[derive(Debug, Module)]
struct ResidualBlock {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    conv3: Option<Conv2d>,
    bn3: Option<BatchNorm2d>,
    downsample: Option<(Conv2d, BatchNorm2d)>,
}

fn conv([inputs, outputs]: [usize; 2], size: usize, stride: usize, groups: usize) -> (Conv2d, BatchNorm2d) {
    let layer = Conv2d::new(inputs, outputs, size).stride(stride).padding(size / 2).groups(groups).without_bias();
    let weight = Init::kaiming_normal().fan_out().param(layer.weight().shape()).stored_in_order([2, 3, 1, 0]);
    (layer.with_weight(weight), BatchNorm2d::new(outputs))
}

impl ResidualBlock {
    fn new(inputs: usize, stride: usize, stage: &ResNetStage) -> Self {
        let outputs = stage.outputs;
        let ((conv1, bn1), (conv2, bn2), third) = match stage.bottleneck {
            None => (conv([inputs, outputs], 3, stride, 1), conv([outputs; 2], 3, 1, 1), None),
            Some(Bottleneck { width, groups }) => (
                conv([inputs, width], 1, 1, 1),
                conv([width; 2], 3, stride, groups),
                Some(conv([width, outputs], 1, 1, 1)),
            ),
        };
        let (conv3, bn3) = third.unzip();
        let downsample = (stride != 1 || inputs != outputs).then(|| conv([inputs, outputs], 1, stride, 1));
        Self { conv1, bn1, conv2, bn2, conv3, bn3, downsample }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let skipped = self.downsample.as_ref().map_or(x.clone(), |(conv, norm)| norm.forward(&conv.forward(x)));
        let mut y = self.bn2.forward(&self.conv2.forward(&self.bn1.forward(&self.conv1.forward(x)).relu()));
        if let Some((conv, norm)) = self.conv3.as_ref().zip(self.bn3.as_ref()) {
            y = norm.forward(&conv.forward(&y.relu()));
        }
        (y + skipped).relu()
    }
}

impl ResNet {
    /// The last stage's output, averaged over each image: `[batch, features]`.
    #[track_caller]
    pub fn features(&self, images: &Tensor) -> Tensor {
        assert!(images.rank() == 4, "ResNet: expected images [batch, channels, height, width], not {images:?}");
        let x = self.bn1.forward(&self.conv1.forward(images)).relu().max_pool2d(Window::new(3).stride(2).padding(1));
        self.stages.values().flatten().fold(x, |x, block| block.forward(&x)).mean_axis([2, 3])
    }

    /// The layer that maps [`features`](Self::features) to logits.
    pub fn head(&self) -> &Linear {
        &self.fc
    }

    /// Replaces the head by an untrained one, with a class for each of `labels`.
    ///
    /// # Panics
    /// If there are no labels.
    #[must_use]
    #[track_caller]
    pub fn with_new_head(mut self, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.config.relabel(new_labels("ResNet::with_new_head", labels));
        self.origin.new_modules = vec!["fc"];
        let head = Linear::new(self.fc.weight().shape()[1], self.config.labels.len());
        Self { fc: converted_to(head, dtype_and_device_of(self.bn1.weight())), ..self }
    }

    /// The name of each class.
    pub fn labels(&self) -> &[String] {
        &self.config.labels
    }

    /// The preprocessing that the model's files ask for before a picture is classified: a resize, a centre crop and a
    /// normalisation.
    pub fn transform(&self) -> ImageTransform {
        self.config.preprocessing.for_evaluation()
    }

    /// The augmentation for fine-tuning: a random crop of at least half the picture, a random flip, and the
    /// normalisation.
    pub fn training_transform(&self) -> ImageTransform {
        self.config.preprocessing.for_training()
    }
}

impl Layer for ResNet {
    #[track_caller]
    fn forward(&self, images: &Tensor) -> Tensor {
        self.fc.forward(&self.features(images))
    }
}

impl Architecture for ResNet {
    fn build(files: &ModelFiles) -> Result<Self> {
        let config = ResNetConfig::read(files)?;
        let (conv1, bn1) = conv([config.channels, config.stem], 7, 2, 1);
        let (mut stages, mut width) = (BTreeMap::new(), config.stem);
        for (index, stage) in config.stages.iter().enumerate() {
            let first = ResidualBlock::new(width, if index == 0 { 1 } else { 2 }, stage);
            width = stage.outputs;
            let blocks = std::iter::once(first).chain((1..stage.blocks).map(|_| ResidualBlock::new(width, 1, stage)));
            stages.insert(format!("layer{}", index + 1), blocks.collect());
        }
        let mut origin = files.origin(ModelTask::ImageClassification);
        if let SourceLibrary::Transformers(_) = config.library {
            origin.file_name = Some(name_in_transformers);
        }
        Ok(Self { conv1, bn1, stages, fc: Linear::new(width, config.labels.len()), origin, config })
    }

    fn adapt(&mut self, _: &ModelFiles, weights: Weights) -> Result<Weights> {
        let params = self.named_parameters().into_iter().map(|(name, _)| name);
        let ours = params.chain(self.named_buffers().into_iter().map(|(name, _)| name));
        let names: BTreeMap<_, _> = ours.map(|name| (self.config.library.file_name(&name), name)).collect();
        Ok(weights.rename(|name| names.get(name).map_or(name, String::as_str).to_owned()))
    }

    fn export(&self, name: String, tensor: Tensor) -> (String, Tensor) {
        (self.config.library.file_name(&name), tensor)
    }

    fn config(&self) -> Config {
        self.config.to_save()
    }

    fn save_extras(&self, folder: &Path) -> Result<()> {
        match &self.config.library {
            SourceLibrary::Transformers(preprocessor) => write_preprocessor(preprocessor, folder),
            SourceLibrary::Timm => Ok(()),
        }
    }
}

impl Pretrained for ResNet {}
