//! Files whose extension is that of another format.

use std::fs;

use sintered_nnue::Data;
use sintered_nnue::formats::{FileEntry, Format, Mixer, Reader, Writer};

use crate::support::{FORMATS, POSITIONS, assert_fails, assert_refused, games, lines, project, run};

#[test]
fn viriformat_named_binpack_is_refused_with_the_option_that_reads_it() {
    let folder = project("");
    fs::rename(games(&folder, Format::Viri, 20, 0), folder.path().join("games0.binpack")).unwrap();
    for words in ["validate", "stats", "head", "convert -o a.bf", "shuffle -o a.binpack", "throughput"] {
        assert_refused(&folder, &format!("data {words} games0.binpack"), "--format viriformat");
    }
    assert_refused(&folder, "train net.toml", "format = \"viriformat\"");
    run(&folder, "data validate games0.binpack --format viriformat");
}

#[test]
fn each_format_is_recognised_under_the_name_of_each_other() {
    let folder = tempfile::tempdir().unwrap();
    for (seed, count) in [(0, 1), (1, 3), (2, 40)] {
        for actual in FORMATS {
            let (path, remedy) = (games(&folder, actual, count, seed), format!("--format {actual}"));
            for named in FORMATS.into_iter().filter(|&named| named != actual) {
                assert_fails(Reader::open(&path, named), &remedy);
                assert_fails(Mixer::open(&[&path], named, 0), &remedy);
                assert_fails(Data::chess_file(&path, named, |_| true), &remedy);
            }
            fs::copy(&path, folder.path().join("games.bin")).unwrap();
            assert_fails(Format::of(folder.path().join("games.bin")), &format!("it looks like {actual}"));
        }
    }
}

#[test]
fn bulletformat_without_scores_is_not_taken_for_marlinformat() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.bf");
    let mut writer = Writer::create(&path, Format::Bullet).unwrap();
    for position in &POSITIONS[..50] {
        writer.write(&FileEntry::new(&position.board(), 0, sintered_nnue::GameResult::Win)).unwrap();
    }
    writer.finish().unwrap();
    let mut bytes = fs::read(path).unwrap();
    assert_fails(lines(bytes.clone(), Format::Marlin), "--format bulletformat");

    // With its first result damaged, it would still decode as marlinformat.
    bytes[26] = 9;
    let message = lines(bytes, Format::Bullet).unwrap_err().to_string();
    assert!(message.ends_with("the result is not 0, 1 or 2"), "{message}");
}
