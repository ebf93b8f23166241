//! What the run shows: its progress, and a plot of the loss.

use std::error::Error;
use std::fs;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use plotters::prelude::*;

/// Without a terminal there is no bar, so a line is printed after this many steps.
const STEPS_A_LINE: usize = 100;

/// Collects the losses, and shows a bar and a line for each epoch.
pub struct Progress {
    bar: ProgressBar,
    epochs: usize,
    steps_an_epoch: usize,
    losses: Vec<f64>,
}

impl Progress {
    pub fn new(epochs: usize, steps_an_epoch: usize) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left").expect("a valid template");
        let bar = ProgressBar::new(epochs.saturating_mul(steps_an_epoch) as u64).with_style(style);
        Self { bar, epochs, steps_an_epoch, losses: Vec::new() }
    }

    pub fn record(&mut self, loss: f64) {
        let (epochs, steps) = (self.epochs, self.steps_an_epoch);
        let (epoch, step) = (self.losses.len() / steps + 1, self.losses.len() % steps + 1);
        self.losses.push(loss);
        self.bar.set_message(format!("loss {loss:.4}"));
        self.bar.inc(1);
        if step == steps || (self.bar.is_hidden() && step.is_multiple_of(STEPS_A_LINE)) {
            let (loss, seconds) = (recent_mean(&self.losses, step), self.bar.elapsed().as_secs_f64());
            self.bar
                .suspend(|| println!("epoch {epoch}/{epochs}  step {step}/{steps}  loss {loss:.4}  {seconds:.1} s"));
        }
    }

    /// Removes the bar, and returns the loss of each step.
    pub fn finish(self) -> Vec<f64> {
        self.bar.finish_and_clear();
        self.losses
    }
}

/// The mean of the last `count` values, or of all if there are fewer.
fn recent_mean(values: &[f64], count: usize) -> f64 {
    let recent = &values[values.len().saturating_sub(count)..];
    recent.iter().sum::<f64>() / recent.len() as f64
}

/// Draws the loss of each step, and its moving average.
pub fn plot(losses: &[f64], path: &Path) -> Result<(), Box<dyn Error>> {
    const WINDOW: usize = 20;
    let smooth: Vec<_> = (1..=losses.len()).map(|step| recent_mean(&losses[..step], WINDOW)).collect();
    let top = losses.iter().copied().filter(|loss| loss.is_finite()).fold(0.1, f64::max);

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
        page.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&page)
            .caption("Training loss", ("sans-serif", 24))
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(55)
            .build_cartesian_2d(0..losses.len(), 0.0..1.05 * top)?;
        let font = ("sans-serif", 16);
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(font)
            .x_desc("step")
            .y_desc("cross-entropy")
            .draw()?;
        let lines = [
            ("each step".to_owned(), losses, RGBColor(158, 202, 225).stroke_width(1)),
            (format!("mean of the last {WINDOW}"), &smooth, RGBColor(8, 81, 156).stroke_width(2)),
        ];
        for (label, values, style) in lines {
            let points = (1..).zip(values.iter().copied()).filter(|(_, loss)| loss.is_finite());
            let line = chart.draw_series(LineSeries::new(points, style))?;
            line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let corner = SeriesLabelPosition::UpperRight;
        chart.configure_series_labels().position(corner).label_font(font).background_style(WHITE).draw()?;
        page.present()?;
    }

    // Renamed into place, so that a failed write leaves an earlier plot whole.
    let draft = path.with_extension("svg.part");
    let written = fs::write(&draft, svg).and_then(|()| fs::rename(&draft, path));
    written.map_err(|cause| format!("{}: {cause}", path.display()).into())
}
