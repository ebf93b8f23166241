//! One axis of a convolution, with its stride taken out.
//!
//! A stride `s` sorts the positions of the images into `s` *phases*, by their remainder. Within a phase, neighbouring
//! outputs meet neighbouring positions, so each tap is a plain shift. The forward pass reads the images in phases, and the
//! input gradient writes them in phases.

use sintered_ir::op::ConvDirection;

use crate::conv::geometry::ConvAxis;

/// An array along one axis. Place `j` of phase `p` holds position `(first + j) · phases + p`, or 0 if there is none.
#[derive(Clone, Copy)]
pub(super) struct PhasedArray {
    pub len: usize,
    pub phases: usize,
    pub first: isize,
}

impl PhasedArray {
    #[inline]
    pub fn position(self, phase: usize, place: usize) -> Option<usize> {
        let position = (self.first + place as isize) * self.phases as isize + phase as isize;
        usize::try_from(position).ok().filter(|&position| position < self.len)
    }
}

/// Through this tap, place `j` of one phase of the result reads place `j + shift` of one phase of the source.
#[derive(Clone, Copy)]
pub(super) struct PhasedTap {
    pub source_phase: usize,
    pub result_phase: usize,
    pub shift: usize,
}

pub(super) struct PhasedAxis {
    /// The array that the taps read, and the one that they add to. For the weight gradient they are as in the forward
    /// pass.
    pub source: PhasedArray,
    pub result: PhasedArray,
    pub taps: Vec<PhasedTap>,
    /// The largest shift.
    pub halo: usize,
}

impl PhasedAxis {
    pub fn new(direction: ConvDirection, axis: &ConvAxis) -> Self {
        let is_backward = direction == ConvDirection::InputGradient;
        let phase = |tap: usize| axis.phase_and_shift(tap).0;
        // Output `j` meets place `j + shift` of the images, so going backward the shift is the other way.
        let shift = |tap: usize| axis.phase_and_shift(tap).1 * if is_backward { -1 } else { 1 };
        let ends = [shift(0), shift(axis.taps - 1)];
        let first = ends[0].min(ends[1]);

        let images = PhasedArray { len: axis.input, phases: axis.stride, first: 0 };
        let outputs = PhasedArray { len: axis.output, phases: 1, first: 0 };
        let (source, result) = if is_backward { (outputs, images) } else { (images, outputs) };
        let tap = |tap: usize| {
            let (source_phase, result_phase) = if is_backward { (0, phase(tap)) } else { (phase(tap), 0) };
            PhasedTap { source_phase, result_phase, shift: shift(tap).abs_diff(first) }
        };
        let taps = (0..axis.taps).map(tap).collect();
        Self { source: PhasedArray { first, ..source }, result, taps, halo: ends[0].abs_diff(ends[1]) }
    }

    /// The places in a phase of the result.
    pub fn places(&self) -> usize {
        self.result.len.div_ceil(self.result.phases)
    }
}
