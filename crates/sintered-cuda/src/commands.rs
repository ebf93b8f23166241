//! The commands of recipes with their kernels compiled, and launching them once the addresses are known.

use std::ffi::c_void;
use std::ops::Range;

use smallvec::SmallVec;

use crate::driver::blas::Gemm;
use crate::driver::{Address, Result, Stream, check, failure, sys};
use crate::gpu::{Gpu, Queue};
use crate::kernel_cache::Function;
use crate::recipe::{Args, Base, Command, Launch, Placeholder, Ptr};

/// Where one buffer is, for one call.
#[derive(Clone, Copy, Default)]
pub struct Binding {
    pub address: Address,
    /// If the address is null, the bytes of the buffer's single element, which go to the kernel as an argument.
    pub value: u64,
}

impl Binding {
    pub fn at(address: Address) -> Self {
        Self { address, value: 0 }
    }
}

/// What each [`Ptr`] and [`Placeholder`] of the commands stands for, in one call.
#[derive(Clone, Copy)]
pub struct Bindings<'a> {
    pub buffers: &'a [Binding],
    pub scratch: Address,
    pub counters: Address,
    /// Null if nothing can fail.
    pub error_flag: Address,
    /// Where the result of [`CommandList::batch_tables`] has been uploaded.
    pub batch_tables: Address,
}

impl Bindings<'_> {
    pub fn address(&self, ptr: Ptr) -> Address {
        let start = match ptr.base {
            Base::Null => return 0,
            Base::Buffer(index) => self.buffers[index].address,
            Base::Scratch => self.scratch,
            Base::Counters => self.counters,
        };
        start + ptr.offset as Address
    }

    /// Copies `args` to `bytes`, with their placeholders filled in.
    fn fill(&self, args: &Args, bytes: &mut [u8]) {
        bytes[..args.bytes.len()].copy_from_slice(&args.bytes);
        for &(offset, placeholder) in &args.placeholders {
            let words: &[u64] = match placeholder {
                Placeholder::Address(ptr) => &[self.address(ptr)],
                Placeholder::Scalar(ptr @ Ptr { base: Base::Buffer(index), .. }) => {
                    &[self.address(ptr), self.buffers[index].value]
                }
                Placeholder::Scalar(ptr) => &[self.address(ptr), 0],
                Placeholder::ErrorFlag { step: Some(step) } => &[self.error_flag, step as u64],
                Placeholder::ErrorFlag { step: None } => &[0, 0],
            };
            bytes[offset..][..size_of_val(words)].copy_from_slice(bytemuck::cast_slice(words));
        }
    }
}

/// What becomes one call of the driver or of cuBLAS.
pub enum CommandGroup {
    Single(Command),
    /// Independent launches of one `BATCHABLE_KERNEL`, which run as one.
    Batch(Vec<Launch>),
}

impl CommandGroup {
    /// Takes the source of the kernel out, since the launches need it no longer. `None` for a call of cuBLAS.
    fn take_source(&mut self) -> Option<String> {
        match self {
            Self::Single(Command::Gemm(_)) => None,
            Self::Single(Command::Launch(launch)) => Some(std::mem::take(&mut launch.source)),
            Self::Batch(members) => {
                let sources = members.iter_mut().map(|member| std::mem::take(&mut member.source));
                sources.last().map(|source| format!("#define BATCHED\n{source}"))
            }
        }
    }
}

enum CompiledCommand {
    Launch(Function, Launch),
    Batch(Function, BatchedLaunch),
    Gemm(Gemm<Ptr>),
}

/// One launch that does the work of several. Its kernel takes two tables in device memory: the parameters of each
/// member, and for each block, which member it serves and its index among that member's blocks.
struct BatchedLaunch {
    members: Vec<Launch>,
    /// The offsets of the two tables in the result of [`CommandList::batch_tables`].
    params_offset: usize,
    owners_offset: usize,
}

impl BatchedLaunch {
    /// Its tables start at `*tables_end`, which is moved past them.
    fn new(members: Vec<Launch>, tables_end: &mut usize) -> Self {
        let owners_offset = *tables_end + members.len() * members[0].args.bytes.len();
        let batch = Self { members, params_offset: *tables_end, owners_offset };
        *tables_end = owners_offset + batch.blocks() * size_of::<[u32; 2]>();
        batch
    }

    fn blocks(&self) -> usize {
        self.members.iter().map(|member| member.grid[0]).sum()
    }

    fn append_tables(&self, bindings: &Bindings<'_>, tables: &mut Vec<u8>) {
        for member in &self.members {
            let start = tables.len();
            tables.resize(start + member.args.bytes.len(), 0);
            bindings.fill(&member.args, &mut tables[start..]);
        }
        for (member, index) in self.members.iter().zip(0..) {
            for block in 0..member.grid[0] as u32 {
                tables.extend_from_slice(bytemuck::bytes_of::<[u32; 2]>(&[index, block]));
            }
        }
    }
}

/// Commands that are ready to be launched on any addresses.
pub struct CommandList {
    gpu: &'static Gpu,
    commands: Vec<CompiledCommand>,
}

impl CommandList {
    /// Compiles the kernels, in parallel, and starts cuBLAS if it is needed.
    pub fn compile(gpu: &'static Gpu, mut groups: Vec<CommandGroup>) -> Result<Self> {
        let sources: Vec<Option<String>> = groups.iter_mut().map(CommandGroup::take_source).collect();
        gpu.kernels.compile_all(sources.iter().flatten().map(String::as_str))?;

        let (mut commands, mut tables_end) = (Vec::new(), 0);
        for (group, source) in groups.into_iter().zip(&sources) {
            let function = |launch: &Launch| {
                gpu.kernels.function(source.as_deref().unwrap_or_default(), &launch.name, launch.shared)
            };
            commands.push(match group {
                CommandGroup::Single(Command::Gemm(gemm)) => {
                    gpu.lock_queue()?.blas(gpu)?;
                    CompiledCommand::Gemm(gemm)
                }
                CommandGroup::Single(Command::Launch(launch)) => {
                    let function = function(&launch)?;
                    check_parameters(gpu, function, &launch)?;
                    CompiledCommand::Launch(function, launch)
                }
                CommandGroup::Batch(members) => {
                    CompiledCommand::Batch(function(&members[0])?, BatchedLaunch::new(members, &mut tables_end))
                }
            });
        }
        Ok(Self { gpu, commands })
    }

    pub fn len(&self) -> usize {
        self.commands.len()
    }

    /// The tables of all batched launches, which the caller must upload. They hold the addresses in `bindings`.
    pub fn batch_tables(&self, bindings: &Bindings<'_>) -> Vec<u8> {
        let mut tables = Vec::new();
        for command in &self.commands {
            if let CompiledCommand::Batch(_, batch) = command {
                batch.append_tables(bindings, &mut tables);
            }
        }
        tables
    }

    /// Queues the commands in `range` on `stream`.
    ///
    /// # Safety
    /// Each binding must be memory of this device that holds what the recipes were made for.
    pub unsafe fn launch(
        &self,
        range: Range<usize>,
        queue: &mut Queue,
        stream: Stream,
        bindings: &Bindings<'_>,
    ) -> Result {
        let mut words = SmallVec::<[u64; 128]>::new();
        for command in &self.commands[range] {
            // SAFETY: the caller's promise. The parameters point into `words`, which the driver copies.
            unsafe {
                match command {
                    CompiledCommand::Gemm(gemm) => {
                        queue.blas(self.gpu)?.gemm(stream, gemm, |ptr| bindings.address(ptr))?
                    }
                    CompiledCommand::Launch(function, launch) => {
                        words.resize(launch.args.bytes.len().div_ceil(8), 0);
                        bindings.fill(&launch.args, bytemuck::cast_slice_mut(&mut words));
                        let offsets = launch.parameters.iter().map(|parameter| parameter.start);
                        launch_kernel(*function, launch, launch.grid, stream, &mut words, offsets)?;
                    }
                    CompiledCommand::Batch(function, batch) => {
                        let table = |offset: usize| bindings.batch_tables + offset as Address;
                        let mut words = [table(batch.params_offset), table(batch.owners_offset)];
                        let (grid, offsets) = ([batch.blocks(), 1, 1], [0, 8].into_iter());
                        launch_kernel(*function, &batch.members[0], grid, stream, &mut words, offsets)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// Launches `function` on `grid`, with the block size and the shared memory of `launch`.
///
/// # Safety
/// `words` must hold the kernel's parameters at these byte offsets.
unsafe fn launch_kernel(
    function: Function,
    launch: &Launch,
    grid: [usize; 3],
    stream: Stream,
    words: &mut [u64],
    offsets: impl Iterator<Item = usize>,
) -> Result {
    let first = words.as_mut_ptr().cast::<c_void>();
    let mut parameters: SmallVec<[*mut c_void; 24]> = offsets.map(|offset| first.wrapping_byte_add(offset)).collect();
    // A size that does not fit becomes one that the driver refuses.
    let [[gx, gy, gz], [bx, by, bz]] = [grid, launch.block].map(|all| all.map(|n| n.try_into().unwrap_or(u32::MAX)));
    let (shared, extra) = (launch.shared as u32, std::ptr::null_mut());
    let parameters = parameters.as_mut_ptr();
    // SAFETY: the caller's promise.
    check(unsafe { sys::cuLaunchKernel(function.0, gx, gy, gz, bx, by, bz, shared, stream.0, parameters, extra) })
}

/// The driver reads as many bytes for each argument as the kernel declares, so a mismatch would otherwise go unseen.
fn check_parameters(gpu: &Gpu, function: Function, launch: &Launch) -> Result {
    let given: Vec<usize> = launch.parameters.iter().map(|parameter| parameter.len()).collect();
    match gpu.kernels.parameter_sizes(function) {
        Some(sizes) if sizes != given => {
            Err(failure(format!("kernel `{}` has parameters of {sizes:?} bytes, but got {given:?}", launch.name)))
        }
        _ => Ok(()),
    }
}
