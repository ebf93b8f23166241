//! Turning positions into the tensors of a batch.

use std::fmt;
use std::sync::Arc;

use sintered::{Error, Result, SparseTensor, Tensor, Tensors};

use crate::error::ensure;
use crate::{Inputs, OutputBuckets, Sample};

/// Some positions, a row for each.
#[derive(Clone, Debug, Tensors)]
#[non_exhaustive]
pub struct PositionBatch {
    /// The active features, as the side to move sees them.
    pub mover: SparseTensor,
    /// The same, as the other side sees them.
    pub opponent: SparseTensor,
    /// The output bucket of each position: `[rows]` of `i32`, all 0 if there are none.
    pub buckets: Tensor,
    /// What the network should give: `[rows, 1]`, or `[rows, 3]` for [`Target::GameResult`].
    pub targets: Tensor,
    /// What each position's loss is multiplied by, `[rows, 1]`, if the encoder has weights.
    pub weights: Option<Tensor>,
}

/// What a network learns to predict.
///
/// The first two are `blend * points + (1 - blend) * expected`, where `points` are those of the game's outcome and
/// `expected` comes from the score.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Target {
    /// `expected = sigmoid(score / scale)`. The default, with a scale of 400.
    Sigmoid {
        /// The score that one unit of the network's output stands for.
        scale: f32,
    },
    /// `expected = (1 + sigmoid((score - offset) / scale) - sigmoid((-score - offset) / scale)) / 2`, as in Stockfish's
    /// trainer. bullet uses an offset of 270 and a scale of 380.
    WinRate {
        /// The score at which half of the games are won.
        offset: f32,
        /// How slowly the chance of a win grows with the score.
        scale: f32,
    },
    /// The outcome alone, one-hot as loss, draw and win.
    GameResult,
}

/// A position's blend, given the one that is scheduled.
type BlendOf<P> = Arc<dyn Fn(&P, f32) -> f32 + Send + Sync>;
type WeightOf<P> = Arc<dyn Fn(&P) -> f32 + Send + Sync>;

/// Makes batches of positions: their features, buckets, targets and weights.
///
/// ```
/// use sintered_nnue::chess::{Chess768, MaterialBuckets, Position};
/// use sintered_nnue::{Encoder, Sample};
///
/// let encoder = Encoder::new(Chess768)
///     .buckets(MaterialBuckets::new(8)?)
///     .blend(|position: &Position, scheduled| if position.piece_count() <= 6 { 1.0 } else { scheduled })
///     .weight(|position| if position.score().abs() > 2000.0 { 0.5 } else { 1.0 });
/// let batch = encoder.batch(&["4k3/8/8/8/8/8/4P3/4K3 w - - | 150 | 1/2".parse()?], 0.25)?;
/// assert_eq!(batch.targets.item(), 0.5);
/// # Ok::<(), sintered::Error>(())
/// ```
pub struct Encoder<I: Inputs> {
    inputs: Arc<I>,
    buckets: Option<Arc<dyn OutputBuckets<I::Position>>>,
    pub(crate) target: Target,
    blend: Option<BlendOf<I::Position>>,
    weight: Option<WeightOf<I::Position>>,
}

impl<I: Inputs> Encoder<I> {
    /// With no output buckets and no weights.
    pub fn new(inputs: I) -> Self {
        Self {
            inputs: Arc::new(inputs),
            buckets: None,
            target: Target::Sigmoid { scale: 400.0 },
            blend: None,
            weight: None,
        }
    }

    /// Gives each position an output bucket.
    #[must_use]
    pub fn buckets(self, buckets: impl OutputBuckets<I::Position>) -> Self {
        Self { buckets: Some(Arc::new(buckets)), ..self }
    }

    /// Sets what the network learns to predict.
    #[must_use]
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Gives each position a blend of its own, from the position and the blend that is scheduled.
    #[must_use]
    pub fn blend(self, blend: impl Fn(&I::Position, f32) -> f32 + Send + Sync + 'static) -> Self {
        Self { blend: Some(Arc::new(blend)), ..self }
    }

    /// Gives each position a factor on its loss.
    #[must_use]
    pub fn weight(self, weight: impl Fn(&I::Position) -> f32 + Send + Sync + 'static) -> Self {
        Self { weight: Some(Arc::new(weight)), ..self }
    }

    /// Its features.
    pub fn inputs(&self) -> &I {
        &self.inputs
    }

    /// A batch of these positions, on the CPU. `blend` is the outcome's share of the target.
    ///
    /// # Errors
    /// If a position has too many features, or a feature or a bucket is out of range. It names the sample and value.
    pub fn batch(&self, positions: &[I::Position], blend: f32) -> Result<PositionBatch> {
        let [mover, opponent] = self.features(positions)?;
        let buckets = self.bucket_numbers(positions)?;
        let targets = self.targets(positions, blend)?;
        let weights = self.weight.as_ref().map(|weight| column(positions, &**weight)).transpose()?;
        Ok(PositionBatch { mover, opponent, buckets, targets, weights })
    }

    /// How many features a row has room for.
    fn row_width(&self) -> usize {
        self.inputs.max_active().max(1)
    }

    /// The mover's features and the opponent's. One visit to each position writes both.
    fn features(&self, positions: &[I::Position]) -> Result<[SparseTensor; 2]> {
        let no_rows = || SparseTensor::from_padded([], self.row_width(), self.inputs.features());
        let (mut mover, mut opponent) = (no_rows()?, no_rows()?);
        let (mut opponent_outcome, mut first_unfit) = (Ok(()), None);
        let mover_outcome = mover.refill(positions.len(), |mover_rows| {
            opponent_outcome = opponent.refill(positions.len(), |opponent_rows| {
                first_unfit = self.write_features(positions, mover_rows, opponent_rows);
            });
        });
        if let Some(sample) = first_unfit {
            return Err(self.unfit_error(sample, &positions[sample]));
        }
        // `refill` has checked that each feature is one of the input's.
        mover_outcome.and(opponent_outcome)?;
        Ok([mover, opponent])
    }

    /// Stops at the first sample that a row of `i32` cannot hold, and gives its number.
    fn write_features(&self, positions: &[I::Position], movers: &mut [i32], opponents: &mut [i32]) -> Option<usize> {
        let width = self.row_width();
        let rows = movers.chunks_exact_mut(width).zip(opponents.chunks_exact_mut(width));
        positions.iter().zip(rows).position(|(position, (mover_row, opponent_row))| {
            let mut slots = mover_row.iter_mut().zip(opponent_row);
            // One test of all the indices' bits together is cheaper than a test of each index.
            let mut all_bits = 0;
            self.inputs.for_each(position, |for_mover, for_opponent| match slots.next() {
                Some((mover_slot, opponent_slot)) => {
                    *mover_slot = for_mover as i32;
                    *opponent_slot = for_opponent as i32;
                    all_bits |= for_mover | for_opponent;
                }
                None => all_bits = usize::MAX,
            });
            all_bits > i32::MAX as usize
        })
    }

    /// Finds out why [`write_features`](Self::write_features) stopped at this sample.
    #[cold]
    fn unfit_error(&self, sample: usize, position: &I::Position) -> Error {
        let (mut count, mut largest) = (0, 0);
        self.inputs.for_each(position, |for_mover, for_opponent| {
            count += 1;
            largest = for_mover.max(for_opponent).max(largest);
        });
        let (features, active) = (self.inputs.features(), self.inputs.max_active());
        Error::other(if count > active {
            format!("sample {sample} has {count} active features, but `max_active` is {active}")
        } else {
            format!("sample {sample} has feature {largest}, but the input has {features} features")
        })
    }

    fn bucket_numbers(&self, positions: &[I::Position]) -> Result<Tensor> {
        Tensor::from_fill([positions.len()], |slots: &mut [i32]| {
            let Some(buckets) = &self.buckets else { return Ok(()) };
            let count = buckets.count();
            for (sample, (slot, position)) in slots.iter_mut().zip(positions).enumerate() {
                let bucket = buckets.bucket(position);
                ensure!(bucket < count, "sample {sample} is in output bucket {bucket}, but there are {count}");
                *slot = bucket as i32;
            }
            Ok(())
        })
    }

    fn targets(&self, positions: &[I::Position], scheduled: f32) -> Result<Tensor> {
        let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
        let blended = |position: &I::Position, expected: f32| {
            let blend = self.blend.as_ref().map_or(scheduled, |blend| blend(position, scheduled));
            blend * position.outcome().points() + (1.0 - blend) * expected
        };
        match self.target {
            Target::Sigmoid { scale } => {
                column(positions, |position| blended(position, sigmoid(position.score() / scale)))
            }
            Target::WinRate { offset, scale } => column(positions, |position| {
                let [win, loss] = [position.score(), -position.score()].map(|score| sigmoid((score - offset) / scale));
                blended(position, (1.0 + win - loss) / 2.0)
            }),
            Target::GameResult => Tensor::from_fill([positions.len(), 3], |rows: &mut [f32]| {
                rows.chunks_mut(3).zip(positions).for_each(|(row, position)| row[position.outcome() as usize] = 1.0);
                Ok(())
            }),
        }
    }
}

/// A value for each position, as `[rows, 1]`.
fn column<P>(positions: &[P], value: impl Fn(&P) -> f32) -> Result<Tensor> {
    Tensor::from_fill([positions.len(), 1], |slots: &mut [f32]| {
        slots.iter_mut().zip(positions).for_each(|(slot, position)| *slot = value(position));
        Ok(())
    })
}

impl<I: Inputs> Clone for Encoder<I> {
    fn clone(&self) -> Self {
        let Self { inputs, buckets, target, blend, weight } = self;
        Self {
            inputs: inputs.clone(),
            buckets: buckets.clone(),
            target: *target,
            blend: blend.clone(),
            weight: weight.clone(),
        }
    }
}

impl<I: Inputs> fmt::Debug for Encoder<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let features = self.inputs.features();
        f.debug_struct("Encoder").field("features", &features).field("target", &self.target).finish_non_exhaustive()
    }
}
