//! Learns to predict one column of a CSV or TSV file from the others, and scores that on rows that were held out.
//!
//!     cargo run --release --example tabular -- FILE.csv [--target COLUMN]

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use sintered::data::{Csv, DecimalMark, Table};
use sintered::prelude::*;
use sintered::train::{Ending, MeanAbsoluteError};
use sintered::{Error, Result};

const WIDTH: usize = 64;
const MIN_ROWS: usize = 10;
/// A column of text with more values than this is taken to hold names or notes, not categories.
const MAX_CATEGORIES: usize = 200;
/// By default, a target of whole numbers with no more values than this holds classes.
const MAX_NUMBERED_CLASSES: usize = 20;

/// Trains a small network on a table. Columns of numbers are standardised, and columns of text are categories.
#[derive(Parser)]
#[command(name = "tabular")]
struct Args {
    /// A CSV or TSV file with a header
    file: PathBuf,
    /// The column to predict [default: the last]
    #[arg(long, value_name = "COLUMN")]
    target: Option<String>,
    /// The columns to predict it from [default: all others]
    #[arg(long, value_name = "A,B,..", value_delimiter = ',')]
    features: Vec<String>,
    /// What the target holds [default: classes if it is text or at most 20 whole numbers]
    #[arg(long)]
    task: Option<Task>,
    /// The most times to go through the rows; it stops sooner once the held-out loss no longer falls
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    epochs: u32,
    /// Fixes the held-out rows, the first weights and the order of the rows
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Where to write weights.safetensors, checkpoints, logs and report.html
    #[arg(long, value_name = "DIR", default_value = "runs/tabular")]
    out: PathBuf,
    /// Go on from the last checkpoint under --out, if there is one, instead of replacing it
    #[arg(long)]
    resume: bool,
    /// Where to run: cpu, cuda, cuda:N or best
    #[arg(long, default_value = "cpu")]
    device: Device,
    #[command(flatten)]
    dialect: Dialect,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Task {
    Classes,
    Numbers,
}

/// How to read the file. If the file is ambiguous, the error names the option that decides the matter.
#[derive(clap::Args)]
#[command(next_help_heading = "Reading the file")]
struct Dialect {
    /// The number for a cell that is empty or says NA
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true)]
    fill: Option<f64>,
    /// The label for a cell that is empty
    #[arg(long, value_name = "TEXT")]
    fill_text: Option<String>,
    /// Whether labels that differ only in letter case are different classes
    #[arg(long, value_name = "BOOL")]
    match_case: Option<bool>,
    /// Whether labels that differ only in how they are typed, such as 1.1 and 1.10, are different classes
    #[arg(long, value_name = "BOOL")]
    match_spelling: Option<bool>,
    /// Whether a row of empty cells is data with missing values
    #[arg(long, value_name = "BOOL")]
    keep_empty_rows: Option<bool>,
    /// What stands between cells
    #[arg(long, value_parser = [",", ";", "|", "tab", "space"])]
    delimiter: Option<String>,
    /// What stands before decimals
    #[arg(long, value_parser = ["point", "comma"])]
    decimal_mark: Option<String>,
    /// The line of the header, counted from 1
    #[arg(long, value_name = "N")]
    header_line: Option<usize>,
    /// Names for the columns of a file that has no header
    #[arg(long, value_name = "A,B,..", value_delimiter = ',')]
    column_names: Option<Vec<String>>,
    /// Whether double quotes enclose cells, and are not plain text
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set)]
    quoting: bool,
}

impl Dialect {
    fn reader(&self) -> Csv {
        let delimiter = |name: &String| match name.as_str() {
            "tab" => '\t',
            "space" => ' ',
            sign => sign.chars().next().expect("every choice has a character"),
        };
        let mark = |name: &String| if name == "comma" { DecimalMark::Comma } else { DecimalMark::Point };
        let csv = self.fill.into_iter().fold(Csv::new().quoting(self.quoting), Csv::fill);
        let csv = self.fill_text.as_deref().into_iter().fold(csv, Csv::fill_text);
        let csv = self.match_case.into_iter().fold(csv, Csv::match_case);
        let csv = self.match_spelling.into_iter().fold(csv, Csv::match_spelling);
        let csv = self.keep_empty_rows.into_iter().fold(csv, Csv::keep_empty_rows);
        let csv = self.delimiter.iter().map(delimiter).fold(csv, Csv::delimiter);
        let csv = self.decimal_mark.iter().map(mark).fold(csv, Csv::decimal_mark);
        let csv = self.header_line.into_iter().fold(csv, Csv::header_line);
        self.column_names.as_deref().into_iter().fold(csv, Csv::column_names)
    }
}

/// The mean and spread of some columns. They are buffers, so that they are saved with the weights.
#[derive(Module)]
struct Scale {
    mean: Buffer,
    spread: Buffer,
}

impl Scale {
    fn of(columns: &Tensor) -> Self {
        let columns = columns.cast(DType::F64);
        let mean = columns.mean_axis(0);
        let spread = (columns - &mean).square().mean_axis(0).sqrt().cast(DType::F32);
        Self { mean: Buffer::new(mean.cast(DType::F32)), spread: Buffer::new(spread.masked_fill(spread.eq(0), 1)) }
    }

    fn standard(&self, x: &Tensor) -> Tensor {
        (x - self.mean.tensor()) / self.spread.tensor()
    }
}

#[derive(Module)]
struct Net {
    inputs: Scale,
    layers: Sequential,
    /// Only for a target of numbers.
    target: Option<Scale>,
}

impl Net {
    fn outcome(&self, Batch { inputs, targets }: &Batch) -> Outcome {
        let outputs = self.layers.forward(&self.inputs.standard(inputs));
        let Some(scale) = &self.target else {
            return Outcome::new(cross_entropy(&outputs, targets)).predictions(&outputs, targets);
        };
        let in_units = &outputs * scale.spread.tensor() + scale.mean.tensor();
        Outcome::new(mse_loss(&outputs, &scale.standard(targets))).predictions(&in_units, targets)
    }
}

/// The columns as `[rows, inputs]`, with an input for each category of a column of text.
fn features(table: &Table, columns: &[&str]) -> Result<Tensor> {
    let (mut numbers, mut parts) = (Vec::new(), Vec::new());
    for &column in columns {
        if table.is_numeric(column)? {
            numbers.push(column);
            continue;
        }
        let labels = table.labels(column)?;
        let count = labels.classes.len();
        if count > MAX_CATEGORIES || count == table.rows() {
            println!("leaving out {column:?}, whose {count} different texts are too many to be categories");
        } else {
            parts.push(labels.ids.unsqueeze(1).eq(Tensor::arange(count)).cast(DType::F32));
        }
    }
    // Read together, so that any of them can show which decimal mark the file uses.
    parts.insert(0, table.numbers(&numbers)?);
    let inputs = Tensor::cat(&parts, 1);
    if inputs.numel() == 0 { Err(Error::other("there is no column to predict the target from")) } else { Ok(inputs) }
}

/// The target as class numbers with their names, or as `[rows, 1]` numbers.
fn targets(table: &Table, column: &str, task: Option<Task>) -> Result<(Tensor, Option<Vec<String>>)> {
    if task == Some(Task::Numbers) || task.is_none() && table.is_numeric(column)? {
        let numbers = table.numbers(&[column])?;
        let whole = numbers.to_vec::<f32>().iter().all(|number| number.fract() == 0.0);
        if task.is_some() || !whole || table.labels(column)?.classes.len() > MAX_NUMBERED_CLASSES {
            return Ok((numbers, None));
        }
    }
    let labels = table.labels(column)?;
    let count = labels.classes.len();
    if !(2..=MAX_CATEGORIES).contains(&count) {
        let remedy = format!("but 2 to {MAX_CATEGORIES} classes are needed; choose another with --target");
        return Err(Error::other(format!("the target {column:?} has {count} different values, {remedy}")));
    }
    Ok((labels.ids, Some(labels.classes)))
}

fn run(args: &Args) -> Result<()> {
    let table = args.dialect.reader().read(&args.file)?;
    let (columns, rows) = (table.columns(), table.rows());
    if rows < MIN_ROWS {
        return Err(Error::other(format!("{}: it has {rows} rows, but {MIN_ROWS} are needed", args.file.display())));
    }
    let target = args.target.as_deref().or(columns.last().copied()).unwrap_or_default();
    let (y, classes) = targets(&table, target, args.task)?;
    let named: Vec<_> = args.features.iter().map(String::as_str).collect();
    let mut chosen = if named.is_empty() { columns.clone() } else { named };
    chosen.retain(|column| column.trim().to_lowercase() != target.trim().to_lowercase());
    let x = features(&table, &chosen)?;
    let kind = classes.as_ref().map_or("a number".to_owned(), |classes| format!("{} classes", classes.len()));
    println!("predicting {target:?} ({kind}) from {} inputs in {rows} rows", x.size(1));

    manual_seed(args.seed);
    let mut order: Vec<usize> = (0..rows).collect();
    Generator::fork().shuffle(&mut order);
    let part = |rows: &[usize]| TensorDataset::new(x.index_select(0, rows), y.index_select(0, rows));
    let (held_out, train) = (part(&order[..rows / 5])?, part(&order[rows / 5..])?);

    let layers = Sequential::new().then(Linear::new(x.size(1), WIDTH)).then(Relu).then(Linear::new(WIDTH, WIDTH));
    let layers = layers.then(Relu).then(Linear::new(WIDTH, classes.as_ref().map_or(1, Vec::len)));
    let scale = classes.is_none().then(|| Scale::of(train.targets()));
    let model = Net { inputs: Scale::of(train.inputs()), layers, target: scale };
    model.to_device(args.device)?;
    let opt = AdamW::new(model.parameters(), 3e-3);
    let train = DataLoader::new(train, (rows / 50).clamp(16, 512)).shuffle(true).device(args.device);
    let held_out = DataLoader::new(held_out, 4096).device(args.device);

    let trainer = (Trainer::new(&model, &opt, |batch| model.outcome(batch)).epochs(args.epochs as usize))
        .validation(&held_out)
        .patience(10)
        .restore_best(true)
        .folder(&args.out)
        .resume(args.resume)
        .setting("--target", target)
        .setting("--features", chosen.join(","))
        .setting("--seed", args.seed);
    let mut trainer = match &classes {
        Some(classes) => trainer.metric(Accuracy::new()).metric(Confusion::new(classes)),
        None => trainer.metric(MeanAbsoluteError::new()),
    };
    let fit = trainer.fit(&train)?;
    if fit.ending() == Ending::Interrupted {
        return Err(Error::other("stopped by a signal; the run is saved, and --resume goes on"));
    }

    save(&model, args.out.join("weights.safetensors"))?;
    println!("wrote weights.safetensors and report.html to {}", args.out.display());
    fit.scores().get("val_accuracy").inspect(|share| println!("validation accuracy: {:.1}%", 100.0 * share));
    fit.scores().get("val_mae").inspect(|error| println!("validation mean absolute error: {error:.4}"));
    Ok(())
}

fn main() -> ExitCode {
    run(&Args::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
