//! A user's own CUDA source.

use sintered_ir::Number;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::Custom;

use crate::recipe::{Array, Launch, Recipe, THREADS, Writer};

/// The CUDA C of a user's op, and how it is launched.
///
/// The kernel's parameters are a pointer to each input, a pointer to each output, and then whatever
/// [`integer`](Self::integer) and [`float`](Self::float) add. Inputs and outputs are contiguous, and outputs start as
/// zeros. NVRTC compiles the source as C++17, with no headers. Each distinct text is compiled once, so pass sizes as
/// arguments.
#[derive(Clone, Debug)]
pub struct CudaKernel {
    source: String,
    name: String,
    grid: [usize; 3],
    block: [usize; 3],
    shared: usize,
    arguments: Vec<Number>,
}

impl CudaKernel {
    /// The function `extern "C" __global__ void name(..)` of `source`, on one block of 256 threads.
    ///
    /// # Safety
    /// However it goes on to be launched, the kernel must have the parameters described above, write only within its
    /// outputs, read only within those and its inputs, and store only 0 or 1 in a `bool`.
    pub unsafe fn new(source: impl Into<String>, name: impl Into<String>) -> Self {
        let (source, name) = (source.into(), name.into());
        Self { source, name, grid: [1; 3], block: [THREADS, 1, 1], shared: 0, arguments: Vec::new() }
    }

    /// The number of blocks along each axis. With none, the kernel is not launched.
    #[must_use]
    pub fn grid(self, grid: [usize; 3]) -> Self {
        Self { grid, ..self }
    }

    /// The number of threads along each axis of a block.
    #[must_use]
    pub fn block(self, block: [usize; 3]) -> Self {
        Self { block, ..self }
    }

    /// The bytes of dynamic shared memory for each block.
    #[must_use]
    pub fn shared_bytes(self, shared: usize) -> Self {
        Self { shared, ..self }
    }

    /// Appends a `long long` argument.
    #[must_use]
    pub fn integer(mut self, value: i64) -> Self {
        self.arguments.push(Number::I64(value));
        self
    }

    /// Appends a `double` argument.
    #[must_use]
    pub fn float(mut self, value: f64) -> Self {
        self.arguments.push(Number::F64(value));
        self
    }
}

/// A user's op has no decomposition to fall back on. So it always counts as supported, and is refused only when it is
/// run and turns out to have no kernel.
pub(crate) fn writer(op: &Custom) -> Writer<'_> {
    Box::new(|recipe, inputs, outputs| {
        let specs: Vec<_> = inputs.iter().map(|input| input.spec.clone()).collect();
        let kernel = op.0.device_kernel(&specs).and_then(|kernel| kernel.downcast::<CudaKernel>().ok());
        kernel.ok_or(NoKernel("it gives no CUDA source"))?.write(recipe, inputs, outputs);
        Ok(())
    })
}

impl CudaKernel {
    fn write(self, recipe: &mut Recipe, inputs: &[Array], outputs: &[Array]) {
        for output in outputs {
            recipe.fill(output, Number::Bool(false));
        }
        let mut launch = Launch::new(self.source, self.name).grid(self.grid).block(self.block).shared(self.shared);
        for input in inputs {
            launch = launch.arg(recipe.aligned(input).ptr);
        }
        for output in outputs {
            launch = launch.arg(output.ptr);
        }
        for argument in self.arguments {
            launch = match argument {
                Number::I64(integer) => launch.arg(integer),
                float => launch.arg(float.to_f64()),
            };
        }
        recipe.launch(launch);
    }
}
