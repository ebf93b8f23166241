//! Labelled images, in memory or in folders, and what is done to each on its way into a batch.

#[cfg(feature = "image")]
mod folder;
mod picture;
mod transform;

use sintered_core::internal::require;

#[cfg(feature = "image")]
pub use self::folder::{ImageFolder, read_image};
pub use self::transform::ImageTransform;
use super::{Batch, BatchContext, Dataset, TensorDataset};
use crate::{Result, Tensor, with_generator};

/// Images of one size in memory, with their targets. Each batch goes through an [`ImageTransform`], so `u8` images stay
/// small until they are used.
#[derive(Clone, Debug)]
pub struct ImageDataset {
    data: TensorDataset,
    transform: ImageTransform,
}

impl ImageDataset {
    /// A data set of images `[count, channels, height, width]`. Its batches are `f32`, from 0 to 1 if they were `u8`.
    ///
    /// # Errors
    /// Unless the images have four axes and the targets' first axis is as long as theirs.
    pub fn new(images: Tensor, targets: Tensor) -> Result<Self> {
        let shape = images.shape();
        require!(shape.len() == 4, "ImageDataset", "expected shape [count, channels, height, width], not {shape:?}");
        Ok(Self { data: TensorDataset::new(images, targets)?, transform: ImageTransform::new() })
    }

    /// Puts each image through `transform`.
    #[must_use]
    pub fn transform(self, transform: ImageTransform) -> Self {
        Self { transform, ..self }
    }

    /// All the images, as they were given.
    pub fn images(&self) -> &Tensor {
        self.data.inputs()
    }

    /// All the targets.
    pub fn targets(&self) -> &Tensor {
        self.data.targets()
    }
}

impl Dataset for ImageDataset {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.data.len()
    }

    fn batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<Batch> {
        let Batch { inputs, targets } = self.data.batch(indices, context)?;
        Ok(Batch { inputs: with_generator(context.generator(), || self.transform.apply(&inputs))?, targets })
    }
}
