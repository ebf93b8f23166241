//! The usual way to quantise a chess network, and the integer arithmetic with which an engine then evaluates it.

use std::fmt;
use std::path::{Path, PathBuf};

use sintered::{Error, Result};

use super::{Layout, Number, QUANTISED, SaveList, Saved};
use crate::chess::{KingBuckets, MaterialBuckets, Position};
use crate::error::{InFile, ensure, in_file};
use crate::{Activation, Architecture, Inputs, Network, OutputBuckets};

/// The choices in the usual save list. The default is bullet's examples': 255, 64, rounded, and not saturated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quantisation {
    /// The scale of the accumulators.
    pub qa: u16,
    /// The scale of the weights after them.
    pub qb: u16,
    /// See [`Saved::round`].
    pub round: bool,
    /// See [`Saved::saturate`].
    pub saturate: bool,
}

impl Default for Quantisation {
    fn default() -> Self {
        Self { qa: 255, qb: 64, round: true, saturate: false }
    }
}

impl Quantisation {
    /// `l0w * qa` with any factoriser folded in, `l0b * qa`, `l1w * qb` and `l1b * qa * qb`, all as `i16`. With further
    /// layers, `l1w` is `i8` and all after it is `f32`. Weights after `l0w` are transposed.
    pub fn save_list(self, architecture: &Architecture) -> SaveList {
        let (qa, qb) = (u32::from(self.qa), u32::from(self.qb));
        let whole =
            |saved: Saved, number, scale| saved.quantise(number, scale).round(self.round).saturate(self.saturate);
        let (l0w, l1w) = (Saved::tensor("l0w"), Saved::tensor("l1w").transpose());
        let l0w = if architecture.factoriser { l0w.fold_factoriser() } else { l0w };
        let mut list = vec![whole(l0w, Number::I16, qa), whole(Saved::tensor("l0b"), Number::I16, qa)];
        list.extend(match architecture.layers.len() {
            0 => [whole(l1w, Number::I16, qb), whole(Saved::tensor("l1b"), Number::I16, qa * qb)],
            _ => [whole(l1w, Number::I8, qb), Saved::tensor("l1b")],
        });
        for i in 2..architecture.layers.len() + 2 {
            list.extend([Saved::tensor(format!("l{i}w")).transpose(), Saved::tensor(format!("l{i}b"))]);
        }
        SaveList::new(list).describing(architecture)
    }
}

/// A `quantised.bin`, evaluated as an engine does it. It is written to be checked against, not for speed.
#[derive(Clone, Debug)]
pub struct IntegerNetwork {
    architecture: Architecture,
    inputs: KingBuckets,
    buckets: MaterialBuckets,
    /// `[features, hidden]`.
    l0w: Stored<i32>,
    l0b: Stored<i32>,
    /// `[outputs, inputs]`, as are those after it.
    l1w: Stored<i32>,
    rest: Rest,
}

#[derive(Clone, Debug)]
enum Rest {
    /// The bias of the output.
    Integer(Stored<i32>),
    /// The bias of `l1`, and the weight and the bias of each later layer.
    Float(Vec<f32>, Vec<[Vec<f32>; 2]>),
}

#[derive(Clone, Debug)]
struct Stored<T> {
    values: Vec<T>,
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

    /// Loads a network that has no layout beside it, such as one of bullet's. [`SaveList::layout`] gives one.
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
            return Err(in_file(
                &path,
                format!("it ends at byte offset {size}, but this network takes {needed} bytes"),
            ));
        }
        Self::decode(&std::fs::read(&path).in_file(&path)?, layout).in_file(&path)
    }

    fn decode(bytes: &[u8], layout: &Layout) -> Result<Self> {
        let unknown = || Error::other("its layout does not describe the network, so it cannot be evaluated");
        let architecture = layout.network.clone().ok_or_else(unknown)?;
        architecture.check()?;
        let (inputs, buckets) = (architecture.inputs()?, MaterialBuckets::new(architecture.output_buckets)?);
        let (file, hidden) = (Contents { bytes, layout }, architecture.hidden);
        let shapes: Vec<_> =
            architecture.dense_shapes().map(|[inputs, outputs]| [outputs * buckets.count(), inputs]).collect();

        let (l0w, l0b) =
            (file.integers("l0w", &[inputs.features(), hidden], false)?, file.integers("l0b", &[hidden], false)?);
        let l1w = file.integers("l1w", &shapes[0], true)?;
        ensure!(l0w.scale == l0b.scale, "`l0w` and `l0b` must have the same scale to be evaluated");
        let rest = if shapes.len() == 1 {
            let l1b = file.integers("l1b", &shapes[0][..1], false)?;
            ensure!(
                Some(l1b.scale) == l0w.scale.checked_mul(l1w.scale),
                "the scale of `l1b` must be that of `l0w` times that of `l1w`"
            );
            Rest::Integer(l1b)
        } else {
            let layer = |(i, shape): (usize, &[usize; 2])| {
                Ok([file.floats(&format!("l{i}w"), shape, true)?, file.floats(&format!("l{i}b"), &shape[..1], false)?])
            };
            Rest::Float(
                file.floats("l1b", &shapes[0][..1], false)?,
                (2..).zip(&shapes[1..]).map(layer).collect::<Result<_>>()?,
            )
        };
        Ok(Self { architecture, inputs, buckets, l0w, l0b, l1w, rest })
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
        let (qa, qb, scale) = (self.l0w.scale, self.l1w.scale, self.architecture.scale);
        let (inputs, bucket) = (self.activated(position)?, self.buckets.bucket(position));
        let width = self.architecture.layers.first().copied().unwrap_or(1);
        let rows = self.l1w.values.chunks(inputs.len()).skip(bucket * width).take(width);
        let mut sums =
            rows.map(|row| inputs.iter().zip(row).map(|(&x, &w)| i128::from(x * i64::from(w))).sum::<i128>());
        let linear = self.architecture.activation == Activation::Crelu;
        let extra = if linear { 1 } else { qa };

        match &self.rest {
            Rest::Integer(l1b) => {
                let sum = sums.next().expect("each bucket has a row");
                let scaled = (sum / i128::from(extra) + i128::from(l1b.values[bucket])) * i128::from(scale);
                let outside = [sum, scaled].into_iter().find(|&value| i32::try_from(value).is_err());
                ensure!(outside.is_none(), "the output reaches {}, which overflows i32", outside.unwrap_or(0));
                Ok((scaled / i128::from(l1b.scale)) as i32)
            }
            Rest::Float(l1b, layers) => {
                let unit = (extra as f64 * qa as f64 * qb as f64) as f32;
                let mut x: Vec<f32> =
                    sums.zip(&l1b[bucket * width..]).map(|(sum, bias)| sum as f32 / unit + bias).collect();
                for [weight, bias] in layers {
                    x.iter_mut().for_each(|x| *x = x.clamp(0.0, 1.0).powi(if linear { 1 } else { 2 }));
                    let width = bias.len() / self.buckets.count();
                    let rows = weight.chunks(x.len()).zip(bias).skip(bucket * width).take(width);
                    x = rows.map(|(row, &bias)| x.iter().zip(row).fold(bias, |sum, (x, w)| sum + x * w)).collect();
                }
                Ok((x[0] * f32::from(scale)) as i32)
            }
        }
    }

    /// Compares its scores with those of the network that it was made from.
    ///
    /// # Errors
    /// If the positions cannot be moved to the network's device.
    pub fn compare(&self, network: &(impl Network + ?Sized), positions: &[Position]) -> Result<QuantisationError> {
        let (encoder, mut error) = (self.architecture.encoder()?, QuantisationError::default());
        for some in positions.chunks(4096) {
            for (position, output) in some.iter().zip(encoder.evaluate(network, some)?.try_to_vec::<f32>()?) {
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
        let mut views = vec![Vec::from_iter(self.l0b.values.iter().map(|&bias| i64::from(bias))); perspectives];
        self.inputs.for_each(position, |mover, opponent| {
            for (view, feature) in views.iter_mut().zip([mover, opponent]) {
                view.iter_mut().zip(&self.l0w.values[feature * hidden..]).for_each(|(sum, &w)| *sum += i64::from(w));
            }
        });
        let mut inputs = Vec::with_capacity(perspectives * hidden);
        for mut view in views {
            let outside = view.iter().find(|&&value| i16::try_from(value).is_err());
            ensure!(outside.is_none(), "an accumulator reaches {}, which overflows i16", outside.unwrap_or(&0));
            view.iter_mut().for_each(|value| *value = (*value).clamp(0, self.l0w.scale));
            match activation {
                Activation::Crelu => inputs.extend(view),
                Activation::Screlu => inputs.extend(view.iter().map(|x| x * x)),
                Activation::Pairwise => inputs.extend(view.iter().zip(&view[hidden / 2..]).map(|(a, b)| a * b)),
            }
        }
        Ok(inputs)
    }
}

fn file_in(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(QUANTISED) } else { path.into() }
}

struct Contents<'a> {
    bytes: &'a [u8],
    layout: &'a Layout,
}

impl Contents<'_> {
    fn integers(&self, name: &str, shape: &[usize], transposed: bool) -> Result<Stored<i32>> {
        let (values, number, scale) = self.read(name, shape, transposed)?;
        ensure!(number != Number::F32, "`{name}` must be quantised to be evaluated in integers");
        Ok(Stored { values: values.map(|value| value as i32).collect(), scale: scale.into() })
    }

    fn floats(&self, name: &str, shape: &[usize], transposed: bool) -> Result<Vec<f32>> {
        let (values, _, scale) = self.read(name, shape, transposed)?;
        Ok(values.map(|value| (value / f64::from(scale)) as f32).collect())
    }

    /// The elements in the row-major order of `shape`, which is the transposed one if `transposed`.
    fn read(&self, name: &str, shape: &[usize], transposed: bool) -> Result<(impl Iterator<Item = f64>, Number, u32)> {
        let placed = self.layout.tensors.iter().find(|placed| placed.name == name);
        let placed = placed.ok_or_else(|| Error::other(format!("its layout has no `{name}`")))?;
        let (number, turned, mut expected) = (placed.number, placed.transposed != transposed, shape.to_vec());
        if turned {
            expected.reverse();
        }
        ensure!(placed.shape == expected, "`{name}` has shape {:?}, but the network needs {expected:?}", placed.shape);
        ensure!(placed.scale > 0, "`{name}` has a scale of 0");
        let (count, rows) = (shape.iter().product::<usize>(), shape[0]);
        let bytes = self.bytes.get(placed.offset..).and_then(|rest| rest.get(..count * number.size()));
        let bytes = bytes.ok_or_else(|| Error::other(format!("`{name}` runs past the end of the file")))?;
        let values = (0..count).map(move |i| {
            let at = &bytes[number.size() * if turned { i % (count / rows) * rows + i / (count / rows) } else { i }..];
            match number {
                Number::I8 => at[0].cast_signed().into(),
                Number::I16 => i16::from_le_bytes([at[0], at[1]]).into(),
                Number::I32 => i32::from_le_bytes([at[0], at[1], at[2], at[3]]).into(),
                Number::F32 => f32::from_le_bytes([at[0], at[1], at[2], at[3]]).into(),
            }
        });
        Ok((values, number, placed.scale))
    }
}

impl fmt::Display for QuantisationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { positions, mean, max, bias, overflows } = self;
        write!(f, "{mean:.2} cp on average, {max:.1} at most, bias {bias:+.2}, over {positions} positions")?;
        if *overflows > 0 { write!(f, "; {overflows} more would OVERFLOW in an engine") } else { Ok(()) }
    }
}
