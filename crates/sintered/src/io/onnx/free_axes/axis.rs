//! A free axis, and the sizes of it that are worth tracing.

use std::fmt;

use sintered_core::internal::sorting;

use super::size_expr::gcd;

/// Below this size, a sweep takes three more sizes between each power of two and the next.
const QUARTER_STEPS_BELOW: usize = 8192;
/// Below this size, a sweep takes every multiple of a power of ten up to the next one, such as 100, 200 and so on to
/// 900.
const ALL_DIGITS_BELOW: usize = 1000;

/// The sizes from `least` to `most`, both included.
#[derive(Clone, Copy)]
pub(in crate::io::onnx) struct SizeRange {
    pub least: usize,
    pub most: usize,
}

impl SizeRange {
    pub fn contains(self, size: usize) -> bool {
        self.least <= size && size <= self.most
    }

    pub fn contains_all(self, sizes: &[usize]) -> bool {
        sizes.iter().all(|&size| self.contains(size))
    }

    pub fn clamp(self, size: usize) -> usize {
        size.clamp(self.least, self.most)
    }

    pub fn without_zero(self) -> Self {
        Self { least: self.least.max(1), ..self }
    }
}

impl fmt::Display for SizeRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..={}", self.least, self.most)
    }
}

/// An axis whose size is chosen when the model runs. ONNX calls it a dynamic axis.
pub(in crate::io::onnx) struct FreeAxis {
    pub name: String,
    /// The first input that has it, and its position in that input's shape. The model reads its size there.
    pub input: usize,
    pub axis_of_input: usize,
    pub example_size: usize,
    /// The sizes that are traced first. The function must take them.
    pub first_sizes: [usize; 3],
    /// The sizes for which the model is to be right.
    pub wanted: SizeRange,
}

impl FreeAxis {
    /// The distance between the sizes that the function is expected to take, such as the width of a patch.
    pub fn step(&self) -> usize {
        let [a, b, c] = self.first_sizes;
        gcd(a.abs_diff(b) as i128, a.abs_diff(c) as i128) as usize
    }

    /// The least size from `size` on that is a whole number of steps from the first sizes.
    pub fn round_up_to_step(&self, size: usize) -> usize {
        let step = self.step();
        size + (self.first_sizes[0] % step + step - size % step) % step
    }

    /// The sizes of a sweep, in rising order: all up to `every_size_up_to`, and then those that programs tend to name,
    /// with their neighbours.
    pub fn sweep_sizes(&self, every_size_up_to: usize) -> Vec<usize> {
        let range = self.wanted.without_zero();
        let mut sizes = Vec::new();
        let mut add = |candidates: &[usize]| {
            for &candidate in candidates {
                for &size in &[candidate, self.round_up_to_step(candidate)] {
                    if range.contains(size) {
                        sizes.push(size);
                    }
                }
            }
        };
        add(&[range.least, range.least + 1, self.example_size, self.example_size + 1, range.most]);
        for size in 1..=every_size_up_to {
            add(&[size]);
        }
        for exponent in 0..=range.most.ilog2() {
            let power = 1 << exponent;
            add(&[power - 1, power, power + 1]);
            if power < QUARTER_STEPS_BELOW {
                let quarter = power / 4;
                add(&[power + quarter, power + 2 * quarter, power + 3 * quarter]);
            }
        }
        for exponent in 0..=range.most.ilog10() {
            let power = 10usize.pow(exponent);
            let last_digit = if power < ALL_DIGITS_BELOW { 9 } else { 1 };
            for digit in 1..=last_digit {
                add(&[digit * power]);
            }
        }
        sort_and_dedup(&mut sizes);
        sizes
    }
}

pub(super) fn sort_and_dedup(sizes: &mut Vec<usize>) {
    sorting::sort_by(sizes, usize::cmp);
    sizes.dedup();
}

/// A point as errors show it: `(batch = 2, length = 16)`.
pub(super) fn describe_point(axes: &[FreeAxis], point: &[usize]) -> String {
    let mut sizes = Vec::new();
    for (index, size) in point.iter().enumerate() {
        sizes.push(format!("{} = {size}", axes[index].name));
    }
    format!("({})", sizes.join(", "))
}
