//! What an op does on the device, written down without touching one: kernel launches and cuBLAS calls on symbolic
//! pointers. A recipe is run alone for an eager op, or joined with those of a plan's other nodes.
//!
//! A recipe is made in two stages. A kernel's `select` function looks at the specs and either refuses them, with a
//! reason, or gives a [`Writer`]. Only that generates source and launches, so asking whether an op is supported is
//! cheap, and the answer cannot depend on where the operands lie.

mod args;
mod array;
mod determinism;
mod launch;

use sintered_ir::backend::NoKernel;
use sintered_ir::{DType, Spec};

pub use self::args::{Args, Divisor, ErrorFlag, Placeholder, Scalar};
pub use self::array::{Array, Base, CHECKED, Ptr, VECTOR_BYTES};
pub use self::determinism::{is_deterministic, set_deterministic};
pub use self::launch::{Launch, MAX_BLOCKS, THREADS, source};
use crate::driver::Hardware;
use crate::driver::blas::Gemm;

/// The alignment of scratch memory, which is what cuBLAS likes best.
pub const SCRATCH_ALIGNMENT: usize = 256;

/// How many counters [`Recipe::counters`] can give to one op.
pub const MAX_COUNTERS: usize = 1 << 16;

/// Adds the commands of the kernel that was selected to a recipe, given the op's inputs and outputs. Only that of a
/// user's op can still refuse.
pub type Writer<'a> = Box<dyn FnOnce(&mut Recipe, &[Array], &[Array]) -> Result<(), NoKernel> + 'a>;

/// The answer to a request for a kernel.
pub type Selection<'a> = Result<Writer<'a>, NoKernel>;

/// Accepts a call. `write` runs only if the kernel is wanted.
pub fn accept<'a>(write: impl FnOnce(&mut Recipe, &[Array], &[Array]) + 'a) -> Selection<'a> {
    Ok(Box::new(|recipe, inputs, outputs| {
        write(recipe, inputs, outputs);
        Ok(())
    }))
}

#[derive(Clone)]
pub enum Command {
    Launch(Launch),
    Gemm(Gemm<Ptr>),
}

impl Command {
    pub fn placeholders_mut(&mut self) -> impl Iterator<Item = &mut Placeholder> {
        let placeholders = match self {
            Self::Launch(launch) => &mut launch.args.placeholders[..],
            Self::Gemm(_) => &mut [],
        };
        placeholders.iter_mut().map(|(_, placeholder)| placeholder)
    }

    /// Whether it takes an address within `base`. A [`Scalar`] does not count, since it can be passed by value.
    pub fn addresses(&self, base: Base) -> bool {
        match self {
            Self::Gemm(Gemm { a, b, c, .. }) => [a, b, c].iter().any(|matrices| matrices.start.base == base),
            Self::Launch(launch) => {
                let mut placeholders = launch.args.placeholders.iter();
                placeholders
                    .any(|(_, placeholder)| matches!(placeholder, Placeholder::Address(ptr) if ptr.base == base))
            }
        }
    }
}

pub struct Recipe {
    pub hardware: Hardware,
    /// Whether every run must give the same bits, which rules out atomic sums of floats.
    pub deterministic: bool,
    /// False if an earlier step has checked this op's indices. That step may have failed, so a kernel must still not
    /// follow an index that is out of range.
    pub checks_indices: bool,
    pub commands: Vec<Command>,
    /// The temporary memory that the commands need.
    pub scratch_bytes: usize,
    /// How many counters they need.
    pub counters: usize,
    /// Whether any of them can set the error flag.
    pub can_fail: bool,
    /// The rule that is broken by a value which a kernel gives to `raise_value`.
    pub rule: &'static str,
}

impl Recipe {
    pub fn new(hardware: Hardware, deterministic: bool) -> Self {
        Self {
            hardware,
            deterministic,
            checks_indices: true,
            commands: Vec::new(),
            scratch_bytes: 0,
            counters: 0,
            can_fail: false,
            rule: "the values must be valid",
        }
    }

    /// Adds a launch, unless its grid is empty.
    pub fn launch(&mut self, launch: Launch) {
        if !launch.grid.contains(&0) {
            self.commands.push(Command::Launch(launch));
        }
    }

    /// Temporary memory with arbitrary contents, which lasts until the op ends.
    pub fn scratch_bytes(&mut self, bytes: usize) -> Ptr {
        let start = Ptr::start(Base::Scratch).plus(self.scratch_bytes);
        self.scratch_bytes += bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        start
    }

    /// A temporary array.
    pub fn scratch_like(&mut self, spec: Spec) -> Array {
        Array { ptr: self.scratch_bytes(spec.bytes()), spec }
    }

    /// A temporary contiguous array.
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Array {
        self.scratch_like(Spec::contiguous(dtype, shape).expect(CHECKED))
    }

    /// `u32` counters that are zero, and that the kernel must leave so. Blocks count their arrivals in them, so that
    /// the last block knows to finish a reduction. `None` if the op has used up its [`MAX_COUNTERS`].
    pub fn counters(&mut self, count: usize) -> Option<Ptr> {
        if self.counters + count > MAX_COUNTERS {
            return None;
        }
        let start = Ptr::start(Base::Counters).plus(self.counters * size_of::<u32>());
        self.counters += count;
        Some(start)
    }

    /// Notes that the op can fail, and gives the argument through which a kernel does so.
    pub fn may_fail(&mut self) -> ErrorFlag {
        self.can_fail = true;
        ErrorFlag
    }
}
