//! CSV files as people save them.

use std::fs;

use sintered::data::{Csv, DecimalMark, Table};

use crate::files::{assert_fails, scratch_path};
use crate::mutations::survives;

fn read(csv: &Csv, text: impl AsRef<[u8]>) -> sintered::Result<Table> {
    let (_folder, path) = scratch_path();
    fs::write(&path, text).unwrap();
    csv.read(path)
}

fn facts(table: &Table) -> sintered::Result<(Vec<f32>, Vec<i64>, String)> {
    let (numbers, kinds) = (table.numbers(&["net weight", "price"])?, table.labels("kind")?);
    Ok((numbers.to_vec(), kinds.ids.to_vec(), table.text("note")?.join("/")))
}

const CLEAN: &str = "net weight,price,kind,note\n1200.5,-2,pear,\"ripe, \"\"soft\"\"\"\n3,0.25,apple,café\n";

#[test]
fn a_table_as_people_save_it_gives_the_clean_files_result() {
    let ripe = "\"ripe, \"\"soft\"\"\"";
    let new = Csv::new;
    let cases = [
        (new(), CLEAN.to_owned()),
        (new(), format!("\u{feff}{}", CLEAN.replace('\n', "\r\n").trim_end())),
        (new(), CLEAN.replace('\n', "\r")),
        (new(), format!("\n\n{}  \n", CLEAN.replace('\n', "\n\n,,,\n"))),
        (new(), CLEAN.replace('\n', ",,\n")),
        (new(), format!("Fruit in stock\n\n{CLEAN}")),
        (new(), format!("\"Fruit, in stock\",,,\nWeek 3,,,\n{CLEAN}")),
        (new(), format!(" Net  Weight , PRICE,Kind , note\n 1200.5 , -2, \"pear\", {ripe} \n3,\u{a0}.25,apple ,café")),
        (new(), format!(",note,kind,price,net weight\n0,{ripe},pear,\u{2212}2,\"1,200.5\"\n1,café,apple,2.5e-1,+3")),
        (new(), format!("sep=;\nnet weight;price;kind;note\n1.200,5;-2;pear;{ripe}\n3;0,25;apple;café")),
        (new(), "net weight\tprice\tkind\tnote\n1200.5\t-2\tpear\tripe, \"soft\"\n3\t0.25\tapple\tcafé".into()),
        (new(), format!("```csv\n{CLEAN}```\n")),
        (new(), CLEAN.replace('é', "e\u{301}").replace("ripe, ", "ripe,\u{a0}").replace("0.25", "０．２５")),
        (new().fill(0.0), format!("{}\n\n", CLEAN.replace('\n', "\r\r\n"))),
        (new().header_line(3), format!("Saved by,\"Shop\nWeek,3\n{CLEAN}")),
        (new().column_names(&["net weight", "price", "kind", "note"]), CLEAN.split_once('\n').unwrap().1.into()),
        (new().fill(3.0).fill_text("apple"), CLEAN.replace("3,0.25,apple", "NA,0.25,")),
    ];
    for (csv, text) in cases {
        let expected = (vec![1200.5, -2.0, 3.0, 0.25], vec![1, 0], "ripe, \"soft\"/café".to_owned());
        assert_eq!(read(&csv, &text).and_then(|table| facts(&table)).expect(&text), expected, "{text}");
    }
}

#[test]
fn a_fault_is_reported_with_its_line_its_column_and_the_option_for_it() {
    let cases = [
        (CLEAN.replace("0.25", ""), "line 3, column \"price\": the number is missing; fill it in, or set `fill`"),
        (CLEAN.replace("0.25", "NaN").replace('\n', "\r\n\r\n"), "line 5, column \"price\": the number is missing"),
        (CLEAN.replace("0.25", "inf").replace("ripe,", "ripe\n"), "line 4, column \"price\": \"inf\" is not a finite"),
        (CLEAN.replace("0.25", "25%").replace('\n', "\r"), "line 3, column \"price\": \"25%\" is not"),
        (CLEAN.replace("0.25", "1e60"), "too large for f32"),
        (CLEAN.replace("apple", " "), "line 3, column \"kind\": the cell is empty; fill it in, or set `fill_text`"),
        (CLEAN.replace("0.25", "\"0,25\""), "another decimal mark"),
        (CLEAN.replace("0.25", "0,25"), "line 3 has 5 cells, but the header has 4"),
        (CLEAN.replace(",café", ""), "line 3 has 3 cells"),
        (CLEAN.replace("café", "\"café"), "line 3: a cell opens with a quote"),
        (CLEAN.replace("pear", "\"pear"), "line 2: a cell opens with a quote"),
        (CLEAN.replace("price", "cost"), "line 1: there is no column \"price\" among \"net weight\", \"cost\""),
        (CLEAN.replace("note", "kind"), "columns 3 and 4 are both named"),
        (format!("{CLEAN}1203.5,-1.75,Total,all\n"), "line 4 holds the totals"),
        (CLEAN.replace("-2", "(2)"), "\"(2)\" is not a plain number"),
        (CLEAN.replace("café", "caf\0"), "line 3 holds a zero byte"),
        (CLEAN.replace("0.25", "x").replace("\n3", &format!("{}3", "\n".repeat(600))), "line 602, column"),
        (CLEAN.repeat(2), "line 4 repeats the header"),
        (format!("Saved by,Shop,,\n{CLEAN}"), "line 2, column 3: the header gives it no name; if line 1 is not"),
        (CLEAN.split_once('\n').unwrap().1.into(), "give `column_names`"),
        ("a,b;c\n1,2;3".into(), "choose with `delimiter`"),
        ("a,b\n".into(), "no rows"),
        ("\n".into(), "empty"),
    ];
    for (text, expected) in cases {
        assert_fails(read(&Csv::new(), text).and_then(|table| facts(&table)), expected);
    }
    assert_fails(read(&Csv::new(), b"a\nb\ncaf\xe9"), "line 3 is not UTF-8");
}

#[test]
fn a_mark_before_three_digits_is_settled_by_another_cell_or_by_the_option() {
    let numbers = |csv: Csv, text: &str| read(&csv, text)?.numbers(&["a", "b"]).map(|x| x.to_vec::<f32>());
    for doubtful in ["a;b\n1.250;2", "a;b\n1,250;2", "a,b\n\"1,250\",2"] {
        assert_fails(numbers(Csv::new(), doubtful), "may have decimals or thousands; set `decimal_mark`");
    }
    assert_eq!(numbers(Csv::new(), "a,b\n1.250,2").unwrap(), [1.25, 2.0]);
    assert_eq!(numbers(Csv::new(), "a;b\n1.250;2,5").unwrap(), [1250.0, 2.5]);
    assert_eq!(numbers(Csv::new(), "a;b\n1.250;0.125").unwrap(), [1.25, 0.125]);
    assert_eq!(numbers(Csv::new().decimal_mark(DecimalMark::Comma), "a;b\n1,250;1.250").unwrap(), [1.25, 1250.0]);
}

#[test]
fn one_decimal_comma_does_not_make_thousands_of_the_points_round_it() {
    let column_a = |text: &str| read(&Csv::new(), text)?.numbers(&["a"]).map(|x| x.to_vec::<f32>());
    let ambiguous = [
        "a,b\n1.250,0\n2.375,0\n\"3,5\",0",
        "a;b\n1.250;0\n2.375;0\n3,5;0",
        "a\tb\n3,5\t0\n1.250\t0",
        "a,b\n\"1,250\",0\n3.5,0",
        "a,b\n1.250,\"3,5\"",
        "a\tb\n1.250\t3,5",
        "a;b\n1.250;3,5\n1250;0",
        "a,b\n1.250,0.5\n\"1,250\",0",
    ];
    for text in ambiguous {
        assert_fails(column_a(text), "is ambiguous: it may have decimals or thousands; set `decimal_mark`");
    }
    assert_eq!(column_a("a;b\n1.250;0\n3,5;0\n1.000,5;0").unwrap(), [1250.0, 3.5, 1000.5]);
    assert_eq!(column_a("a\tb\n1.250\t1.000,5").unwrap(), [1250.0]);
    assert_eq!(column_a("a,b\n1.250,\"1,2,3\"\n2.375,\"1,2\"").unwrap(), [1.25, 2.375]);
}

#[test]
fn a_row_of_missing_values_is_filled_like_any_other() {
    let column_a = |csv: Csv, text: &str| read(&csv, text)?.numbers(&["a"]).map(|x| x.to_vec::<f32>());
    let cases: [(_, &[f32]); 9] = [
        ("a,b\n1,2\n,\n3,4\n", &[1.0, 9.0, 3.0]),
        ("a,b\nNA,NA\nNA,\n\n3,4\n", &[9.0, 9.0, 3.0]),
        ("a;b\n;\n1;2\n\"\"; \n\n", &[9.0, 1.0, 9.0]),
        ("a\n1\n\"\"\n3\n\"\"\n", &[1.0, 9.0, 3.0, 9.0]),
        ("a\r\n\r\n1\r\n\r\n\r\n3\r\n\r\n", &[9.0, 1.0, 9.0, 9.0, 3.0]),
        ("a\r\r\n1\r\r\n3\r\r\n", &[1.0, 3.0]),
        (",a\n0,\n1,2\n", &[9.0, 2.0]),
        ("a,b\n1,2\n,\n,\n", &[1.0]),
        ("sep=,\na\n1\n", &[1.0]),
    ];
    for (text, expected) in cases {
        assert_eq!(column_a(Csv::new().fill(9.0), text).expect(text), expected, "{text}");
    }
    assert_fails(column_a(Csv::new(), "a\n1\n\"\"\n3\n"), "line 3, column \"a\": the number is missing");
}

#[test]
fn an_option_says_whether_empty_rows_are_data() {
    let rows = |keep| read(&Csv::new().fill(9.0).keep_empty_rows(keep), "a,b\n,\n1,2\n,\n,\n").unwrap().rows();
    assert_eq!([rows(true), rows(false)], [4, 1]);
}

fn labels_of(csv: Csv, cells: &[&str]) -> sintered::Result<(Vec<i64>, Vec<String>)> {
    let labels = read(&csv, format!("n;kind\n0;{}", cells.join("\n0;")))?.labels("kind")?;
    Ok((labels.ids.to_vec(), labels.classes))
}

#[test]
fn two_spellings_of_one_label_are_one_class() {
    let cases = [
        (["1", "0", "1.0"], ["0", "1"]),
        (["1,00", "-0.0", "1.000000e+00"], ["0", "1"]),
        (["9007199254740993.0", "9007199254740992", "9007199254740993"], ["9007199254740992", "9007199254740993"]),
        (["e\u{301}", "a", "é"], ["a", "é"]),
        (["red\u{a0}fox", "dog", "red fox"], ["dog", "red fox"]),
    ];
    for (cells, classes) in cases {
        assert_eq!(labels_of(Csv::new(), &cells).unwrap(), (vec![1, 0, 1], classes.map(String::from).into()));
    }
    let table = read(&Csv::new(), "n,kind\n1.0,é\n2,a\n").unwrap();
    assert_eq!(table.labels_among("n", &["2.0", "1"]).unwrap().ids.to_vec::<i64>(), [1, 0]);
    assert_eq!(table.labels_among("kind", &["a", "e\u{301}"]).unwrap().ids.to_vec::<i64>(), [1, 0]);
}

const LOOK_ALIKES: [[&str; 2]; 10] = [
    ["0", "-0"],
    ["1e3", "1000"],
    ["0.001", "1E-3"],
    ["1.1", "1.10"],
    ["7", "007"],
    ["spam", "spam."],
    ["spam", "ｓｐａｍ"],
    ["it's", "it’s"],
    ["red fox", "red  fox"],
    ["spam", "spam\u{200b}"],
];

#[test]
fn labels_that_look_alike_are_not_parted_silently() {
    for pair in LOOK_ALIKES {
        assert_fails(labels_of(Csv::new(), &pair), "only in how it is typed; mend it, or set `match_spelling`");
    }
    assert_fails(labels_of(Csv::new(), &["0", "1", "NaN"]), "line 4, column \"kind\": \"NaN\" stands for a missing");
    assert_eq!(labels_of(Csv::new().fill_text("2"), &["0", "NaN", ""]).unwrap().0, [0, 1, 1]);
    assert_eq!(labels_of(Csv::new(), &["NA", "EU", ".", "..", "1E3", "1000"]).unwrap().1.len(), 6);
}

#[test]
fn an_option_says_whether_labels_that_look_alike_are_one_class() {
    for pair in LOOK_ALIKES {
        let classes = |exact| labels_of(Csv::new().match_spelling(exact), &pair).unwrap().1.len();
        assert_eq!([classes(true), classes(false)], [2, 1], "{pair:?}");
    }
}

#[test]
fn an_integer_is_read_in_any_spelling_that_keeps_its_digits() {
    let integers = |text: &str| read(&Csv::new().fill(-1.0), text)?.integers("a").map(|x| x.to_vec::<i64>());
    let text = "a\tb\n12.0\t0\n-1.2e3\t0\n12,000\t0\n1,234,567\t0\n9007199254740993.00\t0\nNA\t0";
    assert_eq!(integers(text).unwrap(), [12, -1200, 12_000, 1_234_567, 9_007_199_254_740_993, -1]);
    assert_fails(integers("a,b\n1.23457E+15,0"), "not an integer with all its digits");
    assert_fails(integers("a,b\n12.000,0"), "ambiguous");
}

#[test]
fn amounts_are_not_taken_for_categories() {
    let table = read(&Csv::new(), "price,share,size\n$5,10%,S\n$-2.50,20%,3XL\n").unwrap();
    assert_eq!(["price", "share", "size"].map(|column| table.is_numeric(column).unwrap()), [true, true, false]);
}

#[test]
fn classes_are_sorted_or_given_and_quotes_can_be_plain_text() {
    let table = read(&Csv::new().quoting(false), "n\ttext\n10\t\"open\n9\tshut\"\nten\t1\n").unwrap();
    assert_eq!(table.text("text").unwrap(), ["\"open", "shut\"", "1"]);
    assert_eq!(["n", "text"].map(|column| table.is_numeric(column).unwrap()), [true, false]);
    assert_eq!(table.labels_among("n", &["ten", "9", "8", "10"]).unwrap().ids.to_vec::<i64>(), [3, 1, 0]);
    assert_fails(table.labels_among("n", &["10", "9"]), "line 4, column \"n\": \"ten\" is not among the classes");

    let table = read(&Csv::new(), ",n\n0,10\n1,9\n2,-1\n").unwrap();
    assert_eq!((table.columns(), table.rows()), (vec!["n"], 3));
    assert_eq!(table.labels("n").unwrap().classes, ["-1", "9", "10"]);

    let table = read(&Csv::new(), "id,share\n16777217,1\n-3,0.5\n").unwrap();
    assert_eq!(table.integers("id").unwrap().to_vec::<i64>(), [16_777_217, -3]);
    assert_fails(table.integers("share"), "line 3, column \"share\": \"0.5\" is not an integer");
}

#[test]
fn labels_that_differ_only_in_case_are_not_parted_silently() {
    let labels = |csv: Csv| read(&csv, "n,kind\n1,spam\n2,ham\n3,Spam\n").unwrap().labels("kind");
    assert_fails(labels(Csv::new()), "line 4, column \"kind\": \"Spam\" differs from \"spam\" only in letter case");
    assert_eq!(labels(Csv::new().match_case(true)).unwrap().classes, ["Spam", "ham", "spam"]);
    assert_eq!(labels(Csv::new().match_case(false)).unwrap().ids.to_vec::<i64>(), [1, 0, 1]);
}

#[test]
fn a_quoted_cell_that_swallows_whole_rows_is_refused_until_quoting_is_set() {
    let ambiguous = [
        "a\tb\n1\t\"I liked it\n2\tbad\n3\ta nice 5\"\n4\tok",
        "a,b\r\n1,\"I liked it\r\n2,bad\r\n3,a nice 5\"\r\n4,ok",
        "a,b\nham,\"I liked it\nspam,bad\nham,a nice 5\"\nham,ok",
        "a\tb\n\"I liked it\tx\nbad\ty\na nice 5\"\tz\nok\tw",
        "a;b;c\n1;\"I liked it;x\n2;bad;y\n\n3;a nice 5\";z\n4;ok;w",
    ];
    for text in ambiguous {
        assert_fails(read(&Csv::new(), text), "line 2: a quote opens a cell of several lines");
        let rows = |quoting| read(&Csv::new().quoting(quoting), text).unwrap().rows();
        assert_eq!([rows(false), rows(true)], [4, 2], "{text}");
    }
}

#[test]
fn quoted_text_of_several_lines_is_one_cell() {
    let texts =
        ["Hello\nthanks, Bob", "Dear Ann, hello\n\nYours, Bob", "Hi\nregards,", "def f():\n\treturn 1", "a\n2,b\nc"];
    for text in texts {
        for layout in ["n,text\n1,@\n2,ok", "n,text\nham,@\nspam,ok", "text,n\n@,1\nok,2", "n,text,m\n1,@,5\n2,ok,6"] {
            for delimiter in [",", "\t"] {
                let file = layout.replace(',', delimiter).replace('@', &format!("\"{text}\""));
                assert_eq!(read(&Csv::new(), &file).expect(&file).text("text").unwrap(), [text, "ok"]);
            }
        }
    }
}

#[test]
fn rows_of_totals_and_averages_are_not_read_as_data() {
    let summaries = [
        "Total,7.2\nMean,2.4",
        "Average,2.4",
        "Total,7.3",
        "Total:,7",
        "Count,3\nAvg.,2.43\nMax,3.4",
        "Mean,2.4\n\nSum,7.2",
    ];
    for summary in summaries {
        let text = format!("name,x\na,1.4\nb,2.4\nc,3.4\n{summary}\n");
        assert_fails(read(&Csv::new(), &text), "line 5 holds the totals");
        assert_fails(
            read(&Csv::new(), text.replace(',', ";").replace(".4", ",4").replace(".2", ",2").replace(".3", ",3")),
            "line 5",
        );
    }
}

#[test]
fn data_that_is_only_named_like_a_summary_is_read() {
    let tables = [
        "name,x\na,1.4\nb,2.4\nc,3.4\nTotal,7.6",
        "name,x\na,10\nb,20\nc,30\nTotal,61",
        "name,x\na,1.4\nb,2.4\nc,3.4\nAverage,2.9",
        "name,x\na,1\nb,1\nc,1\nmean,1",
        "rating,x\npoor,1\ngood,3\nfair,2\naverage,2",
        "height,x\nshort,1\naverage,2\ntall,3\naverage,2",
        "pooling,x,y\nfirst,1,5\nlast,3,6\nmax,2,7\nmean,2,9",
    ];
    for text in tables {
        assert_eq!(read(&Csv::new(), text).expect(text).rows(), 4);
    }
}

#[test]
fn damaged_tables_are_read_or_refused() {
    let (_folder, path) = scratch_path();
    survives(format!("Title\r\n{CLEAN}").as_bytes(), |bytes| {
        fs::write(&path, bytes).unwrap();
        let table = Csv::new().read(&path);
        fs::remove_file(&path).unwrap();
        table.and_then(|table| facts(&table)).is_ok()
    });
}
