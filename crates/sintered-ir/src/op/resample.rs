//! Separable resampling: along some axes, each entry of the result is a copy of one entry of the input, or a weighted
//! sum of a few. Which those are depends on its position alone.

use smallvec::{SmallVec, smallvec};

use super::{Cut, Primitive, check_axis, check_float, exactly};
use crate::{Dims, Invalid, Layout, Spec, ensure};

/// Which old entries of an axis make each new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sampling {
    /// The same entries, from the last to the first.
    Flip,
    /// The same entries, moved on by this many places. Those that leave the end come in at the start.
    Roll(usize),
    /// Padding with a mirror image about each edge, with this many places before the first entry. A negative number crops.
    Reflect(i64),
    /// As `Reflect`, with copies of each edge.
    Replicate(i64),
    /// As `Reflect`, with the other end. Nothing is cropped.
    Wrap(usize),
    /// Place `i` copies place `i · old / new`, rounded down.
    Nearest,
    /// Linear interpolation, and whether the centres of the first and last entries stay where they are.
    Linear(bool),
    /// As `Linear`, by cubic convolution (Keys, 1981) with a coefficient of -0.75.
    Cubic(bool),
    /// Sliding windows: the first tap of each window, then the second of each, and so on.
    Windows {
        /// How many windows there are.
        count: usize,
        /// The distance between two windows.
        stride: usize,
        /// The distance between two taps.
        dilation: usize,
    },
}

/// How one axis is resampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ResampledAxis {
    /// Which axis it is.
    pub axis: usize,
    /// Its size before.
    pub old: usize,
    /// Its size after.
    pub new: usize,
    /// What makes each new entry.
    pub sampling: Sampling,
}

/// An old entry that takes part in a new one.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    /// Its place.
    pub source: usize,
    /// What it is multiplied by.
    pub weight: f64,
}

impl ResampledAxis {
    /// Whether an entry is a weighted sum, and not a copy.
    pub fn blends(&self) -> bool {
        matches!(self.sampling, Sampling::Linear(_) | Sampling::Cubic(_))
    }

    /// What makes the new entry `at`. Every entry has the same number of taps, and each lies on the old axis.
    pub fn taps(&self, at: usize) -> SmallVec<[Tap; 4]> {
        let (place, old) = (at as i64, self.old as i64);
        let source = match self.sampling {
            Sampling::Flip => old - 1 - place,
            Sampling::Roll(shift) | Sampling::Wrap(shift) => (place - (shift % self.old) as i64).rem_euclid(old),
            Sampling::Reflect(before) => {
                let place = place.saturating_sub(before).saturating_abs();
                place.min(2 * (old - 1) - place)
            }
            Sampling::Replicate(before) => place.saturating_sub(before),
            Sampling::Windows { count, stride, dilation } => {
                let (tap, window) = (at / count.max(1), at % count.max(1));
                tap.saturating_mul(dilation).saturating_add(window.saturating_mul(stride)).min(self.old) as i64
            }
            Sampling::Nearest => (at as u128 * self.old as u128 / self.new as u128) as i64,
            Sampling::Linear(aligned) => return self.window(at, aligned, 1, |distance| 1.0 - distance),
            Sampling::Cubic(aligned) => return self.window(at, aligned, 2, cubic),
        };
        smallvec![Tap { source: source.clamp(0, old - 1) as usize, weight: 1.0 }]
    }

    /// The `reach` entries on each side of the centre of a new entry, each with the `weight` of its distance.
    fn window(&self, at: usize, aligned: bool, reach: i32, weight: fn(f64) -> f64) -> SmallVec<[Tap; 4]> {
        let old = self.old as f64;
        let centre = match aligned {
            true => at as f64 * (old - 1.0) / (self.new.max(2) - 1) as f64,
            false => (at as f64 + 0.5) * old / self.new as f64 - 0.5,
        };
        let tap = |offset: i32| {
            let place = centre.floor() + f64::from(offset);
            Tap { source: (place.max(0.0) as usize).min(self.old - 1), weight: weight((centre - place).abs()) }
        };
        (1 - reach..=reach).map(tap).collect()
    }
}

fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    if distance <= 1.0 {
        ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0
    } else {
        A * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
    }
}

/// Flips, rolls, pads, interpolates or unfolds some axes of its input, whose order in memory the result keeps.
///
/// This is a linear map, so its derivative is its transpose, which is the same op.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resample {
    /// The axes that change, each once.
    pub axes: Vec<ResampledAxis>,
    /// Whether it goes from the new sizes to the old, adding each entry to those that would make it.
    pub transposed: bool,
}

impl Resample {
    /// Whether each element of the result is a copy of one of the input.
    pub fn only_copies(&self) -> bool {
        let permutes = |axis: &ResampledAxis| matches!(axis.sampling, Sampling::Flip | Sampling::Roll(_));
        self.axes.iter().all(|axis| permutes(axis) || !(self.transposed || axis.blends()))
    }
}

impl Primitive for Resample {
    fn name(&self) -> &'static str {
        match self.axes.first().map(|axis| axis.sampling) {
            _ if self.transposed => "resample_grad",
            Some(Sampling::Flip) => "flip",
            Some(Sampling::Roll(_)) => "roll",
            Some(Sampling::Reflect(_) | Sampling::Replicate(_) | Sampling::Wrap(_)) => "pad",
            Some(Sampling::Windows { .. }) => "unfold",
            _ => "interpolate",
        }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        let mut shape = Dims::from_slice(x.shape());
        for (position, &ResampledAxis { axis, old, new, sampling }) in self.axes.iter().enumerate() {
            check_axis(axis, x)?;
            let (from, to) = if self.transposed { (new, old) } else { (old, new) };
            let is_repeated = self.axes[..position].iter().any(|earlier| earlier.axis == axis);
            let keeps_size = matches!(sampling, Sampling::Flip | Sampling::Roll(_));
            let fits = shape[axis] == from && from > 0 && to > 0 && (from == to || !keeps_size);
            ensure!(fits && !is_repeated, "cannot resample axis {axis} of shape {:?} from {from} to {to}", x.shape());
            shape[axis] = to;
        }
        if self.axes.iter().any(ResampledAxis::blends) {
            check_float(x.dtype)?;
        }
        Ok(vec![Spec::new(x.dtype, Layout::ordered(&shape, &x.order())?)])
    }

    fn cuts(&self, _inputs: &[Spec]) -> Vec<Cut> {
        let changes_batch = self.axes.iter().any(|resampled| resampled.axis == 0);
        if changes_batch { Vec::new() } else { Cut::rows(1, 1) }
    }
}
