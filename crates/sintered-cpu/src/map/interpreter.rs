//! An interpreter whose one register is a strip of 64 floats, held in vector registers. An instruction combines it with
//! strips in memory, so its dispatch is shared by 64 elements.

use sintered_ir::DType;
use sintered_ir::expr::Binary;

use super::lanewise::{self, Arrays};
use super::opcode::{self, Opcode};
use crate::simd::{Isa, Simd, Vector, math, prefetch};

pub(super) const STRIP: usize = 64;
/// The most vectors in a strip.
const MAX_VECTORS: usize = 16;

/// Loads the accumulator, applies the opcode, and stores it. The load and the store are optional; as plain branches
/// they cost far less than a dispatch each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Instruction {
    pub opcode: Opcode,
    cells: [u32; 2],
    load: u32,
    store: u32,
}

const NO_CELL: u32 = u32::MAX;

impl Instruction {
    pub fn new(opcode: Opcode, cells: &[usize]) -> Self {
        Self {
            opcode,
            cells: [0, 1].map(|i| cells.get(i).map_or(0, |&cell| cell as u32)),
            load: NO_CELL,
            store: NO_CELL,
        }
    }

    pub fn loading(cell: usize) -> Self {
        Self { load: cell as u32, ..Self::new(Opcode::Nothing, &[]) }
    }

    pub fn storing(cell: usize) -> Self {
        Self { store: cell as u32, ..Self::new(Opcode::Nothing, &[]) }
    }

    #[inline(always)]
    pub fn cell(self, which: usize) -> usize {
        self.cells[which] as usize
    }

    #[inline(always)]
    pub fn load(self) -> Option<usize> {
        (self.load != NO_CELL).then_some(self.load as usize)
    }

    #[inline(always)]
    pub fn store(self) -> Option<usize> {
        (self.store != NO_CELL).then_some(self.store as usize)
    }

    pub fn cost(self) -> usize {
        self.opcode.cost() + self.load().iter().chain(&self.store()).count()
    }

    /// Merges loads and stores with their neighbours, and picks the cheaper forms for operands in `uniform` cells.
    pub fn combine(separate: Vec<Self>, uniform: std::ops::Range<usize>) -> Vec<Self> {
        let mut combined: Vec<Self> = Vec::new();
        for next in separate {
            match combined.last_mut().filter(|last| last.store().is_none() && next.load().is_none()) {
                Some(last) if next.opcode == Opcode::Nothing => last.store = next.store,
                Some(last) if last.opcode == Opcode::Nothing => *last = Self { load: last.load, ..next },
                _ => combined.push(next),
            }
        }
        let is_uniform = |cell: u32| uniform.contains(&(cell as usize));
        for code in &mut combined {
            let commutes = matches!(code.opcode, Opcode::Add | Opcode::Mul | Opcode::MulAdd);
            if commutes && is_uniform(code.load) {
                std::mem::swap(&mut code.load, &mut code.cells[0]);
            } else if code.opcode == Opcode::AddMul && is_uniform(code.cells[1]) {
                code.cells.reverse();
            }
            code.opcode = match code.opcode {
                other if !is_uniform(code.cells[0]) => other,
                Opcode::Add => Opcode::AddUniform,
                Opcode::Mul => Opcode::MulUniform,
                Opcode::MulAdd => Opcode::MulUniformAdd,
                Opcode::AddMul => Opcode::AddMulUniform,
                other => other,
            };
        }
        combined
    }
}

/// Where the strips of one cell are.
#[derive(Clone, Copy)]
pub(super) struct CellAddress {
    pub start: *mut f32,
    /// Floats from one line to the next.
    pub line: usize,
    /// All ones if the cell moves along a line, and 0 if one strip serves all of it.
    pub moves: usize,
}

impl CellAddress {
    pub fn fixed(start: *mut f32) -> Self {
        Self { start, line: 0, moves: 0 }
    }

    pub fn moving(start: *mut f32, line: usize) -> Self {
        Self { start, line, moves: usize::MAX }
    }
}

/// A cell that comes from beyond the cache. With a dispatch between any two loads, the processor does not look far
/// enough ahead by itself.
#[derive(Clone, Copy)]
pub(super) struct PrefetchedCell {
    pub cell: CellAddress,
    /// Floats from each strip to the one that is fetched meanwhile.
    pub ahead: usize,
}

/// Runs `code` on each strip of `lines` lines of `width` floats, a multiple of [`STRIP`].
///
/// # Safety
/// `cells` must have every cell that the code names, valid for all those strips, and writable where the code stores.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the accumulator in registers")]
pub(super) unsafe fn run<S: Simd>(
    s: S,
    isa: Isa,
    code: &[Instruction],
    cells: &[CellAddress],
    prefetched: &[PrefetchedCell],
    lines: usize,
    width: usize,
) {
    let mut x = [s.zero(); MAX_VECTORS];
    let (mut line, mut column, mut spill) = (0, 0, Spill([0.0; STRIP]));
    while line < lines {
        for PrefetchedCell { cell, ahead } in prefetched {
            let later = cell.start.wrapping_add(line * cell.line + column + ahead);
            (0..STRIP / 16).for_each(|part| prefetch(later.wrapping_add(16 * part)));
        }
        for instr in code {
            // SAFETY: the caller promises the cells, and each access below stays within one strip.
            unsafe {
                let locate = |cell: usize| {
                    let cell = cells.get_unchecked(cell);
                    cell.start.add(line * cell.line + (column & cell.moves))
                };
                let strip = |which: usize| locate(instr.cell(which));
                macro_rules! cell {
                    (uniform) => {
                        cells.get_unchecked(instr.cell(0)).start
                    };
                    ($which:literal) => {
                        strip($which)
                    };
                    (uniform, $start:ident, $i:ident) => {
                        s.splat(*$start)
                    };
                    ($which:literal, $start:ident, $i:ident) => {
                        s.read($start.add($i * S::LANES))
                    };
                }
                macro_rules! each {
                    (|$x:ident $(, $cell:ident @ $which:tt)*| $body:expr) => {{
                        $(let $cell = cell!($which);)*
                        for i in 0..STRIP / S::LANES {
                            let $x = x[i];
                            $(let $cell = cell!($which, $cell, i);)*
                            x[i] = $body;
                        }
                    }};
                }
                macro_rules! store {
                    ($to:expr) => {{
                        let to: *mut f32 = $to;
                        for i in 0..STRIP / S::LANES {
                            s.write(to.add(i * S::LANES), x[i]);
                        }
                    }};
                }
                if let Some(from) = instr.load().map(locate) {
                    for i in 0..STRIP / S::LANES {
                        x[i] = s.read(from.add(i * S::LANES));
                    }
                }
                opcode::simple!(s, instr.opcode, each, opcode => {
                    store!(spill.0.as_mut_ptr());
                    let other = (opcode as u8 >= Opcode::DivFloor as u8).then(|| &*strip(0).cast::<[f32; STRIP]>());
                    run_out_of_line(s, isa, opcode, &mut spill.0, other);
                    for i in 0..STRIP / S::LANES {
                        x[i] = s.read(spill.0.as_ptr().add(i * S::LANES));
                    }
                });
                if let Some(to) = instr.store() {
                    store!(locate(to));
                }
            }
        }
        column += STRIP;
        if column == width {
            (line, column) = (line + 1, 0);
        }
    }
}

/// The accumulator in memory, on whole cache lines.
#[repr(align(64))]
struct Spill([f32; STRIP]);

/// Runs an instruction that would crowd the accumulator out of its registers anyway.
#[inline(never)]
fn run_out_of_line<S: Simd>(s: S, isa: Isa, opcode: Opcode, strip: &mut [f32; STRIP], other: Option<&[f32; STRIP]>) {
    if let Some(other) = other {
        let accumulator = *strip;
        let (f, [a, b]) = match opcode {
            Opcode::DivFloor => (Binary::DivFloor, [&accumulator, other]),
            Opcode::DivFloorInto => (Binary::DivFloor, [other, &accumulator]),
            Opcode::Rem => (Binary::Rem, [&accumulator, other]),
            Opcode::RemOf => (Binary::Rem, [other, &accumulator]),
            Opcode::Pow => (Binary::Pow, [&accumulator, other]),
            Opcode::PowOf => (Binary::Pow, [other, &accumulator]),
            _ => unreachable!("{opcode:?} takes one argument"),
        };
        let function = lanewise::binary(f, DType::F32).expect("f32 has every function of two values");
        let arguments = [a, b, b, b].map(|argument| argument.as_ptr().cast());
        // SAFETY: all are strips of `f32`, and the result's is borrowed mutably.
        return unsafe { function(isa, Arrays { out: strip.as_mut_ptr().cast(), arguments, len: STRIP }) };
    }
    macro_rules! each {
        (|$x:ident| $body:expr) => {
            s.enter(
                #[inline(always)]
                || {
                    for lanes in strip.chunks_exact_mut(S::LANES) {
                        let $x = s.load(lanes);
                        s.store(lanes, $body);
                    }
                },
            )
        };
    }
    let reducible = |strip: &[f32; STRIP]| strip.iter().fold(true, |all, x| all & (x.abs() <= math::SINE_RANGE));
    opcode::elementary!(s, opcode, each, _ => {});
    if let Opcode::Sin | Opcode::Cos = opcode {
        let (angles, turns) = (*strip, u32::from(opcode == Opcode::Cos));
        each!(|x| math::sine(s, x, turns));
        // Only the lanes out of range are redone, so that no value depends on its neighbours.
        if !reducible(&angles) {
            let exact = if opcode == Opcode::Cos { f64::cos } else { f64::sin };
            let far = strip.iter_mut().zip(angles).filter(|(_, angle)| angle.abs() > math::SINE_RANGE);
            far.for_each(|(y, angle)| *y = exact(angle.into()) as f32);
        }
    }
}
