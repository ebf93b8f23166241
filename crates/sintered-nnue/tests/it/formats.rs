//! Readers, writers, filters and mixing.

use std::fs;

use sintered_nnue::SelfPlay;
use sintered_nnue::chess::Position;
use sintered_nnue::formats::{Filter, Format, Mixer, Reader};

use crate::support::{FORMATS, assert_fails, games, lines, listing, positions, sorted};

const FEN: &str = "4k3/8/8/8/8/8/4P3/4K2R b K - 3 9";

/// Files with that board, a score of 150 for White and a win for White, put together from the formats' descriptions.
/// The games go on with Ke8-d8, when the score is 140, and then White castles.
fn by_hand(format: Format) -> Vec<u8> {
    let padded = |nibbles: [u8; 2]| nibbles.into_iter().chain([0; 14]);
    let occupied: u64 = 1 << 4 | 1 << 7 | 1 << 12 | 1 << 60;
    let marlin =
        occupied.to_le_bytes().into_iter().chain(padded([0x65, 0xd0])).chain([128 + 64, 3, 9, 0, 150, 0, 2, 0]);
    match format {
        Format::Bullet => {
            let turned = occupied.swap_bytes().to_le_bytes().into_iter();
            turned.chain(padded([0x85, 0xbd])).chain([0x6a, 0xff, 0, 4, 4, 0, 0, 0]).collect()
        }
        Format::Marlin => marlin.collect(),
        Format::Viri => marlin
            .chain([60 | 59 << 6, 150, 4 | 7 << 6 | 2 << 14, 140, 0, 0].into_iter().flat_map(u16::to_le_bytes))
            .collect(),
        Format::Binpack => {
            let head =
                b"BINP".iter().copied().chain([36, 0, 0, 0]).chain(occupied.to_be_bytes()).chain(padded([0xda, 0xf0]));
            let fields = [60 << 8 | 59 << 2, 299, 1 << 14 | 17, 3, 1].into_iter().flat_map(u16::to_be_bytes);
            // Piece 0 of 3, choice 4 of 5, and 19 for a score that is 10 lower.
            head.chain(fields).chain([0b0010_0100, 0b1100_0010]).collect()
        }
        _ => format!("{FEN} | 150 | 1.0\n").into(),
    }
}

#[test]
fn files_made_by_hand_read_as_described_and_are_written_again_byte_for_byte() {
    let folder = tempfile::tempdir().unwrap();
    for format in FORMATS {
        let mut expected = vec![format!("{FEN} | 150 | 1.0"), "3k4/8/8/8/8/8/4P3/4K2R w K - 4 10 | 140 | 1.0".into()];
        expected.truncate(1 + usize::from(format.has_moves()));
        if format == Format::Bullet {
            expected[0] = "4k2r/4p3/8/8/8/8/8/4K3 w - - 0 1 | -150 | 0.0".into();
        }
        assert_eq!(lines(by_hand(format), format).unwrap(), expected, "{format}");

        let path = folder.path().join("copy");
        let mut writer = sintered_nnue::formats::Writer::overwrite(&path, format).unwrap();
        Reader::from_bytes("", by_hand(format), format)
            .unwrap()
            .for_each(|entry| writer.write(entry).unwrap())
            .unwrap();
        writer.finish().unwrap();
        assert_eq!(fs::read(path).unwrap(), by_hand(format), "{format}");
    }
}

#[test]
fn every_format_holds_the_same_positions() {
    let (folder, expected) =
        (tempfile::tempdir().unwrap(), SelfPlay::new(30, 5).positions(&Filter::default()).unwrap());
    for format in FORMATS {
        assert!(positions(games(&folder, format, 30, 5)) == expected, "{format}");
    }
}

#[test]
fn text_as_people_save_it_reads_as_clean_text_does() {
    let clean = |score: &str, result: &str| format!("8/5k2/8/8/8/8/4P3/4K3 w - - 0 1 | {score} | {result}");
    let expected = [clean("498", "1.0"), clean("-3", "0.5"), clean("0", "0.0")];
    let text = expected.join("\n");
    let variants = [
        format!("\u{feff}{text}\n"),
        text.replace('\n', "\r\n"),
        text.replace('\n', "\r"),
        text.replace('\n', "\n\u{feff}"),
        format!("\n# from datagen\n{}\n \t\n", text.replace('\n', "\n\n")),
        text.replace(" | ", "|"),
        text.replace(" | ", " \t|  "),
        text.replace("498", "+498"),
        text.replace(" 0 1 ", " "),
        text.replace(" - - 0 1 ", " "),
        text.replace("1.0", "1-0").replace("0.5", "1/2-1/2").replace("0.0", "0-1"),
        text.replace("1.0", "[1.0]").replace("0.5", "[0.5]").replace("0.0", "[0]"),
        text.replace(" | ", ","),
        text.replace(" | ", "\t"),
        text.replace(" | ", ";").replace('.', ","),
        format!("sep=;\nFEN;Score;Result\n{};\n;;\n", text.replace(" | ", ";")),
        format!("\"{}\"", text.replace(" | ", "\",\"").replace('\n', "\"\n\"")),
        text.replace('\n', " |\n"),
        text.replace('\n', " | e2e4 | from book\n"),
        text.replace("-3", "\u{2212}3").replace(" - ", " \u{2013} "),
        text.replace("1.0", "1").replace("0.5", "1/2").replace("0.0", "0"),
    ];
    for variant in variants {
        assert_eq!(lines(&*variant, Format::Text).unwrap(), expected, "{variant:?}");
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    let cases = [
        ("hello x | 1 | 1.0".to_owned(), "the board has 1 ranks"),
        (format!("{FEN} | 1"), "expected `FEN | score | result`"),
        (format!("{FEN},1,234,1.0"), "three fields in that order"),
        (format!("{FEN};1,234;1,0"), "the score is \"1,234\""),
        ("fen,result,score".into(), "the first field, \"fen\", is not a FEN"),
        (format!("{FEN} | 0.35 | 1.0"), "the score is \"0.35\", not a whole number"),
        (format!("{FEN} | 40000 | 1.0"), "the score is \"40000\""),
        (format!("{FEN} | 1 | -1"), "the result is \"-1\""),
        (format!("{FEN} | 1 | 0."), "the result is \"0.\""),
        ("8/8/8/8/8/8/8/4K3 w | 1 | 1".into(), "Black has 0 kings"),
        ("4k2P/8/8/8/8/8/8/4K3 w | 1 | 1".into(), "a pawn is on the first or last rank"),
        ("4k4/8/8/8/8/8/8/4K3 w | 1 | 1".into(), "rank 8 has 9 squares"),
        ("4k3/8/8/8/8/8/8/4K3 | 1 | 1".into(), "the side to move is missing"),
        ("4\0k\0".into(), "not UTF-8"),
        ("x".repeat(5000), "longer than 4096 bytes"),
    ];
    for (line, cause) in cases {
        let text = format!("{FEN} | 1 | 1\r\n\r\n{line}\r\n");
        assert_fails(lines(&*text, Format::Text), "sample: line 3: ");
        assert_fails(lines(text, Format::Text), cause);
    }
}

#[test]
fn a_corrupt_record_is_named_with_its_offset() {
    let cases = [
        (Format::Bullet, 26, 9, "32: the result is not 0, 1 or 2"),
        (Format::Bullet, 8, 0x87, "32: a piece is of kind 6 or 7"),
        (Format::Bullet, 8, 0x84, "32: the mover must have one king"),
        (Format::Bullet, 9, 0x8d, "32: a pawn is on the first or last rank"),
        (Format::Bullet, 28, 5, "32: the opponent must have one king, on the square"),
        (Format::Marlin, 9, 0xd5, "32: White has 2 kings"),
        (Format::Marlin, 24, 70, "32: the en-passant square is 70"),
        (Format::Viri, 36, 5, "80: the move f1"),
        (Format::Binpack, 0, b'X', "44: a chunk must start with BINP"),
        (Format::Binpack, 42, 0xe4, "86: a move is of a piece that is not there"),
        (Format::Binpack, 41, 9, "87: the chunk is cut in the middle of a game"),
    ];
    for (format, at, byte, cause) in cases {
        let mut bad = by_hand(format);
        bad[at] = byte;
        assert_fails(lines([by_hand(format), bad].concat(), format), &format!("sample: byte offset {cause}"));
    }
}

#[test]
fn every_cut_of_a_binary_file_is_an_error() {
    for format in FORMATS.into_iter().filter(|&format| format != Format::Text) {
        let whole = by_hand(format);
        for length in 1..whole.len() {
            let cut = [&whole, &whole[..length]].concat();
            assert_fails(lines(cut, format), &format!("byte offset {}: ", whole.len()));
        }
    }
}

#[test]
fn the_extension_tells_the_format_in_any_case() {
    assert_eq!(
        ["a.BF", "b.Txt", "c.d.BINPACK"].map(|name| Format::of(name).unwrap()),
        [Format::Bullet, Format::Text, Format::Binpack]
    );
    assert_fails(Format::of("games.bin"), "games.bin: its extension does not tell its format");
}

#[test]
fn each_rule_of_a_filter_leaves_out_what_it_names() {
    let kept = |rules: &str| {
        let (filter, mut kept): (Filter, _) = (toml::from_str(rules).unwrap(), Vec::new());
        let mut reader = Reader::from_bytes("", by_hand(Format::Viri), Format::Viri).unwrap();
        reader.for_each(|entry| kept.push(filter.keeps(entry))).unwrap();
        kept
    };
    assert_eq!(kept("min_pieces = 4\nmax_score_error = 0\nskip_tactical = true\nskip_checks = true"), [true, true]);
    assert_eq!(kept("min_ply = 18"), [false, true]);
    assert_eq!(kept("max_ply = 17"), [true, false]);
    assert_eq!(kept("min_pieces = 5"), [false, false]);
    assert_eq!(kept("max_score = 140"), [false, true]);
    assert_eq!(kept("skip_castling = true"), [true, false]);

    let keeps = |rules: &str, line: &str| {
        toml::from_str::<Filter>(rules).unwrap().keeps(&(&line.parse::<Position>().unwrap()).into())
    };
    assert!(!keeps("max_score_error = 149", &format!("{FEN} | 150 | 0-1")));
    assert!(!keeps("skip_checks = true", "4k2R/8/8/8/8/8/8/4K3 b | 1 | 1-0"));
    assert!(!keeps("", &format!("{FEN} | 32002 | 1-0")));
    let count = |rules: &str| SelfPlay::new(1, 0).positions(&toml::from_str(rules).unwrap()).unwrap().len();
    assert!(count("skip_tactical = true") < count(""));
}

#[test]
fn shuffling_and_interleaving_keep_every_position_and_change_the_order() {
    let folder = tempfile::tempdir().unwrap();
    for format in FORMATS {
        let (inputs, output) =
            ([1, 2].map(|seed| games(&folder, format, 6, seed)), folder.path().join(format!("out.{format}")));
        let (first, all) = (positions(&inputs[0]), inputs.each_ref().map(positions).concat());
        let mixer = || Mixer::open(&inputs, format, 0).unwrap();
        assert_eq!(mixer().shuffle(&output, 1 << 30).unwrap(), all.len() as u64);
        assert!(positions(&output) != all && sorted(&positions(&output)) == sorted(&all), "{format}");

        assert_eq!(mixer().overwrite(true).interleave(&output).unwrap(), all.len() as u64);
        let mixed = positions(&output);
        assert!(mixed != all && sorted(&mixed) == sorted(&all), "{format}");
        let mut rest = mixed.iter();
        assert!(first.iter().all(|position| rest.any(|later| later == position)), "{format}");
    }
}

#[test]
fn a_file_larger_than_the_memory_is_shuffled_evenly_and_a_stop_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output, count) = (folder.path().join("in.bf"), folder.path().join("out.bf"), 80_000u32);
    let numbered = |number: u32| [&by_hand(Format::Bullet)[..29], &number.to_le_bytes()[..3]].concat();
    fs::write(&input, (0..count).flat_map(numbered).collect::<Vec<_>>()).unwrap();
    let mixer = || Mixer::open(&[&input], Format::Bullet, 0).unwrap();

    assert_fails(mixer().on_progress(|_| Err(sintered::Error::other("enough"))).shuffle(&output, 1 << 20), "enough");
    assert_eq!(listing(&folder), ["in.bf"]);
    mixer().shuffle(&output, 1 << 20).unwrap();
    let mut numbers: Vec<_> =
        positions(&output).iter().map(Position::spare).map(|[a, b, c]| u32::from_le_bytes([a, b, c, 0])).collect();
    for tenth in numbers.chunks(8000) {
        let (early, rising) =
            (tenth.iter().filter(|&&n| n < count / 2), tenth.windows(2).filter(|pair| pair[0] < pair[1]));
        assert!([early.count(), rising.count()].iter().all(|half| half.abs_diff(4000) < 250));
    }
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..count));
}
