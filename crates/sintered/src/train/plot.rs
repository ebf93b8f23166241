//! Line charts as SVG, for the HTML report and for a file of their own.

use std::fmt::{self, Display, Formatter};

use super::series::Series;

/// The red, green and blue of a chart's first line, which is for training, and of its second, for validation.
pub(super) const COLOURS: [[u8; 3]; 2] = [[8, 81, 156], [194, 82, 0]];
/// The points of a line are marked if it has no more than this.
const MAX_MARKED: usize = 40;
/// The room around the grid, in pixels. The labels of the ticks are on the left and below.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 25.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 46.0;

/// A chart of one or two scores against the step, for the report. It holds no text of the user's. `None` if there is
/// nothing that can be drawn.
pub(super) fn embedded_chart(lines: &[&Series]) -> Option<String> {
    let (_, last_step) = extent(lines, |(x, _)| x)?;
    let x = Axis { low: 0.0, high: last_step.max(5.0) };
    let chart =
        Chart { lines, x, y: value_axis(lines)?, x_label: "step", width: 520.0, height: 280.0, stands_alone: false };
    Some(chart.to_string())
}

/// An SVG file's chart of the training loss and the validation loss, which are given as pairs of `x` and the loss.
/// `None` if there is nothing that can be drawn.
pub fn plot_losses(x_label: &'static str, training: &[(f64, f64)], validation: &[(f64, f64)]) -> Option<String> {
    let x = Axis { low: training.first()?.0.ceil() - 1.0, high: training.last()?.0 };
    // The first losses are far above the rest, and would flatten them.
    let first_shown = x.low + (x.high - x.low) / 50.0;
    let series = |name: &str, points: &[(f64, f64)]| {
        let mut series = Series::new(name);
        points.iter().filter(|(x, _)| *x >= first_shown).for_each(|&(x, loss)| series.push(x, loss));
        series
    };
    let lines = [&series("training loss", training), &series("validation loss", validation)];
    let lines = if validation.is_empty() { &lines[..1] } else { &lines[..] };
    Some(
        Chart { lines, x, y: value_axis(lines)?, x_label, width: 800.0, height: 480.0, stands_alone: true }.to_string(),
    )
}

/// The least and the greatest of one coordinate, over all points.
fn extent(lines: &[&Series], coordinate: fn((f64, f64)) -> f64) -> Option<(f64, f64)> {
    let (mut least, mut greatest) = (f64::INFINITY, f64::NEG_INFINITY);
    for line in lines {
        for value in line.points().map(coordinate) {
            (least, greatest) = (least.min(value), greatest.max(value));
        }
    }
    (least <= greatest).then_some((least, greatest))
}

/// An axis with a little room around the lines' values. `None` if they are too far apart for a float to span.
fn value_axis(lines: &[&Series]) -> Option<Axis> {
    let (least, greatest) = extent(lines, |(_, value)| value)?;
    let magnitude = least.abs().max(greatest.abs());
    let margin = if magnitude < 1e-300 { 0.01 } else { (0.05 * (greatest - least)).max(0.002 * magnitude) };
    let axis = Axis { low: least - margin, high: greatest + margin };
    (axis.high - axis.low).is_finite().then_some(axis)
}

#[derive(Clone, Copy)]
struct Axis {
    low: f64,
    high: f64,
}

impl Axis {
    /// Where `value` is, from 0 at the low end to 1 at the high end.
    fn fraction(self, value: f64) -> f64 {
        (value - self.low) / (self.high - self.low)
    }

    /// Up to seven round values, whose spacing is 1, 2 or 5 times a power of ten (Heckbert, 1990, "Nice Numbers for
    /// Graph Labels").
    fn ticks(self) -> impl Iterator<Item = f64> {
        let least_spacing = (self.high - self.low) / 6.0;
        let power = 10f64.powf(least_spacing.log10().floor());
        let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least_spacing).unwrap_or(10.0);
        let spacing = factor * power;
        let first = (self.low / spacing).ceil();
        (0..7).map(move |index| (first + f64::from(index)) * spacing).filter(move |&tick| tick <= self.high)
    }
}

/// A tick's label, to five digits.
fn tick_label(value: f64) -> String {
    let value: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    if value == 0.0 || (1e-3..1e7).contains(&value.abs()) { value.to_string() } else { format!("{value:e}") }
}

/// Displays as an `<svg>` element.
struct Chart<'a> {
    lines: &'a [&'a Series],
    x: Axis,
    y: Axis,
    x_label: &'static str,
    width: f64,
    height: f64,
    /// A chart in a file of its own has a background and a legend. In the report, the page provides both.
    stands_alone: bool,
}

impl Chart<'_> {
    fn pixel_x(&self, x: f64) -> f64 {
        LEFT + self.x.fraction(x) * (self.width - LEFT - RIGHT)
    }

    fn pixel_y(&self, y: f64) -> f64 {
        self.height - BOTTOM - self.y.fraction(y) * (self.height - TOP - BOTTOM)
    }

    fn write_axes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (right, bottom) = (self.width - RIGHT, self.height - BOTTOM);
        for tick in self.x.ticks() {
            let x = self.pixel_x(tick);
            writeln!(f, r##"<path d="M{x:.1} {TOP}V{bottom}" stroke="#ebebeb"/>"##)?;
            writeln!(f, r#"<text x="{x:.1}" y="{}" text-anchor="middle">{}</text>"#, bottom + 18.0, tick_label(tick))?;
        }
        for tick in self.y.ticks() {
            let y = self.pixel_y(tick);
            writeln!(f, r##"<path d="M{LEFT} {y:.1}H{right}" stroke="#ebebeb"/>"##)?;
            writeln!(f, r#"<text x="{}" y="{y:.1}" dy="4" text-anchor="end">{}</text>"#, LEFT - 6.0, tick_label(tick))?;
        }
        writeln!(f, r#"<path d="M{LEFT} {TOP}V{bottom}H{right}" fill="none" stroke="black"/>"#)?;
        let middle = (LEFT + right) / 2.0;
        writeln!(f, r#"<text x="{middle}" y="{}" text-anchor="middle">{}</text>"#, bottom + 38.0, self.x_label)
    }

    fn write_line(&self, f: &mut Formatter<'_>, line: &Series, colour: &str) -> fmt::Result {
        write!(f, r#"<polyline fill="none" stroke="{colour}" stroke-width="2" points=""#)?;
        for (x, y) in line.points() {
            write!(f, "{:.1},{:.1} ", self.pixel_x(x), self.pixel_y(y))?;
        }
        writeln!(f, r#""/>"#)?;
        if line.points().len() <= MAX_MARKED {
            for (x, y) in line.points() {
                writeln!(
                    f,
                    r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#,
                    self.pixel_x(x),
                    self.pixel_y(y)
                )?;
            }
        }
        Ok(())
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { width, height, .. } = self;
        write!(f, r#"<svg width="{width}" height="{height}" viewBox="0 0 {width} {height}" "#)?;
        writeln!(f, r#"xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="13">"#)?;
        if self.stands_alone {
            writeln!(f, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
        }
        self.write_axes(f)?;
        for (index, (line, [red, green, blue])) in self.lines.iter().zip(COLOURS).enumerate() {
            let colour = format!("rgb({red},{green},{blue})");
            self.write_line(f, line, &colour)?;
            if self.stands_alone {
                let (x, y) = (width - RIGHT, TOP + 20.0 * (index + 1) as f64);
                writeln!(f, r#"<text x="{x}" y="{y}" text-anchor="end" fill="{colour}">{}</text>"#, line.name)?;
            }
        }
        writeln!(f, "</svg>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_within_the_axis() {
        let labels = |low, high| Axis { low, high }.ticks().map(tick_label).collect::<Vec<_>>().join(" ");
        assert_eq!(labels(0.0, 5.0), "0 1 2 3 4 5");
        assert_eq!(labels(0.0, 2400.0), "0 500 1000 1500 2000");
        assert_eq!(labels(-0.13, 0.31), "-0.1 0 0.1 0.2 0.3");
        assert_eq!(labels(0.9e-20, 1.9e-20), "1e-20 1.2e-20 1.4e-20 1.6e-20 1.8e-20");
    }

    #[test]
    fn a_chart_of_any_values_has_only_finite_coordinates() {
        let edges = [0.0, 1.0, 1.0 + f64::EPSILON, -3e38, 5e-324, 1e-299, f64::MAX, f64::MIN, f64::NAN];
        for (first, second) in edges.into_iter().flat_map(|first| edges.map(|second| (first, second))) {
            let svg = plot_losses("x", &[(1.0, first), (2.0, second)], &[]);
            let is_moderate = first.abs() < 1e300 && second.abs() < 1e300;
            assert!(svg.is_some() || !is_moderate, "{first} and {second}");
            assert!(svg.is_none_or(|svg| !svg.contains("NaN") && !svg.contains("inf")), "{first} and {second}");
        }
    }

    #[test]
    fn a_line_spans_the_grid_with_higher_values_above() {
        let svg = plot_losses("x", &[(0.5, 2.0), (1.0, 1.0)], &[(1.0, 1.5)]).unwrap();
        assert!(
            svg.contains(r#"points="422.5,29.3 775.0,414.7 ""#) && svg.contains(r#"points="775.0,222.0 ""#),
            "{svg}"
        );
    }
}
