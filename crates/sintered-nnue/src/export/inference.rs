//! The integer arithmetic with which an engine evaluates a quantised chess network.

use std::fmt;
use std::path::{Path, PathBuf};

use sintered::{Error, Result};

use super::layout::StoredTensor;
use super::{Layout, Number, QUANTISED};
use crate::chess::{KingBuckets, MaterialBuckets, Position};
use crate::error::{InFile, ensure, in_file};
use crate::{Activation, Architecture, Inputs, Network, OutputBuckets};

/// A `quantised.bin`, evaluated as an engine does it. It is written to be checked against, not for speed.
#[derive(Clone, Debug)]
pub struct IntegerNetwork {
    architecture: Architecture,
    inputs: KingBuckets,
    buckets: MaterialBuckets,
    /// `[features, hidden]`.
    l0w: Integers,
    l0b: Integers,
    /// `[outputs, inputs]`, as are those after it.
    l1w: Integers,
    after_l1w: AfterL1w,
}

/// All that follows the product with `l1w`.
#[derive(Clone, Debug)]
enum AfterL1w {
    /// `l1` is the last layer, and stays in integers.
    Output { l1b: Integers },
    /// There are further layers, which are evaluated in floats.
    FloatLayers { l1b: Vec<f32>, layers: Vec<FloatLayer> },
}

#[derive(Clone, Debug)]
struct FloatLayer {
    weight: Vec<f32>,
    bias: Vec<f32>,
}

/// A quantised tensor, and what it was multiplied by.
#[derive(Clone, Debug)]
struct Integers {
    values: Vec<i32>,
    scale: i64,
}

/// How far a quantised network's scores are from the float network's, in centipawns.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct QuantisationError {
    /// How many positions were compared.
    pub positions: usize,
    /// The mean size of the difference.
    pub mean: f64,
    /// The greatest.
    pub max: f64,
    /// The mean of the integer score less the float one.
    pub bias: f64,
    /// How many other positions overflowed an accumulator or the sum.
    pub overflows: usize,
}

impl IntegerNetwork {
    /// Loads a network by the layout beside it. `path` is a file such as `quantised.bin`, whose layout has the same
    /// name ending in `.json`, or the folder that holds the two.
    ///
    /// # Errors
    /// If either is missing, or as for [`load_as`](Self::load_as).
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = file_in(path.as_ref());
        path.metadata().in_file(&path)?;
        Self::load_as(&path, &Layout::read(path.with_extension("json"))?)
    }

    /// Loads a network that has no layout beside it, such as one of bullet's.
    /// [`SaveList::layout`](super::SaveList::layout) gives one.
    ///
    /// # Errors
    /// If the file's size is not the layout's, a layout beside it says otherwise, or the layout is not one that
    /// [`evaluate`](Self::evaluate) describes.
    pub fn load_as(path: impl AsRef<Path>, layout: &Layout) -> Result<Self> {
        let path = file_in(path.as_ref());
        let beside = path.with_extension("json");
        if beside.exists() {
            layout.check_written_as(&Layout::read(beside)?).in_file(&path)?;
        }
        let (size, needed) = (path.metadata().in_file(&path)?.len(), layout.bytes);
        if size != needed as u64 {
            let cause = format!("it ends at byte offset {size}, but this network takes {needed} bytes");
            return Err(in_file(&path, cause));
        }
        Self::decode(&std::fs::read(&path).in_file(&path)?, layout).in_file(&path)
    }

    fn decode(bytes: &[u8], layout: &Layout) -> Result<Self> {
        let unknown = || Error::other("its layout does not describe the network, so it cannot be evaluated");
        let architecture = layout.network.clone().ok_or_else(unknown)?;
        architecture.check()?;
        let (inputs, buckets) = (architecture.inputs()?, MaterialBuckets::new(architecture.output_buckets)?);
        let (file, hidden) = (NetworkFile { bytes, layout }, architecture.hidden);
        let shapes: Vec<_> =
            architecture.dense_shapes().map(|[inputs, outputs]| [outputs * buckets.count(), inputs]).collect();

        let l0w = file.integers("l0w", &[inputs.features(), hidden], ElementOrder::Plain)?;
        let l0b = file.integers("l0b", &[hidden], ElementOrder::Plain)?;
        let l1w = file.integers("l1w", &shapes[0], ElementOrder::Transposed)?;
        ensure!(l0w.scale == l0b.scale, "`l0w` and `l0b` must have the same scale to be evaluated");
        let l1b_shape = &shapes[0][..1];
        let after_l1w = if architecture.layers.is_empty() {
            let l1b = file.integers("l1b", l1b_shape, ElementOrder::Plain)?;
            let has_product_scale = Some(l1b.scale) == l0w.scale.checked_mul(l1w.scale);
            ensure!(has_product_scale, "the scale of `l1b` must be that of `l0w` times that of `l1w`");
            AfterL1w::Output { l1b }
        } else {
            let l1b = file.floats("l1b", l1b_shape, ElementOrder::Plain)?;
            let mut layers = Vec::new();
            for (i, shape) in (2..).zip(&shapes[1..]) {
                let weight = file.floats(&format!("l{i}w"), shape, ElementOrder::Transposed)?;
                let bias = file.floats(&format!("l{i}b"), &shape[..1], ElementOrder::Plain)?;
                layers.push(FloatLayer { weight, bias });
            }
            AfterL1w::FloatLayers { l1b, layers }
        };
        Ok(Self { architecture, inputs, buckets, l0w, l0b, l1w, after_l1w })
    }

    /// The shape of the network.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The score in centipawns, for the side to move.
    ///
    /// An accumulator is `l0b` plus the active rows of `l0w`. `sum` is the activated accumulators, clamped to `0..=qa`,
    /// times the bucket's weights. The score is `(sum / qa + l1b) * scale / (qa * qb)`, dividing toward zero; with the
    /// clipped ReLU, `sum` is not divided. With further layers, `sum` becomes an `f32` and the rest is done in that.
    ///
    /// # Errors
    /// If an accumulator leaves `i16`, or the arithmetic of the output leaves `i32`, as it would in an engine.
    pub fn evaluate(&self, position: &Position) -> Result<i32> {
        let (qa, qb) = (self.l0w.scale, self.l1w.scale);
        let scale = self.architecture.scale;
        let bucket = self.buckets.bucket(position);
        let sums = self.l1_sums(&self.activated(position)?, bucket);
        // An activation that multiplies two accumulators leaves one more factor of `qa` in the sums.
        let extra_scale = if self.architecture.activation == Activation::Crelu { 1 } else { qa };

        match &self.after_l1w {
            AfterL1w::Output { l1b } => {
                let scaled = (sums[0] / i128::from(extra_scale) + i128::from(l1b.values[bucket])) * i128::from(scale);
                for value in [sums[0], scaled] {
                    ensure!(i32::try_from(value).is_ok(), "the output reaches {value}, which overflows i32");
                }
                Ok((scaled / i128::from(l1b.scale)) as i32)
            }
            AfterL1w::FloatLayers { l1b, layers } => {
                let sum_scale = (extra_scale as f64 * qa as f64 * qb as f64) as f32;
                let biases = &l1b[bucket * sums.len()..];
                let mut x: Vec<f32> =
                    sums.iter().zip(biases).map(|(&sum, bias)| sum as f32 / sum_scale + bias).collect();
                for layer in layers {
                    x = self.float_layer(layer, &x, bucket);
                }
                Ok((x[0] * f32::from(scale)) as i32)
            }
        }
    }

    /// The products of `inputs` with the rows of `l1w` that are this bucket's.
    fn l1_sums(&self, inputs: &[i64], bucket: usize) -> Vec<i128> {
        let width = self.architecture.layers.first().copied().unwrap_or(1);
        let rows = self.l1w.values.chunks(inputs.len()).skip(bucket * width).take(width);
        rows.map(|row| inputs.iter().zip(row).map(|(&x, &w)| i128::from(x * i64::from(w))).sum()).collect()
    }

    /// Activates the outputs of the layer before, and applies this bucket's copy of `layer`.
    fn float_layer(&self, layer: &FloatLayer, before: &[f32], bucket: usize) -> Vec<f32> {
        let power = if self.architecture.activation == Activation::Crelu { 1 } else { 2 };
        let inputs: Vec<f32> = before.iter().map(|x| x.clamp(0.0, 1.0).powi(power)).collect();
        let width = layer.bias.len() / self.buckets.count();
        let rows = layer.weight.chunks(inputs.len()).zip(&layer.bias).skip(bucket * width).take(width);
        rows.map(|(row, &bias)| inputs.iter().zip(row).fold(bias, |sum, (x, w)| sum + x * w)).collect()
    }

    /// Compares its scores with those of the network that it was made from.
    ///
    /// # Errors
    /// If the positions cannot be moved to the network's device.
    pub fn compare(&self, network: &(impl Network + ?Sized), positions: &[Position]) -> Result<QuantisationError> {
        let (encoder, mut error) = (self.architecture.encoder()?, QuantisationError::default());
        for chunk in positions.chunks(4096) {
            for (position, output) in chunk.iter().zip(encoder.evaluate(network, chunk)?.try_to_vec::<f32>()?) {
                let Ok(score) = self.evaluate(position) else {
                    error.overflows += 1;
                    continue;
                };
                let difference = f64::from(score) - f64::from(output) * f64::from(self.architecture.scale);
                error.positions += 1;
                error.mean += (difference.abs() - error.mean) / error.positions as f64;
                error.bias += (difference - error.bias) / error.positions as f64;
                error.max = error.max.max(difference.abs());
            }
        }
        Ok(error)
    }

    /// The inputs of `l1`.
    fn activated(&self, position: &Position) -> Result<Vec<i64>> {
        let Architecture { hidden, activation, perspectives, .. } = self.architecture;
        let mut accumulators = vec![Vec::from_iter(self.l0b.values.iter().map(|&bias| i64::from(bias))); perspectives];
        self.inputs.for_each(position, |mover, opponent| {
            for (accumulator, feature) in accumulators.iter_mut().zip([mover, opponent]) {
                accumulator
                    .iter_mut()
                    .zip(&self.l0w.values[feature * hidden..])
                    .for_each(|(sum, &w)| *sum += i64::from(w));
            }
        });
        let mut inputs = Vec::with_capacity(perspectives * hidden);
        for mut accumulator in accumulators {
            for value in &mut accumulator {
                ensure!(i16::try_from(*value).is_ok(), "an accumulator reaches {value}, which overflows i16");
                *value = (*value).clamp(0, self.l0w.scale);
            }
            match activation {
                Activation::Crelu => inputs.extend(accumulator),
                Activation::Screlu => inputs.extend(accumulator.iter().map(|x| x * x)),
                Activation::Pairwise => {
                    inputs.extend(accumulator.iter().zip(&accumulator[hidden / 2..]).map(|(a, b)| a * b))
                }
            }
        }
        Ok(inputs)
    }
}

fn file_in(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(QUANTISED) } else { path.into() }
}

/// The bytes of a `quantised.bin`, with their layout.
struct NetworkFile<'a> {
    bytes: &'a [u8],
    layout: &'a Layout,
}

/// The order in which a tensor's elements are wanted, whichever it is stored in.
#[derive(Clone, Copy, PartialEq)]
enum ElementOrder {
    /// For a weight, this is `[inputs, outputs]`.
    Plain,
    Transposed,
}

impl NetworkFile<'_> {
    fn integers(&self, name: &str, shape: &[usize], order: ElementOrder) -> Result<Integers> {
        let (stored, values) = self.read(name, shape, order)?;
        ensure!(stored.number != Number::F32, "`{name}` must be quantised to be evaluated in integers");
        Ok(Integers { values: values.map(|value| value as i32).collect(), scale: stored.scale.into() })
    }

    fn floats(&self, name: &str, shape: &[usize], order: ElementOrder) -> Result<Vec<f32>> {
        let (stored, values) = self.read(name, shape, order)?;
        Ok(values.map(|value| (value / f64::from(stored.scale)) as f32).collect())
    }

    /// How a tensor is stored, and its elements in row-major order. `shape` is the one that it has in `order`.
    fn read(
        &self,
        name: &str,
        shape: &[usize],
        order: ElementOrder,
    ) -> Result<(&StoredTensor, impl Iterator<Item = f64>)> {
        let stored = self.layout.tensors.iter().find(|stored| stored.name == name);
        let stored = stored.ok_or_else(|| Error::other(format!("its layout has no `{name}`")))?;
        let must_transpose = stored.transposed != (order == ElementOrder::Transposed);
        let mut expected = shape.to_vec();
        if must_transpose {
            expected.reverse();
        }
        ensure!(stored.shape == expected, "`{name}` has shape {:?}, but the network needs {expected:?}", stored.shape);
        ensure!(stored.scale > 0, "`{name}` has a scale of 0");

        let (count, number) = (shape.iter().product::<usize>(), stored.number);
        let bytes = self.bytes.get(stored.offset..).and_then(|rest| rest.get(..count * number.size()));
        let bytes = bytes.ok_or_else(|| Error::other(format!("`{name}` runs past the end of the file")))?;
        let (rows, columns) = (shape[0], count / shape[0]);
        let values = (0..count).map(move |index| {
            let (row, column) = (index / columns, index % columns);
            let stored_index = if must_transpose { column * rows + row } else { index };
            number.decode(&bytes[number.size() * stored_index..])
        });
        Ok((stored, values))
    }
}

impl fmt::Display for QuantisationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { positions, mean, max, bias, overflows } = self;
        write!(f, "{mean:.2} cp on average, {max:.1} at most, bias {bias:+.2}, over {positions} positions")?;
        if *overflows > 0 { write!(f, "; {overflows} more would OVERFLOW in an engine") } else { Ok(()) }
    }
}
