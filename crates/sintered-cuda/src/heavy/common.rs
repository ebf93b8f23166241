//! What the recipes of the heavy ops share.

use std::fmt::Display;

use sintered_ir::backend::NoKernel;
use sintered_ir::{DType, Spec};

use crate::recipe::{Array, Launch, MAX_BLOCKS, Ptr, Recipe, THREADS};

/// The limits that every heavy kernel has.
pub fn check_specs(inputs: &[Spec], outputs: &[Spec]) -> Result<(), NoKernel> {
    inputs.iter().chain(outputs).try_for_each(|spec| {
        NoKernel::unless(spec.dtype != DType::F64, "the CUDA kernel does not take f64")?;
        NoKernel::unless(spec.numel() > 0, "a tensor is empty")
    })
}

/// Sizes as a kernel's `int`s, if each leaves room for the sum of a few.
pub fn as_ints<const N: usize>(sizes: [usize; N]) -> Result<[i32; N], NoKernel> {
    NoKernel::unless(sizes.iter().all(|&size| size < 1 << 29), "a size is 2^29 or more")?;
    Ok(sizes.map(|size| size as i32))
}

pub fn check_blocks(blocks: usize) -> Result<(), NoKernel> {
    NoKernel::unless(blocks < MAX_BLOCKS, "the kernel would need 2^31 blocks or more")
}

/// A whole source whose elements are `T`: `vectors.cuh`, and then `texts`.
pub fn source(dtype: DType, texts: &[&str], defines: &[(&str, &dyn Display)]) -> String {
    let defines = [&[("T", &dtype as &dyn Display)], defines].concat();
    crate::recipe::source(include_str!("vectors.cuh"), &defines) + &texts.concat()
}

/// How many vectors `with_vector_width` cuts a line into.
pub fn vectors_in(width: usize) -> usize {
    if width.is_multiple_of(4) { width / 4 } else { width }
}

/// Adds up `count` partial sums into `first` and any `second`, which are dense arrays of one dtype. Each partial sum is
/// an `f32` copy of the one, followed by one of the other.
pub fn add_partials(recipe: &mut Recipe, partials: Ptr, count: usize, first: &Array, second: Option<&Array>) {
    let len = first.numel() + second.map_or(0, |second| second.numel());
    // Short outputs have many partial sums, and fill the device only if several threads share each element.
    let threads_to_fill = recipe.hardware.multiprocessors * 1024 / len;
    let sharing = threads_to_fill.min(count / 4).clamp(1, 32).next_power_of_two();
    let launch = Launch::new(source(first.dtype, &[include_str!("partials.cu")], &[]), "add_partials");
    let launch = launch.block([THREADS / sharing, sharing, 1]).grid([len.div_ceil(THREADS / sharing), 1, 1]);
    let launch = launch.arg(partials).arg(first.ptr).arg(Array::ptr_or_null(second));
    recipe.launch(launch.arg(len).arg(count as i32).arg(first.numel()));
}
