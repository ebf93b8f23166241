//! The back end for NVIDIA GPUs. It needs no toolkit to build: the driver, NVRTC and cuBLAS are loaded at run time.
//!
//! This crate is internal to `sintered` and promises nothing: any release may change any of it.
//!
//! # Layers
//!
//! | Module | Owns |
//! |---|---|
//! | `driver` | Calls into the three libraries. |
//! | `gpu`, `memory`, `transfer`, `modules`, `alarm` | A device: its streams, allocator, copies, compiled code and failures. |
//! | `recipe` | What an op does, as a list of launches on symbolic pointers. Making one touches no device. |
//! | `map`, `light`, `heavy` | The recipe and the CUDA C of each op. |
//! | `pipeline` | The passes that optimise a graph for a GPU, and their costs. |
//! | `script`, `eager`, `plan` | Running recipes: one at a time, or a plan's worth as a CUDA Graph. |
//!
//! # Adding a kernel
//!
//! 1. Write its CUDA C in a `.cu` file beside the Rust module. `common.cuh` comes before every source, and has the
//!    dtypes (`f32`, `bf16`, ... as `DType` prints them), `widen` and `narrow<T>`, `Quad<T>` for vector loads, `Divisor`
//!    and `Alarm`. There are no other headers. Make sizes arguments: each distinct text is compiled on its own.
//! 2. Give the op an arm in `light::select` or `heavy::select`. It gets a `Recipe` and an `Array` (a pointer and a spec)
//!    for each input and output, and returns `None` if the op is to run as its decomposition. That answer must depend on
//!    the specs alone.
//!
//!    ```text
//!    let text = source(include_str!("scale.cu"), &[("T", &x.dtype)]);
//!    let launch = Launch::new(text, "scale").threads(x.numel());
//!    recipe.launch(launch.arg(x.ptr).arg(y.ptr).arg(x.numel()).arg(2.0f32));
//!    ```
//!
//!    - `recipe.scratch(..)` and `recipe.workspace(..)` give temporary memory, and `recipe.tickets(..)` counters that
//!      are zero. `recipe.matmul(..)`, `recipe.copy(..)`, `recipe.fill(..)` and `recipe.op(..)` reuse other kernels. All
//!      of it is legal under graph capture.
//!    - Outputs and scratch are aligned to 16 bytes. An input may not be: ask `Ptr::is_aligned`, or take
//!      `recipe.aligned(..)`.
//!    - A kernel that finds a bad value calls `raise` on the argument `recipe.alarm()`. Later kernels still run, so none
//!      may trust an index, even one that was checked before.
//!    - Atomic sums of floats are allowed unless `recipe.deterministic` is set.
//! 3. Test it with `testing::agree`, which runs an op here and on the CPU. Such tests are `#[ignore]`d, and run by
//!    `tools/cuda-sim/run cargo test -p sintered-cuda -- --ignored`. The size of each argument is checked
//!    against the kernel's signature.

mod alarm;
mod backend;
mod collective;
mod custom;
mod driver;
mod eager;
mod gpu;
mod heavy;
mod light;
mod map;
mod memory;
mod modules;
mod nccl;
mod pipeline;
mod plan;
mod recipe;
mod script;
#[cfg(test)]
mod testing;
mod transfer;

pub use backend::Cuda;
pub use custom::CudaKernel;
pub use memory::Usage;
pub use nccl::Nccl;
pub use recipe::{is_deterministic, set_deterministic};
