//! Checks that every Rust snippet of the manual is a test.

use std::fs;
use std::path::{Path, PathBuf};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The path of each page, from the root of the repository.
fn pages() -> Vec<String> {
    let mut pages = vec!["README.md".to_owned(), "CONTRIBUTING.md".to_owned()];
    for entry in fs::read_dir(repository().join("docs")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".md") {
            pages.push(format!("docs/{name}"));
        }
    }
    assert!(pages.contains(&"docs/guide.md".to_owned()), "the manual was not found");
    pages
}

#[test]
fn every_page_is_included_in_the_doc_tests_of_some_crate() {
    let mut crate_roots = String::new();
    for entry in fs::read_dir(repository().join("crates")).unwrap() {
        crate_roots += &fs::read_to_string(entry.unwrap().path().join("src/lib.rs")).unwrap_or_default();
    }
    for page in pages() {
        let attribute = format!("#[doc = include_str!(\"../../../{page}\")]");
        let is_included = crate_roots.lines().any(|line| line.trim() == attribute);
        assert!(is_included, "the snippets of {page} are not tested; add `{attribute}` to a crate's lib.rs");
    }
}

#[test]
fn no_snippet_is_ignored() {
    for page in pages() {
        let text = fs::read_to_string(repository().join(&page)).unwrap();
        for (index, line) in text.lines().enumerate() {
            let is_ignored = line.trim_start().starts_with("```") && line.contains("ignore");
            assert!(!is_ignored, "{page}:{}: make this snippet run, or mark it `no_run`", index + 1);
        }
    }
}
