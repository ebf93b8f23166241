//! The back end for NVIDIA GPUs. It needs no toolkit to build: the driver, NVRTC and cuBLAS are loaded at run time.
//!
//! This crate is internal to `sintered` and promises nothing: any release may change any of it.
//!
//! # Layers
//!
//! A module uses only those that are listed before it.
//!
//! | Module | Owns |
//! |---|---|
//! | `driver` | Calls into the three libraries. |
//! | `recipe` | What an op does, as a list of launches on symbolic pointers. Making one touches no device. |
//! | `map`, `light`, `heavy`, `custom` | The CUDA C of each op, and the code that writes its recipe. |
//! | `select` | Which of those serves each op, or why none does. |
//! | `pinned`, `error_flag`, `memory`, `kernel_cache` | The parts of a device: uploads, failures, the allocator and compiled code. |
//! | `gpu`, `transfer`, `handle` | A device, copies of tensors to and from it, and the public handle to it. |
//! | `commands`, `host_block` | Recipes with their kernels compiled, and what one call uploads. |
//! | `nccl`, `collective` | All-reduces over several ranks. |
//! | `eager`, `plan` | Running one op at a time, or a whole plan as a CUDA graph. |
//! | `pipeline` | The passes that optimise a graph for a GPU, and their costs. |
//! | `backend` | The `Backend` trait. |
//!
//! # Adding a kernel
//!
//! 1. Write its CUDA C in a `.cu` file beside the Rust module. `common.cuh` comes before every source, and has the
//!    dtypes (`f32`, `bf16`, ... as `DType` prints them), `widen` and `narrow<T>`, `Quad<T>` for vector loads,
//!    `Divisor` and `ErrorFlag`. There are no other headers. Make sizes arguments, since each distinct text is compiled
//!    on its own.
//! 2. Write its `select` function, and give that an arm in `select.rs`. It sees only the specs. It either refuses them
//!    with a reason, which has the op decomposed, or accepts them with a closure that writes the recipe. The closure
//!    gets an `Array`, which is a pointer and a spec, for each input and output.
//!
//!    ```text
//!    NoKernel::unless(inputs[0].is_contiguous(), "the input is not contiguous")?;
//!    accept(|recipe, inputs, outputs| {
//!        let (x, y) = (&inputs[0], &outputs[0]);
//!        let text = source(include_str!("scale.cu"), &[("T", &x.dtype)]);
//!        let launch = Launch::new(text, "scale").threads(x.numel());
//!        recipe.launch(launch.arg(x.ptr).arg(y.ptr).arg(x.numel()).arg(2.0f32));
//!    })
//!    ```
//!
//!    - `recipe.scratch(..)` and `recipe.scratch_bytes(..)` give temporary memory, and `recipe.counters(..)` gives
//!      counters that are zero. `recipe.map(..)`, `recipe.copy(..)` and `recipe.fill(..)` reuse other kernels. All of
//!      it can be captured in a CUDA graph.
//!    - Outputs and scratch memory are aligned to 16 bytes. An input may not be: ask `Ptr::is_aligned`, or take
//!      `recipe.aligned(..)`.
//!    - A kernel that finds a bad value calls `raise` on the argument that `recipe.may_fail()` gives. Later kernels
//!      still run, so none may trust an index, even one that was checked before.
//!    - Atomic sums of floats are allowed unless `recipe.deterministic` is set.
//! 3. Test it with `testing::agree`, which runs an op here and on the CPU. Such tests are `#[ignore]`d, and run by
//!    `tools/cuda-sim/run cargo test -p sintered-cuda -- --ignored`. The size of each argument is checked
//!    against the kernel's signature.

mod backend;
mod collective;
mod commands;
mod custom;
mod driver;
mod eager;
mod error_flag;
mod gpu;
mod handle;
mod heavy;
mod host_block;
mod kernel_cache;
mod light;
mod map;
mod memory;
mod nccl;
mod pinned;
mod pipeline;
mod plan;
mod recipe;
mod select;
#[cfg(test)]
mod testing;
mod transfer;

pub use custom::CudaKernel;
pub use handle::Cuda;
pub use memory::Usage;
pub use nccl::Nccl;
pub use recipe::{is_deterministic, set_deterministic};
