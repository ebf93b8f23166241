//! The values that one score has had over a run of any length, in bounded memory.

/// When a series has this many points, each pair of neighbours is merged.
const MAX_POINTS: usize = 1024;

pub(super) struct Series {
    pub name: String,
    pub last: f64,
    points: Vec<Point>,
    /// How many values a full point stands for.
    values_per_point: f64,
}

/// Stands for the mean of some consecutive values.
#[derive(Clone, Copy)]
struct Point {
    sum_of_x: f64,
    sum_of_values: f64,
    count: f64,
}

impl Point {
    fn merge(self, other: Self) -> Self {
        Self {
            sum_of_x: self.sum_of_x + other.sum_of_x,
            sum_of_values: self.sum_of_values + other.sum_of_values,
            count: self.count + other.count,
        }
    }
}

impl Series {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), last: f64::NAN, points: Vec::new(), values_per_point: 1.0 }
    }

    /// Adds the value at `x`, which is usually a step. One that is not finite cannot be drawn, and is only the `last`.
    pub fn push(&mut self, x: f64, value: f64) {
        self.last = value;
        if !value.is_finite() {
            return;
        }
        let is_full = self.points.get(MAX_POINTS - 1).is_some_and(|last| last.count == self.values_per_point);
        if is_full {
            self.points = self.points.chunks(2).map(|pair| pair[0].merge(pair[1])).collect();
            self.values_per_point *= 2.0;
        }
        let new = Point { sum_of_x: x, sum_of_values: value, count: 1.0 };
        match self.points.last_mut() {
            Some(last) if last.count < self.values_per_point => *last = last.merge(new),
            _ => self.points.push(new),
        }
    }

    /// The mean `x` and the mean value of each point.
    pub fn points(&self) -> impl ExactSizeIterator<Item = (f64, f64)> + Clone {
        self.points.iter().map(|point| (point.sum_of_x / point.count, point.sum_of_values / point.count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_keeps_its_shape_in_few_points() {
        let mut series = Series::new("line");
        (0..100_000).for_each(|step| series.push(step.into(), 2.0 * f64::from(step)));
        series.push(100_000.0, f64::NAN);
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&series.points().len()));
        assert!(series.points().all(|(step, value)| value == 2.0 * step));
        assert!(series.points().last().unwrap().0 > 99_800.0 && series.last.is_nan());
    }
}
