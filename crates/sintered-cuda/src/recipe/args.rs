//! Kernel arguments, laid out as C lays them out, with placeholders for what is known only at launch.

use super::array::Ptr;

/// What is filled in at launch.
#[derive(Clone, Copy, Debug)]
pub enum Placeholder {
    Address(Ptr),
    /// The address of one element and eight zeros or, if it is on the host, null and its bytes.
    Scalar(Ptr),
    /// The address of the call's error flag, and the step to report a failure as. Without a step, the kernel gets a
    /// null address.
    ErrorFlag {
        step: Option<usize>,
    },
}

impl Placeholder {
    pub fn ptr_mut(&mut self) -> Option<&mut Ptr> {
        match self {
            Self::Address(ptr) | Self::Scalar(ptr) => Some(ptr),
            Self::ErrorFlag { .. } => None,
        }
    }
}

/// The fields of a struct, or the parameters of a kernel.
#[derive(Clone, Debug, Default)]
pub struct Args {
    pub bytes: Vec<u8>,
    /// Each with its offset in `bytes`.
    pub placeholders: Vec<(usize, Placeholder)>,
    alignment: usize,
}

/// A Rust value with a counterpart in CUDA C.
///
/// | Rust | C |
/// |---|---|
/// | `Ptr`, `Option<Ptr>` | any pointer |
/// | `usize`, `i64`, `u64` | `i64`, `u64` |
/// | `i32`, `u32`, `bool` | `i32`, `u32` |
/// | `f32`, `f64`, [`ErrorFlag`], [`Divisor`], [`Scalar`] | their namesakes |
/// | arrays, [`Args`] | arrays and structs |
pub trait Arg {
    /// Appends itself, and gives the offset of its first byte.
    fn append(self, args: &mut Args) -> usize;
}

impl Args {
    /// Appends a field.
    #[must_use]
    pub fn with(mut self, field: impl Arg) -> Self {
        field.append(&mut self);
        self
    }

    /// As [`Args::with`], in place.
    pub fn push(&mut self, field: impl Arg) {
        field.append(self);
    }

    fn raw(&mut self, bytes: &[u8], alignment: usize) -> usize {
        let start = self.bytes.len().next_multiple_of(alignment);
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(bytes);
        self.alignment = self.alignment.max(alignment);
        start
    }

    fn placeholder(&mut self, placeholder: Placeholder, words: usize) -> usize {
        let start = self.raw(&[0; 16][..8 * words], 8);
        self.placeholders.push((start, placeholder));
        start
    }
}

macro_rules! plain {
    ($($rust:ty => $c:ty),*) => {$(
        impl Arg for $rust {
            fn append(self, args: &mut Args) -> usize {
                args.raw(&(self as $c).to_ne_bytes(), size_of::<$c>())
            }
        }
    )*};
}

plain!(usize => u64, i64 => i64, u64 => u64, i32 => i32, u32 => u32, bool => u32, f32 => f32, f64 => f64);

impl Arg for Ptr {
    fn append(self, args: &mut Args) -> usize {
        args.placeholder(Placeholder::Address(self), 1)
    }
}

impl Arg for Option<Ptr> {
    fn append(self, args: &mut Args) -> usize {
        self.unwrap_or(Ptr::NULL).append(args)
    }
}

impl Arg for Args {
    fn append(mut self, args: &mut Args) -> usize {
        let alignment = self.alignment.max(1);
        self.raw(&[], alignment);
        let start = args.raw(&self.bytes, alignment);
        args.placeholders.extend(self.placeholders.iter().map(|&(offset, placeholder)| (start + offset, placeholder)));
        start
    }
}

impl<T: Arg, const N: usize> Arg for [T; N] {
    fn append(self, args: &mut Args) -> usize {
        self.into_iter().fold(Args::default(), Args::with).append(args)
    }
}

/// Lets a kernel ask whether the call has failed. A kernel that can fail itself gets this from `Recipe::may_fail`.
#[derive(Clone, Copy)]
pub struct ErrorFlag;

impl Arg for ErrorFlag {
    fn append(self, args: &mut Args) -> usize {
        args.placeholder(Placeholder::ErrorFlag { step: Some(0) }, 2)
    }
}

/// One element, which an eager op can take straight from the host.
#[derive(Clone, Copy)]
pub struct Scalar(pub Ptr);

impl Arg for Scalar {
    fn append(self, args: &mut Args) -> usize {
        args.placeholder(Placeholder::Scalar(self.0), 2)
    }
}

/// A size of at most 2³¹ that a kernel divides by, with a multiplication and a shift (Granlund and Montgomery, 1994,
/// "Division by Invariant Integers using Multiplication"). 0 counts as 1.
#[derive(Clone, Copy)]
pub struct Divisor(pub usize);

impl Divisor {
    /// The size, and `m` and `s` such that `x / size = (x·m / 2³² + x) >> s` for every `x` below 2³¹.
    fn words(self) -> [u32; 3] {
        let size = self.0.max(1) as u64;
        assert!(size <= 1 << 31, "{size} is too large for a 32-bit division");
        let shift = size.next_power_of_two().trailing_zeros();
        let excess = (1 << shift) - size;
        let multiplier = (excess << 32) / size + 1;
        [size as u32, multiplier as u32, shift]
    }
}

impl Arg for Divisor {
    fn append(self, args: &mut Args) -> usize {
        self.words().append(args)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_gives_exact_quotients_up_to_its_limit() {
        let mut rng = fastrand::Rng::with_seed(0);
        let top = (1u32 << 31) - 1;
        let sizes: Vec<u32> = (0..2000).map(|_| rng.u32(1..=top) >> rng.u32(0..31)).collect();
        for size in sizes.into_iter().chain([1, 2, 3, top, top + 1]).filter(|&size| size > 0) {
            let [_, magic, shift] = Divisor(size as usize).words();
            for x in [0, size - 1, size.min(top), top / size * size, (top / size * size).saturating_sub(1), top] {
                let high = ((u64::from(x) * u64::from(magic)) >> 32) as u32;
                assert_eq!((high + x) >> shift, x / size, "{x} / {size}");
            }
        }
    }
}
