//! One image as planes of floats on the host, and the loops that cut, mirror and resample it.
//!
//! These are plain loops and not tensor ops: each image has its own random window, and a loader's workers should not
//! compete with the training step for the thread pool.

/// How a resize weighs the pixels near a place.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Filter {
    #[default]
    Bilinear,
    Bicubic,
}

impl Filter {
    fn radius(self) -> f64 {
        if matches!(self, Self::Bilinear) { 1.0 } else { 2.0 }
    }

    /// A triangle, or the cubic of Keys with `a = -0.5`, as in Pillow.
    fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (_, x) if x >= self.radius() => 0.0,
            (Self::Bilinear, x) => 1.0 - x,
            (Self::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
        }
    }

    /// For each of `new` places, the first of the `old` pixels that it reads, and their weights. When an image shrinks
    /// the filter widens, so that no pixel is passed over.
    fn taps<W>(self, old: usize, new: usize, convert: impl Fn(f64) -> W) -> Vec<(usize, Vec<W>)> {
        let scale = old as f64 / new as f64;
        let (stretch, reach) = (scale.max(1.0), scale.max(1.0) * self.radius());
        let taps = |place: usize| {
            let centre = (place as f64 + 0.5) * scale;
            let pixels = (centre - reach + 0.5) as usize..old.min((centre + reach + 0.5) as usize);
            let weights = || pixels.clone().map(|pixel| self.weight((pixel as f64 + 0.5 - centre) / stretch));
            let total: f64 = weights().sum();
            (pixels.start, weights().map(|weight| convert(weight / total)).collect())
        };
        (0..new).map(taps).collect()
    }
}

/// No size is 0.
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
        let ([height, width], mut window) = (self.size, self.blank(size));
        let (from, to) = (left.max(0) as usize, (-left).max(0) as usize);
        let count = width.saturating_sub(from).min(size[1].saturating_sub(to));
        for (old, new) in self.values.chunks_exact(height * width).zip(window.planes_mut()).filter(|_| count > 0) {
            for (row, y) in new.chunks_exact_mut(size[1]).zip(top..).filter(|(_, y)| (0..height as isize).contains(y)) {
                row[to..][..count].copy_from_slice(&old[y as usize * width + from..][..count]);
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

    /// As Pillow resizes bytes: across and then down, and each time rounded to the 256 levels from 0 to 1.
    pub fn resize_in_levels(&self, size: [usize; 2], filter: Filter) -> Self {
        self.resize_rows_into_columns(size[1], filter).resize_rows_into_columns(size[0], filter)
    }

    /// One pass of that, with its result transposed. The sums are in Pillow's fixed point, so that they round its way.
    fn resize_rows_into_columns(&self, length: usize, filter: Filter) -> Self {
        const ONE: i64 = 1 << 22;
        let ([height, width], mut resized) = (self.size, self.blank([length, self.size[0]]));
        let (taps, mut levels) =
            (filter.taps(width, length, |weight| (weight * ONE as f64).round() as i64), vec![0; width]);
        for (old, new) in self.values.chunks_exact(height * width).zip(resized.planes_mut()) {
            for (y, row) in old.chunks_exact(width).enumerate() {
                levels.iter_mut().zip(row).for_each(|(level, value)| *level = (value * 255.0 + 0.5) as i64);
                for (column, (first, weights)) in new.chunks_exact_mut(height).zip(&taps) {
                    let sum: i64 = levels[*first..].iter().zip(weights).map(|(level, weight)| level * weight).sum();
                    column[y] = ((sum + ONE / 2) / ONE).clamp(0, 255) as f32 / 255.0;
                }
            }
        }
        resized
    }

    /// Down first, where whole rows are added up, and then across what is left.
    pub fn resize(&self, size: [usize; 2], filter: Filter) -> Self {
        let ([height, width], mut resized) = (self.size, self.blank(size));
        let taps = |old, new| filter.taps(old, new, |weight| weight as f32);
        let (down, across, mut line) = (taps(height, size[0]), taps(width, size[1]), vec![0.0; width]);
        for (old, new) in self.values.chunks_exact(height * width).zip(resized.planes_mut()) {
            for (row, (first, weights)) in new.chunks_exact_mut(size[1]).zip(&down) {
                line.fill(0.0);
                for (source, weight) in old[first * width..].chunks_exact(width).zip(weights) {
                    line.iter_mut().zip(source).for_each(|(sum, value)| *sum += value * weight);
                }
                for (value, (first, weights)) in row.iter_mut().zip(&across) {
                    *value = line[*first..].iter().zip(weights).map(|(value, weight)| value * weight).sum();
                }
            }
        }
        resized
    }
}
