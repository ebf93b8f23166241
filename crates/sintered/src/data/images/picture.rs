//! One image as planes of floats on the host, and the loops that cut, mirror and resample it.
//!
//! These are plain loops and not tensor ops: each image has its own random window, and a loader's workers should not
//! compete with the training step for the thread pool.

/// How a resize weighs the pixels near a point.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum ResizeFilter {
    #[default]
    Bilinear,
    Bicubic,
}

impl ResizeFilter {
    fn radius(self) -> f64 {
        if matches!(self, Self::Bilinear) { 1.0 } else { 2.0 }
    }

    /// A triangle, or the cubic with `a = -0.5` that Pillow uses (Keys, 1981, "Cubic convolution interpolation for
    /// digital image processing").
    fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (_, x) if x >= self.radius() => 0.0,
            (Self::Bilinear, x) => 1.0 - x,
            (Self::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
        }
    }

    /// What each of `new_len` pixels reads of a line of `old_len`. When an image shrinks the filter widens, so that no
    /// pixel is passed over. `convert` gives each weight the type that the caller sums in.
    fn taps<W>(self, old_len: usize, new_len: usize, convert: fn(f64) -> W) -> Vec<Taps<W>> {
        let scale = old_len as f64 / new_len as f64;
        let stretch = scale.max(1.0);
        let radius = stretch * self.radius();
        let mut all = Vec::with_capacity(new_len);
        for new_pixel in 0..new_len {
            let centre = (new_pixel as f64 + 0.5) * scale;
            let pixels = (centre - radius + 0.5) as usize..old_len.min((centre + radius + 0.5) as usize);
            let weight_of = |pixel: usize| self.weight((pixel as f64 + 0.5 - centre) / stretch);
            let total: f64 = pixels.clone().map(weight_of).sum();
            let first = pixels.start;
            all.push(Taps { first, weights: pixels.map(|pixel| convert(weight_of(pixel) / total)).collect() });
        }
        all
    }
}

/// The old pixels that make up one new pixel: the first of them, and the weight of each.
struct Taps<W> {
    first: usize,
    weights: Vec<W>,
}

/// An image as `[channels, height, width]`. No size is 0.
pub(super) struct Picture {
    pub channels: usize,
    /// The height and the width.
    pub size: [usize; 2],
    pub values: Vec<f32>,
}

impl Picture {
    pub fn planes_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_exact_mut(self.size[0] * self.size[1])
    }

    fn blank(&self, size: [usize; 2]) -> Self {
        Self { channels: self.channels, size, values: vec![0.0; self.channels * size[0] * size[1]] }
    }

    /// The part of this size whose corner is at `[top, left]`. What lies outside the picture is 0.
    pub fn window(&self, [top, left]: [isize; 2], size: [usize; 2]) -> Self {
        let [height, width] = self.size;
        let mut window = self.blank(size);
        let (old_left, new_left) = (left.max(0) as usize, (-left).max(0) as usize);
        let shared_columns = width.saturating_sub(old_left).min(size[1].saturating_sub(new_left));
        if shared_columns == 0 {
            return window;
        }
        for (old, new) in self.values.chunks_exact(height * width).zip(window.planes_mut()) {
            for (row, y) in new.chunks_exact_mut(size[1]).zip(top..) {
                if (0..height as isize).contains(&y) {
                    let old_row = &old[y as usize * width..];
                    row[new_left..][..shared_columns].copy_from_slice(&old_row[old_left..][..shared_columns]);
                }
            }
        }
        window
    }

    pub fn mirror(&mut self) {
        self.values.chunks_exact_mut(self.size[1]).for_each(<[f32]>::reverse);
    }

    pub fn turn_upside_down(&mut self) {
        self.planes_mut().for_each(<[f32]>::reverse);
        self.mirror();
    }

    /// Resizes as Pillow does with bytes: across and then down, each time rounded to the 256 levels from 0 to 1.
    pub fn resize_in_levels(&self, size: [usize; 2], filter: ResizeFilter) -> Self {
        self.resize_rows_into_columns(size[1], filter).resize_rows_into_columns(size[0], filter)
    }

    /// Resizes the rows, and transposes the result. The sums are in Pillow's fixed point, so that they round its way.
    fn resize_rows_into_columns(&self, length: usize, filter: ResizeFilter) -> Self {
        const ONE: i64 = 1 << 22;
        let [height, width] = self.size;
        let mut resized = self.blank([length, height]);
        let taps = filter.taps(width, length, |weight| (weight * ONE as f64).round() as i64);
        let mut levels = vec![0; width];
        for (old, new) in self.values.chunks_exact(height * width).zip(resized.planes_mut()) {
            for (y, row) in old.chunks_exact(width).enumerate() {
                levels.iter_mut().zip(row).for_each(|(level, value)| *level = (value * 255.0 + 0.5) as i64);
                for (column, Taps { first, weights }) in new.chunks_exact_mut(height).zip(&taps) {
                    let sum: i64 = levels[*first..].iter().zip(weights).map(|(level, weight)| level * weight).sum();
                    column[y] = ((sum + ONE / 2) / ONE).clamp(0, 255) as f32 / 255.0;
                }
            }
        }
        resized
    }

    /// Resizes down the columns first, which adds up whole rows at a time, and then across each resulting row.
    pub fn resize(&self, size: [usize; 2], filter: ResizeFilter) -> Self {
        let [height, width] = self.size;
        let mut resized = self.blank(size);
        let down = filter.taps(height, size[0], |weight| weight as f32);
        let across = filter.taps(width, size[1], |weight| weight as f32);
        let mut line = vec![0.0; width];
        for (old, new) in self.values.chunks_exact(height * width).zip(resized.planes_mut()) {
            for (row, Taps { first, weights }) in new.chunks_exact_mut(size[1]).zip(&down) {
                line.fill(0.0);
                for (source, weight) in old[first * width..].chunks_exact(width).zip(weights) {
                    line.iter_mut().zip(source).for_each(|(sum, value)| *sum += value * weight);
                }
                for (value, Taps { first, weights }) in row.iter_mut().zip(&across) {
                    *value = line[*first..].iter().zip(weights).map(|(value, weight)| value * weight).sum();
                }
            }
        }
        resized
    }
}
