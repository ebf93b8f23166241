//! One launch of one kernel.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::ops::Range;

use super::args::{Arg, Args};

/// The size of a block, unless a kernel has reason for another.
pub const THREADS: usize = 256;

/// A grid holds fewer blocks than this along its first axis.
pub const MAX_BLOCKS: usize = 1 << 31;

/// A whole source: `common.cuh`, a `#define` for each name and value, and `text`.
pub fn source(text: &str, defines: &[(&str, &dyn Display)]) -> String {
    let mut source = String::from(include_str!("../common.cuh"));
    for (name, value) in defines {
        _ = writeln!(source, "#define {name} {value}");
    }
    source + text
}

#[derive(Clone)]
pub struct Launch {
    pub source: String,
    pub name: Cow<'static, str>,
    pub grid: [usize; 3],
    pub block: [usize; 3],
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    pub args: Args,
    /// Where each parameter lies in `args`.
    pub parameters: Vec<Range<usize>>,
    /// Whether it is a `BATCHABLE_KERNEL`, so that a plan may merge it with other launches of the same source.
    pub is_batchable: bool,
}

impl Launch {
    /// The kernel called `name` in a [`source`], on one block of [`THREADS`].
    pub fn new(source: String, name: impl Into<Cow<'static, str>>) -> Self {
        let (name, args, parameters) = (name.into(), Args::default(), Vec::new());
        Self { source, name, grid: [1; 3], block: [THREADS, 1, 1], shared: 0, args, parameters, is_batchable: false }
    }

    /// The first axis holds 2³¹ - 1 blocks, but the others only 65,535.
    #[must_use]
    pub fn grid(self, grid: [usize; 3]) -> Self {
        Self { grid, ..self }
    }

    #[must_use]
    pub fn block(self, block: [usize; 3]) -> Self {
        Self { block, ..self }
    }

    /// A grid for a `FOR_EACH` over `count` points.
    #[must_use]
    pub fn threads(self, count: usize) -> Self {
        let block = count.next_multiple_of(32).clamp(32, THREADS);
        self.block([block, 1, 1]).grid([count.div_ceil(block).min(1 << 30), 1, 1])
    }

    /// Dynamic shared memory, up to what the hardware has.
    #[must_use]
    pub fn shared(self, bytes: usize) -> Self {
        Self { shared: bytes, ..self }
    }

    /// Appends a parameter.
    #[must_use]
    pub fn arg(mut self, arg: impl Arg) -> Self {
        let start = arg.append(&mut self.args);
        self.parameters.push(start..self.args.bytes.len());
        self
    }

    /// Gives a `BATCHABLE_KERNEL` its one parameter, and the blocks that it takes.
    #[must_use]
    pub fn batchable(self, params: Args, blocks: usize) -> Self {
        Self { is_batchable: true, ..self.grid([blocks, 1, 1]).arg(params) }
    }
}
