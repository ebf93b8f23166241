//! The inner loops of gathers and scatters: they copy elements, or combine them with those that they land on.

use half::{bf16, f16};
use sintered_ir::DType;
use sintered_ir::op::Combine;

use crate::simd::{Isa, Simd, prefetch_near};
use crate::widen::Widen;

/// Rows are moved in blocks of this many elements, which are a cache line of `f32`.
pub(super) const BLOCK: usize = 16;
/// The most rows that callers list at once.
pub(super) const BATCH: usize = 256;
/// How many blocks ahead the rows are fetched. One short copy after another leaves the processor no room to look that
/// far ahead itself.
const BLOCKS_AHEAD: usize = 48;

/// The first elements of the array that is written and of the one that is read.
#[derive(Clone, Copy)]
pub(super) struct Arrays {
    pub to: *mut u8,
    pub from: *const u8,
}

// SAFETY: the pointers are followed only by `unsafe` code, which gives each element that is written to one thread.
unsafe impl Sync for Arrays {}

/// A place in each of the [`Arrays`], or the distance between two places, in elements.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Offsets {
    pub to: usize,
    pub from: usize,
}

impl Offsets {
    #[inline(always)]
    pub fn moved(self, steps: Self, by: usize) -> Self {
        Self { to: self.to + by * steps.to, from: self.from + by * steps.from }
    }
}

/// A loop over elements that each have an index.
#[derive(Clone, Copy)]
pub(super) struct IndexedLoop {
    pub size: usize,
    /// The steps that it takes as if every index were 0.
    pub steps: Offsets,
    pub index_step: usize,
}

/// Two nested loops, and where they start.
pub(super) struct Plane {
    pub loops: [IndexedLoop; 2],
    pub start: Offsets,
    pub index: *const i64,
    /// How far an index of 1 moves an element.
    pub strides: Offsets,
}

/// The loops for one way of combining, and one pair of dtypes.
#[derive(Clone, Copy)]
pub(super) struct Combiner {
    isa: Isa,
    rows: unsafe fn(Isa, Arrays, &[Offsets], usize),
    plane: unsafe fn(Arrays, &Plane),
}

impl Combiner {
    pub fn copy(isa: Isa, dtype: DType) -> Self {
        match dtype.size() {
            1 => Self::plain::<u8, u8, Replace>(isa),
            2 => Self::tuned::<u16, u16, Replace>(isa),
            4 => Self::tuned::<u32, u32, Replace>(isa),
            _ => Self::tuned::<u64, u64, Replace>(isa),
        }
    }

    /// Combines values of `dtype` into totals of the dtype that it also gives, which is `f32` for 16-bit floats.
    pub fn new(isa: Isa, combine: Combine, dtype: DType) -> Option<(Self, DType)> {
        fn of_dtype<F>(isa: Isa, dtype: DType) -> Option<(Combiner, DType)>
        where
            F: Operator<f32> + Operator<f64> + Operator<i64> + Operator<i32> + Operator<u8>,
        {
            Some(match dtype {
                DType::F32 => (Combiner::tuned::<f32, f32, F>(isa), dtype),
                DType::F64 => (Combiner::tuned::<f64, f64, F>(isa), dtype),
                DType::BF16 => (Combiner::tuned::<f32, bf16, F>(isa), DType::F32),
                DType::F16 => (Combiner::tuned::<f32, f16, F>(isa), DType::F32),
                DType::I64 => (Combiner::plain::<i64, i64, F>(isa), dtype),
                DType::I32 => (Combiner::plain::<i32, i32, F>(isa), dtype),
                DType::U8 | DType::Bool => (Combiner::plain::<u8, u8, F>(isa), dtype),
                _ => return None,
            })
        }
        match combine {
            Combine::Replace => Some((Self::copy(isa, dtype), dtype)),
            Combine::Add if dtype == DType::Bool => of_dtype::<Max>(isa, dtype),
            Combine::Add => of_dtype::<Add>(isa, dtype),
            Combine::Multiply => of_dtype::<Multiply>(isa, dtype),
            Combine::Max => of_dtype::<Max>(isa, dtype),
            Combine::Min => of_dtype::<Min>(isa, dtype),
        }
    }

    /// Adds floats that are narrower than `f64` to totals in `f64`.
    pub fn add_to_f64(isa: Isa, dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::plain::<f64, f32, Add>(isa)),
            DType::BF16 => Some(Self::plain::<f64, bf16, Add>(isa)),
            DType::F16 => Some(Self::plain::<f64, f16, Add>(isa)),
            _ => None,
        }
    }

    /// Compiled for each instruction set.
    fn tuned<A: Copy, T: Widen<A>, F: Operator<A>>(isa: Isa) -> Self {
        unsafe fn rows<A: Copy, T: Widen<A>, F: Operator<A>>(isa: Isa, arrays: Arrays, rows: &[Offsets], len: usize) {
            with_simd!(isa, |s| s.enter(
                #[inline(always)]
                // SAFETY: the caller's promise.
                || unsafe { combine_blocks::<A, T, F>(arrays, rows, len / BLOCK) }
            ));
            // SAFETY: the caller's promise.
            unsafe { combine_tails::<A, T, F>(arrays, rows, len) }
        }
        Self { isa, rows: rows::<A, T, F>, plane: combine_plane::<A, T, F> }
    }

    /// Compiled once, which keeps the build short.
    fn plain<A: Copy, T: Widen<A>, F: Operator<A>>(isa: Isa) -> Self {
        unsafe fn rows<A: Copy, T: Widen<A>, F: Operator<A>>(_: Isa, arrays: Arrays, rows: &[Offsets], len: usize) {
            // SAFETY: the caller's promise.
            unsafe {
                combine_blocks::<A, T, F>(arrays, rows, len / BLOCK);
                combine_tails::<A, T, F>(arrays, rows, len);
            }
        }
        Self { isa, rows: rows::<A, T, F>, plane: combine_plane::<A, T, F> }
    }

    /// Combines contiguous rows of `len` elements, in order. Two that are written must coincide or be apart.
    ///
    /// # Safety
    /// The arrays must have this combiner's dtypes and hold the rows, and nothing else may use those that are written.
    pub unsafe fn rows(&self, arrays: Arrays, rows: &[Offsets], len: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.rows)(self.isa, arrays, rows, len) }
    }

    /// Combines the elements of a plane, in order.
    ///
    /// # Safety
    /// As for [`Combiner::rows`], and the plane's index must hold an element for each.
    pub unsafe fn plane(&self, arrays: Arrays, plane: &Plane) {
        // SAFETY: the caller's promise.
        unsafe { (self.plane)(arrays, plane) }
    }
}

/// The first `blocks` blocks of each row.
#[inline(always)]
unsafe fn combine_blocks<A: Copy, T: Widen<A>, F: Operator<A>>(arrays: Arrays, rows: &[Offsets], blocks: usize) {
    if blocks == 0 {
        return;
    }
    let (to, from, ahead) = (arrays.to.cast::<A>(), arrays.from.cast::<T>(), BLOCKS_AHEAD.div_ceil(blocks));
    for (number, row) in rows.iter().enumerate() {
        let later = rows.get(number + ahead).unwrap_or(row);
        for at in (0..blocks).map(|block| block * BLOCK) {
            for line in (0..BLOCK).step_by(64 / size_of::<A>()) {
                prefetch_near(to.wrapping_add(later.to + at + line).cast());
                prefetch_near(from.wrapping_add(later.from + at + line).cast());
            }
            // SAFETY: the caller's promise.
            unsafe { combine_array::<A, T, F, BLOCK>(to.add(row.to + at), from.add(row.from + at)) };
        }
    }
}

/// What follows the whole blocks of each row, in one pass for each power of two that it is made of.
#[inline(never)]
unsafe fn combine_tails<A: Copy, T: Widen<A>, F: Operator<A>>(arrays: Arrays, rows: &[Offsets], len: usize) {
    #[inline(always)]
    unsafe fn pass<A: Copy, T: Widen<A>, F: Operator<A>, const N: usize>(arrays: Arrays, rows: &[Offsets], len: usize) {
        let (to, from, at) = (arrays.to.cast::<A>(), arrays.from.cast::<T>(), len - len % (2 * N));
        for row in if len & N == 0 { &[] } else { rows } {
            // SAFETY: the caller's promise.
            unsafe { combine_array::<A, T, F, N>(to.add(row.to + at), from.add(row.from + at)) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        pass::<A, T, F, 8>(arrays, rows, len);
        pass::<A, T, F, 4>(arrays, rows, len);
        pass::<A, T, F, 2>(arrays, rows, len);
        pass::<A, T, F, 1>(arrays, rows, len);
    }
}

unsafe fn combine_plane<A: Copy, T: Widen<A>, F: Operator<A>>(arrays: Arrays, plane: &Plane) {
    let (to, from, [outer, inner]) = (arrays.to.cast::<A>(), arrays.from.cast::<T>(), plane.loops);
    let strides = plane.strides;
    for line in 0..outer.size {
        let (mut at, mut index) = (plane.start.moved(outer.steps, line), line * outer.index_step);
        for _ in 0..inner.size {
            // SAFETY: the caller's promise.
            unsafe {
                let place = at.moved(strides, *plane.index.add(index) as usize);
                combine_array::<A, T, F, 1>(to.add(place.to), from.add(place.from));
            }
            (at, index) = (at.moved(inner.steps, 1), index + inner.index_step);
        }
    }
}

/// Both arrays are read before either is written, so the compiler makes vectors of them.
#[inline(always)]
unsafe fn combine_array<A: Copy, T: Widen<A>, F: Operator<A>, const N: usize>(to: *mut A, from: *const T) {
    // SAFETY: the caller's promise.
    let (mut totals, values) = unsafe { (to.cast::<[A; N]>().read(), from.cast::<[T; N]>().read()) };
    for at in 0..N {
        totals[at] = F::combine(totals[at], values[at].widen());
    }
    // SAFETY: the caller's promise.
    unsafe { to.cast::<[A; N]>().write(totals) }
}

/// One [`Combine`], as a type.
trait Operator<A> {
    fn combine(total: A, value: A) -> A;
}

struct Replace;
struct Add;
struct Multiply;
struct Max;
struct Min;

macro_rules! operators {
    ($($operator:ident for $numbers:tt: |$total:pat_param, $value:ident| $body:expr;)*) => {
        $(operators!(@each $operator $numbers |$total, $value| $body);)*
    };
    (@each $operator:ident [$($number:ty),*] |$total:pat_param, $value:ident| $body:expr) => {$(
        impl Operator<$number> for $operator {
            #[inline(always)]
            fn combine($total: $number, $value: $number) -> $number {
                $body
            }
        }
    )*};
}

/// Testing for NaN apart leaves a choice that is one instruction, and not a branch that the processor cannot predict.
#[inline(always)]
fn unless_nan<T>(is_nan: bool, nan: T, chosen: T) -> T {
    std::hint::select_unpredictable(is_nan, nan, chosen)
}

operators! {
    Replace for [u8, u16, u32, u64]: |_, value| value;
    Add for [f32, f64]: |total, value| total + value;
    Multiply for [f32, f64]: |total, value| total * value;
    Max for [f32, f64]: |total, value| unless_nan(value.is_nan(), value, if value > total { value } else { total });
    Min for [f32, f64]: |total, value| unless_nan(value.is_nan(), value, if value < total { value } else { total });
    Add for [i64, i32, u8]: |total, value| total.wrapping_add(value);
    Multiply for [i64, i32, u8]: |total, value| total.wrapping_mul(value);
    Max for [i64, i32, u8]: |total, value| total.max(value);
    Min for [i64, i32, u8]: |total, value| total.min(value);
}
