//! `report.html`: one page that needs no other file and runs no script. Every name reaches it through [`Text`].

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter, Write};

use plotters::prelude::*;

use super::ConfusionMatrix;
use super::curve::Curve;
use super::scores::shown;

pub(super) const REFRESH_SECONDS: u64 = 5;
/// With more classes than this, the commonest mistakes are listed in place of the matrix.
const MAX_CLASSES: usize = 40;
/// Points are marked on a curve that has no more than this.
const MAX_MARKED: usize = 40;
const COLOURS: [RGBColor; 2] = [RGBColor(8, 81, 156), RGBColor(194, 82, 0)];

pub(super) struct Report {
    title: String,
    step: u64,
    curves: Vec<Curve>,
    pub confusion: Option<ConfusionMatrix>,
    pub summary: Option<String>,
    /// `None` while the run goes on.
    pub ending: Option<String>,
}

impl Report {
    pub fn new(title: String) -> Self {
        Self { title, step: 0, curves: Vec::new(), confusion: None, summary: None, ending: None }
    }

    pub fn push(&mut self, step: u64, name: &str, value: f64) {
        self.step = step;
        let place = self.curves.iter().position(|curve| curve.name == name).unwrap_or_else(|| {
            self.curves.push(Curve::new(name));
            self.curves.len() - 1
        });
        self.curves[place].push(step, value);
    }

    /// Each score's curve, with that of its validation if there is one.
    fn charts(&self) -> impl Iterator<Item = Vec<&Curve>> {
        let named = |name: &str| self.curves.iter().find(|curve| curve.name == name);
        let leads = move |curve: &&Curve| curve.name.strip_prefix("val_").and_then(named).is_none();
        self.curves
            .iter()
            .filter(leads)
            .map(move |curve| [curve].into_iter().chain(named(&format!("val_{}", curve.name))).collect())
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let title = Text(&self.title);
        writeln!(f, "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>{title}</title>")?;
        writeln!(f, "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">")?;
        if self.ending.is_none() {
            writeln!(f, "<meta http-equiv=\"refresh\" content=\"{REFRESH_SECONDS}\">")?;
        }
        let state = self.ending.clone().unwrap_or_else(|| format!("running, at step {}", self.step));
        writeln!(f, "<style>\n{}</style>\n<h1>{title}</h1>\n<p>{}</p>", include_str!("report.css"), Text(&state))?;

        writeln!(f, "<div class=\"charts\">")?;
        for curves in self.charts() {
            f.write_str("<figure><figcaption>")?;
            for (curve, RGBColor(r, g, b)) in curves.iter().zip(COLOURS) {
                write!(f, "<span style=\"color:rgb({r},{g},{b})\">{} {}</span>", Text(&curve.name), shown(curve.last))?;
            }
            writeln!(f, "</figcaption>\n{}</figure>", chart(&curves).unwrap_or_default())?;
        }
        writeln!(f, "</div>")?;

        if let Some(matrix) = &self.confusion {
            writeln!(f, "<h2>Confusion matrix</h2>\n<div class=\"scroll\"><table>")?;
            if matrix.labels.len() <= MAX_CLASSES { write_matrix(f, matrix) } else { write_mistakes(f, matrix) }?;
            writeln!(f, "</table></div>")?;
        }
        self.summary.iter().try_for_each(|summary| writeln!(f, "<h2>Model</h2>\n<pre>{}</pre>", Text(summary)))
    }
}

/// The curves as SVG, which holds no text of the user's. `None` if there is nothing that can be drawn.
fn chart(curves: &[&Curve]) -> Option<String> {
    let points = || curves.iter().flat_map(|curve| curve.points());
    let last_step = points().map(|(step, _)| step).reduce(f64::max)?;
    // `plotters` never finishes its search for ticks on a very small or very large range, so it is given values near 1.
    let largest = points().map(|(_, value)| value.abs()).fold(0.0, f64::max);
    largest.is_finite().then_some(())?;
    let unit = if largest < 1e-300 { 1.0 } else { 10f64.powf(largest.log10().floor()) };
    let [low, high] =
        [f64::min, f64::max].map(|pick| points().map(|(_, value)| value / unit).reduce(pick).unwrap_or(0.0));
    let margin = (0.05 * (high - low)).max(0.01);

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (520, 280)).into_drawing_area();
        let mut chart = ChartBuilder::on(&page);
        let chart = chart.margin(10).margin_right(25).x_label_area_size(36).y_label_area_size(60);
        let mut chart = chart.build_cartesian_2d(0.0..last_step.max(5.0), low - margin..high + margin).ok()?;
        let tick = |value: &f64| {
            let value: f64 = format!("{value:.4e}").parse().unwrap_or(*value);
            if value == 0.0 || (1e-3..1e7).contains(&value.abs()) { value.to_string() } else { format!("{value:e}") }
        };
        let in_units = |value: &f64| tick(&if value.abs() < 1e-9 { 0.0 } else { value * unit });
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(6).y_labels(7).x_label_formatter(&tick).y_label_formatter(&in_units).x_desc("step");
        mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).label_style(("sans-serif", 16)).draw().ok()?;
        for (curve, colour) in curves.iter().zip(COLOURS) {
            let radius = if curve.points().len() <= MAX_MARKED { 3 } else { 0 };
            let line = LineSeries::new(
                curve.points().map(|(step, value)| (step, value / unit)),
                colour.filled().stroke_width(2),
            );
            chart.draw_series(line.point_size(radius)).ok()?;
        }
        page.present().ok()?;
    }
    Some(svg)
}

fn write_matrix(f: &mut Formatter<'_>, matrix: &ConfusionMatrix) -> fmt::Result {
    f.write_str("<caption>A row for each true class, and a column for each predicted one</caption>\n<tr><td></td>")?;
    matrix.labels.iter().try_for_each(|label| write!(f, "<th scope=\"col\">{}</th>", Text(label)))?;
    writeln!(f, "<th scope=\"col\">precision</th><th scope=\"col\">recall</th></tr>")?;
    for (actual, label) in matrix.labels.iter().enumerate() {
        write!(f, "<tr><th scope=\"row\">{}</th>", Text(label))?;
        for predicted in 0..matrix.labels.len() {
            let count = matrix.count(actual, predicted);
            let (RGBColor(r, g, b), share) =
                (COLOURS[usize::from(actual != predicted)], count as f64 / matrix.actual(actual).max(1) as f64);
            write!(f, "<td style=\"background:rgba({r},{g},{b},{:.2})\">{count}</td>", 0.5 * share.sqrt())?;
        }
        writeln!(f, "<td>{:.3}</td><td>{:.3}</td></tr>", matrix.precision(actual), matrix.recall(actual))?;
    }
    Ok(())
}

fn write_mistakes(f: &mut Formatter<'_>, matrix: &ConfusionMatrix) -> fmt::Result {
    let classes = matrix.labels.len();
    let cells = matrix.counts.iter().enumerate().map(|(cell, &count)| (Reverse(count), cell / classes, cell % classes));
    let mut mistakes: Vec<_> = cells.filter(|&(count, actual, predicted)| count.0 > 0 && actual != predicted).collect();
    sintered_core::internal::sorting::sort_by(&mut mistakes, Ord::cmp);
    writeln!(f, "<caption>The commonest mistakes among {classes} classes</caption>")?;
    writeln!(f, "<tr><th>true class</th><th>predicted</th><th>items</th></tr>")?;
    mistakes.into_iter().take(MAX_CLASSES).try_for_each(|(Reverse(count), actual, predicted)| {
        let [actual, predicted] = [actual, predicted].map(|class| Text(&matrix.labels[class]));
        writeln!(f, "<tr><td>{actual}</td><td>{predicted}</td><td>{count}</td></tr>")
    })
}

/// Shows as HTML that means this text and nothing else.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}
