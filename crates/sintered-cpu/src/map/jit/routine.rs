//! Machine code in memory that can run. It is never writable and executable at once.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use memmap2::{Mmap, MmapMut};
use parking_lot::Mutex;

use super::doubles::{self, Sequence};
use super::emit::{MachineCode, emit};
use super::key::RoutineKey;
use super::record::record;
use crate::simd::MAX_LANES;

/// How many routines are remembered, at a page or a few each. Sizes are not part of a key, so programs have dozens.
const REMEMBERED: usize = 1024;

/// Where a routine finds the first row of an operand. It moves on by `step` bytes after each.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RowPointer {
    pub start: *mut u8,
    pub step: usize,
}

/// Takes the streams, the uniform values, the rows, the columns, scratch memory, and a mask of the last vector.
#[cfg(target_arch = "x86_64")]
pub(super) type RoutineFn = unsafe extern "sysv64" fn(*mut RowPointer, *const f32, usize, usize, *mut f32, *const u32);
#[cfg(not(target_arch = "x86_64"))]
pub(super) type RoutineFn = unsafe extern "C" fn(*mut RowPointer, *const f32, usize, usize, *mut f32, *const u32);

/// What a routine is compiled from.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum RoutineSource {
    Bytecode(RoutineKey),
    Doubles { lanes: usize, sequence: Sequence },
}

pub(super) struct Routine {
    entry: RoutineFn,
    lanes: usize,
    /// The floats of scratch memory that it needs.
    pub scratch: usize,
    _memory: Mmap,
}

impl Routine {
    /// `None` if the key has no machine code, or the system refuses to run any.
    pub fn of(key: RoutineSource) -> Option<Arc<Self>> {
        static KNOWN: LazyLock<Mutex<HashMap<RoutineSource, Option<Arc<Routine>>>>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock();
        if known.len() >= REMEMBERED {
            known.clear();
        }
        known.entry(key).or_insert_with_key(|key| Self::new(key).map(Arc::new)).clone()
    }

    fn new(source: &RoutineSource) -> Option<Self> {
        let (nodes, streams, lanes) = match source {
            RoutineSource::Bytecode(key) => (record(key)?, key.streams.len(), key.lanes),
            RoutineSource::Doubles { lanes, sequence } => (doubles::record(sequence)?, sequence.arrays(), *lanes),
        };
        let MachineCode { bytes, entry, scratch } = emit(&nodes, streams, lanes);
        let mut memory = MmapMut::map_anon(bytes.len()).ok()?;
        memory.copy_from_slice(&bytes);
        let memory = memory.make_exec().ok()?;
        // SAFETY: a function of this type starts there, and `memory` lives as long as the pointer.
        let entry = unsafe { std::mem::transmute::<*const u8, RoutineFn>(memory[entry..].as_ptr()) };
        Some(Self { entry, lanes, scratch, _memory: memory })
    }

    /// # Safety
    /// The processor must have the key's instruction set, and there must be a row at least. Each of the key's
    /// streams must be valid for what its role reads or writes, `uniforms` must hold all that the key reads, and
    /// `scratch` must have room for [`Routine::scratch`].
    #[inline]
    pub unsafe fn run(
        &self,
        streams: &mut [RowPointer],
        uniforms: &[f32],
        [rows, columns]: [usize; 2],
        scratch: *mut f32,
    ) {
        static MASKS: [[u32; MAX_LANES]; 2] = [[u32::MAX; MAX_LANES], [0; MAX_LANES]];
        let tail = &MASKS.as_flattened()[MAX_LANES - (columns & (self.lanes - 1))..];
        // SAFETY: the caller's promise.
        unsafe { (self.entry)(streams.as_mut_ptr(), uniforms.as_ptr(), rows, columns, scratch, tail.as_ptr()) }
    }
}
