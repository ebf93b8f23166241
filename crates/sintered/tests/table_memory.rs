//! The memory that a table takes. It is a program of its own, with one test, because the count covers the whole process.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use peak_alloc::PeakAlloc;
use sintered::data::{Csv, Table};

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

/// The most memory that reading `rows` rows and then `convert` take, over the file's size. Large tensors bypass the
/// allocator, so `convert` gives their bytes.
fn peak_ratio(header: &str, rows: usize, row: impl Fn(usize) -> String, convert: impl Fn(&Table) -> usize) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("large.csv");
    let mut file = BufWriter::new(File::create(&path).unwrap());
    std::iter::once(header.to_owned()).chain((0..rows).map(row)).for_each(|line| writeln!(file, "{line}").unwrap());
    drop(file);

    let before = ALLOCATOR.current_usage();
    ALLOCATOR.reset_peak_usage();
    let table = Csv::new().read(&path).unwrap();
    let reading = ALLOCATOR.peak_usage();
    assert_eq!(table.rows(), rows);
    ALLOCATOR.reset_peak_usage();
    let converting = convert(&table) + ALLOCATOR.peak_usage();
    (reading.max(converting) - before) as f64 / fs::metadata(&path).unwrap().len() as f64
}

#[test]
fn a_table_takes_less_than_three_times_its_files_size() {
    let mixed = peak_ratio(
        "weight,count,kind,note",
        40_000,
        |row| format!("{}.25,{},{},\"café, no. {row}\"", row % 90, row % 7, ["pear", "fig"][row % 2]),
        |table| {
            let (numbers, kinds) = (table.numbers(&["weight", "count"]).unwrap(), table.labels("kind").unwrap());
            assert_eq!(table.text("note").unwrap()[39_999], "café, no. 39999");
            4 * numbers.numel() + 8 * kinds.ids.numel()
        },
    );
    let names: Vec<_> = (0..100).map(|column| format!("pixel{column}")).collect();
    let wide = peak_ratio(
        &names.join(","),
        3000,
        |row| (0..100).map(|column| ((row + column) % 256).to_string()).collect::<Vec<_>>().join(","),
        |table| 4 * table.numbers(&names).unwrap().numel(),
    );
    let narrow = peak_ratio("a,b", 150_000, |row| format!("{},{}", row % 10, row % 3), |_| 0);
    assert!([mixed, wide, narrow].iter().all(|&ratio| (1.0..3.0).contains(&ratio)), "{mixed}, {wide}, {narrow}");
}
