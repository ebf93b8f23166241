//! What every kernel in this crate looks like from outside.

use bytemuck::Pod;
use sintered_ir::Fault;

/// An op made ready for specs that passed its shape rule.
///
/// Whatever depends on shapes is decided when the kernel is made, and [`Kernel::run`] allocates nothing: temporary
/// memory comes from [`crate::scratch`].
pub(crate) trait Kernel: Send + Sync {
    /// Writes every element of every output. Each argument spans exactly its spec, from its first element. This is not
    /// called if all outputs are empty.
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault>;
}

#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Bytes(&'a [u8]),
    /// The input is what this output holds when the kernel starts. Only ops that may overwrite an input see this.
    Output(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a>(pub &'a [Input<'a>]);

impl<'a> Inputs<'a> {
    /// The elements of an input that is not being overwritten.
    pub fn get<T: Pod>(self, index: usize) -> &'a [T] {
        match self.0[index] {
            Input::Bytes([]) => &[],
            Input::Bytes(bytes) => bytemuck::cast_slice(bytes),
            Input::Output(_) => panic!("input {index} is being overwritten"),
        }
    }

    /// As [`Inputs::get`], for an input that the op need not have.
    pub fn optional<T: Pod>(self, index: usize) -> Option<&'a [T]> {
        (index < self.0.len()).then(|| self.get(index))
    }
}

pub(crate) struct Outputs<'s, 'a>(pub &'s mut [&'a mut [u8]]);

impl<'a> Outputs<'_, 'a> {
    /// The elements of an output, with arbitrary contents. Each output can be taken once.
    pub fn take<T: Pod>(&mut self, index: usize) -> &'a mut [T] {
        match std::mem::take(&mut self.0[index]) {
            [] => &mut [],
            bytes => bytemuck::cast_slice_mut(bytes),
        }
    }
}
