//! The runner passes what is right, and fails what is wrong in each way that a case can be.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

fn vector(data: Value) -> Value {
    json!({ "dtype": "f32", "shape": [data.as_array().unwrap().len()], "data": data })
}

/// Whether the runner succeeded, and what it printed.
fn run(name: &str, cases: &[Value]) -> (bool, String) {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut file = GzEncoder::new(File::create(&path).unwrap(), Compression::fast());
    cases.iter().for_each(|case| writeln!(file, "{case}").unwrap());
    file.finish().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_sintered-conformance")).arg(path).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

fn square(id: &str, out: Value, gradient: Value) -> Value {
    json!({
        "id": id, "op": "square", "args": { "input": vector(json!([3.0, "-inf"])) }, "out": [vector(out)],
        "cotangents": [vector(json!([0.5, 1.0]))], "grads": { "input": vector(gradient) }, "rtol": 1e-3, "atol": 0.0,
    })
}

fn refusal(id: &str, args: Value) -> Value {
    json!({ "id": id, "op": "unsqueeze", "args": args, "error": true })
}

#[test]
fn right_results_and_refusals_pass_and_unknown_ops_are_skipped() {
    let cases = [
        square("near", json!([9.005, "inf"]), json!([3.0, "-inf"])),
        refusal("axis", json!({ "input": vector(json!([1.0])), "dim": 5 })),
        json!({ "id": "unknown", "op": "no_such_op", "args": {}, "error": true }),
    ];
    assert_eq!(run("right.jsonl.gz", &cases), (true, "2 passed, 0 failed, 1 skipped\n".to_owned()));
}

#[test]
fn each_kind_of_mismatch_fails_by_name() {
    let cases = [
        square("value", json!([9.02, "inf"]), json!([3.0, "-inf"])),
        square("infinity", json!([9.0, "-inf"]), json!([3.0, "-inf"])),
        square("shape", json!([9.0]), json!([3.0, "-inf"])),
        square("gradient", json!([9.0, "inf"]), json!([6.0, "-inf"])),
        refusal("accepted", json!({ "input": vector(json!([1.0])), "dim": 0 })),
        refusal("malformed", json!({ "input": vector(json!([1.0])) })),
    ];
    let (succeeded, report) = run("wrong.jsonl.gz", &cases);
    assert!(!succeeded && report.ends_with("0 passed, 6 failed, 0 skipped\n"), "{report}");
    assert!(cases.iter().all(|case| report.contains(&format!("FAILED {}:", case["id"].as_str().unwrap()))), "{report}");
}
