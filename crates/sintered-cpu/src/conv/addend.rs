//! What a convolution's own micro-kernels add their sums to.

#[derive(Clone, Copy)]
pub(super) enum Addend {
    Nothing,
    /// An element for each channel, from the first that the kernel writes.
    Bias(*const f32),
    /// What the result already holds.
    Earlier,
}

impl Addend {
    /// Any bias, from this channel on.
    pub fn of(bias: Option<&[f32]>, channel: usize) -> Self {
        bias.map_or(Self::Nothing, |bias| Self::Bias(bias[channel..].as_ptr()))
    }
}
