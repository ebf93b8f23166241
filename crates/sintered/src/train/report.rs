//! `report.html`: one page that needs no other file and runs no script. Every name reaches it through [`Text`].

use std::fmt::{self, Display, Formatter, Write};

use sintered_core::internal::sorting;

use super::ConfusionMatrix;
use super::plot::{COLOURS, embedded_chart};
use super::scores::four_digits;
use super::series::Series;

pub(super) const REFRESH_SECONDS: u64 = 5;
/// With more classes than this, the commonest mistakes are listed in place of the matrix.
const MAX_CLASSES: usize = 40;

pub(super) struct Report {
    title: String,
    step: u64,
    series: Vec<Series>,
    pub confusion: Option<ConfusionMatrix>,
    pub summary: Option<String>,
    /// `None` while the run goes on.
    pub ending: Option<String>,
}

impl Report {
    pub fn new(title: String) -> Self {
        Self { title, step: 0, series: Vec::new(), confusion: None, summary: None, ending: None }
    }

    pub fn push(&mut self, step: u64, name: &str, value: f64) {
        self.step = step;
        let index = self.series.iter().position(|series| series.name == name).unwrap_or_else(|| {
            self.series.push(Series::new(name));
            self.series.len() - 1
        });
        self.series[index].push(step as f64, value);
    }

    /// The lines of each chart: a score and, if there is one, the validation score of the same name.
    fn charts(&self) -> Vec<Vec<&Series>> {
        let named = |name: &str| self.series.iter().find(|series| series.name == name);
        let mut charts = Vec::new();
        for series in &self.series {
            let is_on_another_chart = series.name.strip_prefix("val_").and_then(named).is_some();
            if !is_on_another_chart {
                let mut lines = vec![series];
                lines.extend(named(&format!("val_{}", series.name)));
                charts.push(lines);
            }
        }
        charts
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
        for lines in self.charts() {
            f.write_str("<figure><figcaption>")?;
            for (line, [r, g, b]) in lines.iter().zip(COLOURS) {
                write!(
                    f,
                    "<span style=\"color:rgb({r},{g},{b})\">{} {}</span>",
                    Text(&line.name),
                    four_digits(line.last)
                )?;
            }
            writeln!(f, "</figcaption>\n{}</figure>", embedded_chart(&lines).unwrap_or_default())?;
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

fn write_matrix(f: &mut Formatter<'_>, matrix: &ConfusionMatrix) -> fmt::Result {
    f.write_str("<caption>A row for each true class, and a column for each predicted one</caption>\n<tr><td></td>")?;
    matrix.labels.iter().try_for_each(|label| write!(f, "<th scope=\"col\">{}</th>", Text(label)))?;
    writeln!(f, "<th scope=\"col\">precision</th><th scope=\"col\">recall</th></tr>")?;
    for (actual, label) in matrix.labels.iter().enumerate() {
        write!(f, "<tr><th scope=\"row\">{}</th>", Text(label))?;
        for predicted in 0..matrix.labels.len() {
            let count = matrix.count(actual, predicted);
            let [r, g, b] = COLOURS[usize::from(actual != predicted)];
            let share = count as f64 / matrix.actual(actual).max(1) as f64;
            write!(f, "<td style=\"background:rgba({r},{g},{b},{:.2})\">{count}</td>", 0.5 * share.sqrt())?;
        }
        writeln!(f, "<td>{:.3}</td><td>{:.3}</td></tr>", matrix.precision(actual), matrix.recall(actual))?;
    }
    Ok(())
}

fn write_mistakes(f: &mut Formatter<'_>, matrix: &ConfusionMatrix) -> fmt::Result {
    let classes = matrix.labels.len();
    // A cell's index is `actual * classes + predicted`.
    let is_mistake = |&cell: &usize| matrix.counts[cell] > 0 && cell / classes != cell % classes;
    let mut mistakes: Vec<_> = (0..matrix.counts.len()).filter(is_mistake).collect();
    sorting::sort_by(&mut mistakes, |&a, &b| matrix.counts[b].cmp(&matrix.counts[a]));
    writeln!(f, "<caption>The commonest mistakes among {classes} classes</caption>")?;
    writeln!(f, "<tr><th>true class</th><th>predicted</th><th>items</th></tr>")?;
    mistakes.into_iter().take(MAX_CLASSES).try_for_each(|cell| {
        let [actual, predicted] = [cell / classes, cell % classes].map(|class| Text(&matrix.labels[class]));
        let count = matrix.counts[cell];
        writeln!(f, "<tr><td>{actual}</td><td>{predicted}</td><td>{count}</td></tr>")
    })
}

/// Displays its text with HTML's special characters escaped.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}
