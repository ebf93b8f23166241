//! Recognising a loader's data again from a bounded sample of its batches.
//!
//! Where a data set has randomness of its own, the tensors that differ from one reading to the next are left out.
//! Floats are compared by a random projection and not by their bits, since another processor may round them
//! differently.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sintered_core::internal::formula;
use sintered_core::internal::sorting::by_name;
use sintered_ir::op::{Fold, Reduction};

use crate::container::Flat;
use crate::data::LoaderData;
use crate::module::{Detail, Visitor};
use crate::{DType, Device, Generator, Result, Stateful, Tensor, no_grad, with_generator};

/// A sample ends with the batch that reaches one of these limits.
struct SampleLimits {
    batches: usize,
    items: usize,
    elements: usize,
}

const IN_MEMORY: SampleLimits = SampleLimits { batches: 256, items: usize::MAX, elements: 1 << 26 };
const READ_ON_DEMAND: SampleLimits = SampleLimits { batches: 256, items: 2048, elements: 1 << 22 };

/// How often a batch that differs is read again, to see whether it differs from itself.
const REREADINGS: usize = 16;
/// The share of a tensor's norm by which its projection may differ: a hundred times the rounding of `f32`.
const TOLERANCE: f32 = 1e-5;

/// Calls `action` with the name and the data of each loader in `state`.
pub(super) fn for_each_loader(state: &dyn Stateful, action: &mut dyn FnMut(&str, &LoaderData)) {
    Visitor::details(state, |name, detail| {
        if let Detail::Data(data) = detail
            && let Some(data) = data.downcast_ref()
        {
            action(name, data);
        }
    });
}

/// A loader whose data is recognised, but whose order and position do not matter, as with validation.
pub(super) struct DataOnly<'a>(pub &'a dyn Stateful);

impl Stateful for DataOnly<'_> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        for_each_loader(self.0, &mut |_, data| {
            let mut unordered = data.clone();
            unordered.order_matters = false;
            visitor.show(Detail::Data(&unordered));
        });
    }
}

/// What a checkpoint keeps of a loader's data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct DataFingerprint {
    items: Option<usize>,
    /// The settings that decide which items share a batch, by name. It is empty if the order does not matter.
    order: BTreeMap<String, String>,
    batch_size: usize,
    batches: Vec<BatchDigest>,
}

impl DataFingerprint {
    pub fn of(data: &LoaderData) -> Self {
        let batch_size = data.sample_batch_size();
        let batches = if is_repeatable(data, batch_size) { digest_sample(data, batch_size) } else { Vec::new() };
        let order = if data.order_matters { order_settings(data) } else { BTreeMap::new() };
        Self { items: data.item_count(), order, batch_size, batches }
    }

    /// A line for each way in which `data`, of the loader called `name`, is not what this was taken of.
    pub fn differences(&self, name: &str, data: &LoaderData) -> Vec<String> {
        let mut found = Vec::new();
        if !self.order.is_empty() {
            for (setting, is) in order_settings(data) {
                if let Some(was) = self.order.get(&setting).filter(|&was| *was != is) {
                    found.push(format!("{name}.{setting} was {was}, but is now {is}"));
                }
            }
        }
        if let Some((was, is)) = self.items.zip(data.item_count()).filter(|(was, is)| was != is) {
            found.push(format!("the data of {name} had {was} items, but has {is}"));
        } else if self.has_other_contents(data) {
            found.push(format!("the data of {name} has other contents"));
        }
        found
    }

    fn has_other_contents(&self, data: &LoaderData) -> bool {
        let mut first_unchecked = 0;
        while let Some((number, mut digest)) = self.next_differing_batch(data, first_unchecked) {
            // The difference counts only if it is in a tensor that stays the same whenever the batch is read.
            let always_differs = (0..REREADINGS).all(|_| {
                digest.keep_what_matches(&BatchDigest::read(data, self.batch_size, number));
                digest.differs_from(&self.batches[number])
            });
            if always_differs {
                return true;
            }
            first_unchecked = number + 1;
        }
        false
    }

    /// Its number and its present digest. The sample is closed on return, since a stream may allow only one reader.
    fn next_differing_batch(&self, data: &LoaderData, first: usize) -> Option<(usize, BatchDigest)> {
        let digests = data.sample(self.batch_size, first).map(BatchDigest::of);
        (first..self.batches.len()).zip(digests).find(|(number, digest)| digest.differs_from(&self.batches[*number]))
    }
}

/// False for a live stream, which never gives a batch twice, and of which a sample would only use up data.
fn is_repeatable(data: &LoaderData, batch_size: usize) -> bool {
    let is_dataset = data.item_count().is_some();
    if is_dataset {
        return true;
    }
    let mut first_batch = BatchDigest::read(data, batch_size, 0);
    first_batch.keep_what_matches(&BatchDigest::read(data, batch_size, 0));
    first_batch.has_a_tensor()
}

fn digest_sample(data: &LoaderData, batch_size: usize) -> Vec<BatchDigest> {
    let limits = if data.is_in_memory() { IN_MEMORY } else { READ_ON_DEMAND };
    let most_batches = limits.items.div_ceil(batch_size).clamp(2, limits.batches);
    let (mut digests, mut elements) = (Vec::new(), 0);
    for batch in data.sample(batch_size, 0).take(most_batches) {
        elements += batch.iter().flat_map(|batch| &batch.tensors).map(Tensor::numel).sum::<usize>();
        digests.push(BatchDigest::of(batch));
        if elements >= limits.elements {
            break;
        }
    }
    if !data.is_in_memory() {
        // A second reading shows which tensors have randomness of their own.
        for (digest, again) in digests.iter_mut().zip(data.sample(batch_size, 0)) {
            digest.keep_what_matches(&BatchDigest::of(again));
        }
    }
    digests
}

fn order_settings(data: &LoaderData) -> BTreeMap<String, String> {
    let Some(order) = data.order() else { return BTreeMap::new() };
    let shown = |items: Option<Vec<usize>>| match items {
        Some(items) => format!("{:08x}", checksum(items.into_iter().map(|item| item as u64))),
        None => "not set".to_owned(),
    };
    let settings = [
        ("shuffle", order.shuffle.to_string()),
        ("drop_last", order.drop_last.to_string()),
        ("weights", shown(order.drawn_items)),
        ("order", shown(order.ordered_items)),
    ];
    by_name(settings.map(|(name, value)| (name.to_owned(), value)))
}

/// A digest of a batch's structure, and then one of each tensor. What cannot be relied on is `None`, or missing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct BatchDigest(Vec<Option<Digest>>);

impl BatchDigest {
    fn of(batch: Option<Flat>) -> Self {
        let Some(Flat { tensors, words }) = batch else { return Self::default() };
        let structure = Digest::exact(checksum(words.into_iter().chain([tensors.len() as u64])));
        let digests = tensors.iter().map(|tensor| no_grad(|| Digest::of(tensor)).ok());
        Self([Some(structure)].into_iter().chain(digests).collect())
    }

    /// Reads one batch of the sample afresh.
    fn read(data: &LoaderData, batch_size: usize, number: usize) -> Self {
        Self::of(data.sample(batch_size, number).next().flatten())
    }

    fn has_a_tensor(&self) -> bool {
        self.0.iter().skip(1).any(Option::is_some)
    }

    fn keep_what_matches(&mut self, other: &Self) {
        self.0.truncate(other.0.len());
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own = own.filter(|own| other.is_some_and(|other| own.matches(other)));
        }
    }

    /// Only the digests that both have are compared.
    fn differs_from(&self, other: &Self) -> bool {
        let mut pairs = self.0.iter().zip(&other.0).filter_map(|(own, other)| own.zip(*other));
        pairs.any(|(own, other)| !own.matches(other))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "SavedDigest", into = "SavedDigest")]
struct Digest {
    /// Of what must be exact: a shape, and elements that are not floats.
    checksum: u32,
    /// These two are of floats, and otherwise 0.
    projection: f32,
    norm: f32,
}

/// A checkpoint holds the fields of a [`Digest`] as a list.
type SavedDigest = (u32, f32, f32);

impl From<SavedDigest> for Digest {
    fn from((checksum, projection, norm): SavedDigest) -> Self {
        Self { checksum, projection, norm }
    }
}

impl From<Digest> for SavedDigest {
    fn from(digest: Digest) -> Self {
        (digest.checksum, digest.projection, digest.norm)
    }
}

impl Digest {
    fn exact(checksum: u32) -> Self {
        Self { checksum, projection: 0.0, norm: 0.0 }
    }

    fn of(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.try_to(Device::cpu())?;
        let shape_checksum = checksum(tensor.shape().iter().map(|&size| size as u64));
        if !tensor.dtype().is_float() || tensor.numel() == 0 {
            return Ok(Self::exact(crc32c::crc32c_append(shape_checksum, &tensor.to_bytes())));
        }
        // Each element is weighted by a random number for its column and another for its row.
        let rows = tensor.shape().first().copied().unwrap_or(1);
        let columns = tensor.numel() / rows;
        let (by_column, by_row) =
            with_generator(&Generator::new(0), || (Tensor::rand([1, columns]), Tensor::rand([rows, 1])));
        let project = formula!("fingerprint", |x, by_column, by_row| => {
            // The logarithm keeps a column of large numbers from hiding the others. It is never above 89.
            let x = x.cast(DType::F32);
            let x = x.abs().lt(f64::INFINITY).select(x.sign() * x.abs().log1p(), 100.0);
            [x * (by_column - 0.5) * (by_row + 0.5), x * x]
        });
        let sum = Some(Fold { reduction: Reduction::Sum, axes: (0..2).collect() });
        let sums = project.try_fold(&[&tensor.try_reshape([rows, columns])?, &by_column, &by_row], &[sum; 2])?;
        let (projection, norm) = (sums[0].try_item()? as f32, sums[1].try_item()?.sqrt() as f32);
        Ok(Self { checksum: shape_checksum, projection, norm })
    }

    fn matches(self, other: Self) -> bool {
        self.checksum == other.checksum && (self.projection - other.projection).abs() <= TOLERANCE * other.norm
    }
}

/// CRC-32C of whole numbers.
fn checksum(numbers: impl IntoIterator<Item = u64>) -> u32 {
    numbers.into_iter().fold(0, |sum, number| crc32c::crc32c_append(sum, &number.to_le_bytes()))
}
