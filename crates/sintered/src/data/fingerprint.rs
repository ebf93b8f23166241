//! Recognising a loader's data again from a bounded sample of its batches.
//!
//! Batches are made with a fixed generator, so random augmentation gives the same each time. Where a data set has
//! randomness of its own, the tensors that differ from one reading to the next are left out. Floats are compared by a
//! random projection and not by their bits, since another processor may round them differently.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sintered_core::internal::formula;
use sintered_ir::op::{Fold, Reduction};

use crate::container::Flat;
use crate::module::BatchSource;
use crate::{DType, Device, Generator, Result, Tensor, Tensors, no_grad, with_generator};

/// A sample ends with the batch that reaches one of these limits.
struct Limits {
    batches: usize,
    items: usize,
    elements: usize,
}

const IN_MEMORY: Limits = Limits { batches: 256, items: usize::MAX, elements: 1 << 26 };
const READ_ON_DEMAND: Limits = Limits { batches: 256, items: 2048, elements: 1 << 22 };

/// How often a batch that differs is read again, to see whether it differs from itself.
const REREADINGS: usize = 16;
/// The share of a tensor's norm by which its projection may differ: a hundred times the rounding of `f32`.
const TOLERANCE: f32 = 1e-5;

/// What is kept of a loader's data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    items: Option<usize>,
    order: BTreeMap<String, String>,
    batch_size: usize,
    batches: Vec<Digests>,
}

impl Fingerprint {
    pub fn of(source: &dyn BatchSource, order_matters: bool) -> Self {
        let batch_size = source.sample_batch_size();
        let limits = if source.is_in_memory() { IN_MEMORY } else { READ_ON_DEMAND };
        let most_batches = limits.items.div_ceil(batch_size).clamp(2, limits.batches);
        let most_batches = if is_repeatable(source, batch_size) { most_batches } else { 0 };
        let (mut batches, mut elements) = (Vec::new(), 0);
        for batch in source.sample(batch_size, 0).take(most_batches) {
            elements += batch.iter().flat_map(|batch| &batch.tensors).map(Tensor::numel).sum::<usize>();
            batches.push(Digests::of(batch));
            if elements >= limits.elements {
                break;
            }
        }
        if !source.is_in_memory() {
            let again = source.sample(batch_size, 0);
            batches.iter_mut().zip(again).for_each(|(first, again)| first.keep_same(&Digests::of(again)));
        }
        let order = if order_matters { source.order() } else { BTreeMap::new() };
        Self { items: source.items(), order, batch_size, batches }
    }

    /// A line for each way in which `source`, the loader called `name`, is not what this was taken of.
    pub fn differences(&self, name: &str, source: &dyn BatchSource) -> Vec<String> {
        let order = if self.order.is_empty() { BTreeMap::new() } else { source.order() };
        let difference = |(setting, is): (&String, &String)| {
            let was = self.order.get(setting).filter(|&was| was != is)?;
            Some(format!("{name}.{setting} was {was}, but is now {is}"))
        };
        let mut found: Vec<_> = order.iter().filter_map(difference).collect();
        match (self.items, source.items()) {
            (Some(was), Some(is)) if was != is => {
                found.push(format!("the data of {name} had {was} items, but has {is}"))
            }
            _ if self.has_other_contents(source) => found.push(format!("the data of {name} has other contents")),
            _ => {}
        }
        found
    }

    fn has_other_contents(&self, source: &dyn BatchSource) -> bool {
        let mut next = 0;
        loop {
            // The sample is closed before a batch is read again, since a stream may allow only one reader.
            let sample = source.sample(self.batch_size, next).map(Digests::of);
            let suspect = (next..self.batches.len()).zip(sample).find(|(number, is)| is.differ(&self.batches[*number]));
            let Some((number, mut is)) = suspect else { return false };
            let still_differs = (0..REREADINGS).all(|_| {
                is.keep_same(&Digests::of(source.sample(self.batch_size, number).next().flatten()));
                is.differ(&self.batches[number])
            });
            if still_differs {
                return true;
            }
            next = number + 1;
        }
    }
}

/// False for a live stream, which never gives a batch twice, and of which a sample would only use up data.
fn is_repeatable(source: &dyn BatchSource, batch_size: usize) -> bool {
    if source.items().is_some() {
        return true;
    }
    let [mut first, again] = [(); 2].map(|()| Digests::of(source.sample(batch_size, 0).next().flatten()));
    first.keep_same(&again);
    first.0.iter().skip(1).any(Option::is_some)
}

/// A digest of a batch's structure, and then one of each tensor. What cannot be relied on is `None`, or missing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Digests(Vec<Option<Digest>>);

impl Digests {
    fn of(batch: Option<Flat>) -> Self {
        let Some(Flat { tensors, words }) = batch else { return Self::default() };
        let structure = Digest(checksum(words.into_iter().chain([tensors.len() as u64])), 0.0, 0.0);
        let digests = tensors.iter().map(|tensor| no_grad(|| Digest::of(tensor)).ok());
        Self([Some(structure)].into_iter().chain(digests).collect())
    }

    fn keep_same(&mut self, other: &Self) {
        self.0.truncate(other.0.len());
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own = own.filter(|own| other.is_some_and(|other| own.matches(other)));
        }
    }

    fn differ(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).filter_map(|(own, other)| own.zip(*other)).any(|(own, other)| !own.matches(other))
    }
}

/// A checksum of what must be exact; and of floats, a projection and the norm.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Digest(u32, f32, f32);

impl Digest {
    fn of(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.try_to(Device::cpu())?;
        let shape = checksum(tensor.shape().iter().map(|&size| size as u64));
        if !tensor.dtype().is_float() || tensor.numel() == 0 {
            return Ok(Self(crc32c::crc32c_append(shape, &tensor.to_bytes()), 0.0, 0.0));
        }
        let rows = tensor.shape().first().copied().unwrap_or(1);
        let columns = tensor.numel() / rows;
        let (across, down) =
            with_generator(&Generator::new(0), || (Tensor::rand([1, columns]), Tensor::rand([rows, 1])));
        let project = formula!("fingerprint", |x, across, down| => {
            // The logarithm keeps a column of large numbers from hiding the others. It is never above 89.
            let x = x.cast(DType::F32);
            let x = x.abs().lt(f64::INFINITY).select(x.sign() * x.abs().log1p(), 100.0);
            [x * (across - 0.5) * (down + 0.5), x * x]
        });
        let sum = Some(Fold { reduction: Reduction::Sum, axes: (0..2).collect() });
        let sums = project.try_fold(&[&tensor.try_reshape([rows, columns])?, &across, &down], &[sum; 2])?;
        Ok(Self(shape, sums[0].try_item()? as f32, sums[1].try_item()?.sqrt() as f32))
    }

    fn matches(self, Self(exact, projection, norm): Self) -> bool {
        let is_near = |own: f32, other: f32| (own - other).abs() <= TOLERANCE * norm;
        self.0 == exact && is_near(self.1, projection)
    }
}

/// CRC-32C of whole numbers.
pub(super) fn checksum(numbers: impl IntoIterator<Item = u64>) -> u32 {
    numbers.into_iter().fold(0, |sum, number| crc32c::crc32c_append(sum, &number.to_le_bytes()))
}

pub(super) fn flattened(batch: &impl Tensors) -> Flat {
    let mut flat = Flat::default();
    batch.flatten(&mut flat);
    flat
}

/// Each of `0..count` once, starting with the last. Any first few are spread evenly, since the stride between them is
/// near `count` over the golden ratio.
pub(super) fn spread(count: usize) -> impl Iterator<Item = usize> {
    let is_coprime = |&stride: &usize| {
        let (mut a, mut b) = (count, stride);
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a <= 1
    };
    let stride = ((count as f64 * 0.618) as usize..count).find(is_coprime).unwrap_or(1);
    (0..count).map(move |turn| count - 1 - (turn as u128 * stride as u128 % count as u128) as usize)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_spread_has_each_number_once() {
        for count in 0..100 {
            let mut numbers: Vec<_> = super::spread(count).collect();
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..count));
        }
    }
}
