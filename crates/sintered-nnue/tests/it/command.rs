//! The command, as a user runs it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use sintered_nnue::formats::Format;

use crate::support::{
    CONFIG, assert_refused, command, games, listing, logged_losses, output, positions, project, read, run,
};

#[test]
fn data_goes_through_every_command() {
    let folder = project("");
    let all = positions(folder.path().join("games0.binpack"));
    for words in ["convert games0.binpack a.VF", "convert a.VF -o b.txt", "convert b.txt c.data --to marlin"] {
        assert!(run(&folder, &format!("data {words}")).starts_with(&format!("wrote {} positions", all.len())));
    }
    run(&folder, "data convert c.data --format marlinformat -o d.bf");
    assert_eq!(positions(folder.path().join("d.bf")), all);
    assert!(read(&folder, "b.txt").starts_with(run(&folder, "data head -n 3 games0.binpack").as_bytes()));
    assert_eq!(run(&folder, "data head d.bf").lines().count(), 10);

    run(&folder, "data convert d.bf part.bf --skip 5 --limit 7");
    assert_eq!(positions(folder.path().join("part.bf")), all[5..12]);
    run(&folder, "data interleave d.bf part.bf both.bf");
    run(&folder, "data shuffle both.bf -o both.bf --force --memory 1");
    assert!(run(&folder, "data validate both.bf").starts_with(&format!("both.bf: {} valid positions", all.len() + 7)));

    fs::write(folder.path().join("rules.toml"), "min_ply = 100").unwrap();
    run(&folder, "data convert games0.binpack usual.bf --filter");
    run(&folder, "data convert games0.binpack late.bf --filter=rules.toml");
    let [usual, late] = ["usual.bf", "late.bf"].map(|name| positions(folder.path().join(name)).len());
    let stats = run(&folder, "data stats games0.binpack --config net.toml");
    assert!(
        stats.starts_with(&format!("positions: {}\ngames: 20\nkept by the filter: {usual} (", all.len())),
        "{stats}"
    );
    assert!(stats.ends_with(&format!("king buckets, of both sides: {}\n", 2 * all.len())) && late < usual);
    assert!(run(&folder, "data throughput d.bf --seconds 0").starts_with("positions a second: "));
    run(&folder, "data generate again.binpack --games 20");
    assert_eq!(read(&folder, "again.binpack"), read(&folder, "games0.binpack"));
}

#[test]
fn a_bad_file_exits_with_1_and_leaves_no_output() {
    let folder = project("");
    let good = fs::read(games(&folder, Format::Viri, 3, 0)).unwrap();
    fs::write(folder.path().join("cut.vf"), &good[..good.len() - 9]).unwrap();
    fs::write(folder.path().join("old.vf"), &good).unwrap();
    fs::write(folder.path().join("empty.txt"), "").unwrap();
    let before = listing(&folder);
    for words in
        ["stats", "validate", "head -n 9999", "convert -o new.bf", "shuffle -fo old.vf", "interleave -o new.vf"]
    {
        assert_refused(&folder, &format!("data {words} cut.vf"), "cut.vf: byte offset ");
    }
    let cases = [
        ("stats missing.bf", "missing.bf: "),
        ("stats net.toml", "or name the format with --format"),
        ("stats cut.vf --format pgn", "\"pgn\" is not one of the formats"),
        ("validate empty.txt", "empty.txt: it has no positions"),
        ("shuffle games0.viriformat old.vf", "old.vf: it exists"),
        ("shuffle old.vf new.bf", "new.bf: it is bulletformat, but the first file is viriformat"),
        ("convert empty.txt new.vf", "text has no moves"),
        ("convert old.vf -o old.vf", "both an input and the output"),
        ("convert old.vf -o nowhere/new.bf", "nowhere/new.bf: "),
    ];
    cases.iter().for_each(|(words, cause)| assert_refused(&folder, &format!("data {words}"), cause));
    assert!(listing(&folder) == before && read(&folder, "old.vf") == good);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let folder = project("");
    for words in ["data head games0.binpack", "data stats games0.binpack", "config", "--help", "train net.toml"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(&folder, words).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{words}: {output:?}");
    }
    assert!(folder.path().join("checkpoints/net-2/quantised.bin").exists());
}

#[test]
fn a_mistake_in_the_config_is_named() {
    let cases = [
        ("seeed = 1", "unknown field `seeed`"),
        ("network.hiden = 1", "unknown field `hiden`"),
        ("data.filter.minply = 1", "unknown field `minply`"),
        ("lr = { schedule = 'step', gama = 1 }", "unknown field `gama`"),
        ("optimizer.tensors.l0w.clip = 1", "unknown field `clip`"),
        ("optimizer.tensors.l7w.decay = 1", "in [optimizer.tensors.l7w], the network has no tensor `l7w`"),
        (
            "lr = { schedule = 'cosine', start = 1, gamma = 1 }",
            "in [lr], a linear, cosine or exponential schedule takes just",
        ),
        (
            "wdl = [{ value = 0 }, { value = 1 }]",
            "in [wdl], each schedule of a sequence but the last needs `superbatches`",
        ),
        ("wdl = 75", "the wdl blend must be from 0 to 1, but is 75"),
        ("network.king_buckets = [0, 1]", "in [network], king buckets without mirroring need 64 entries, not 2"),
        ("network.layers = [16384, 16384]\nnetwork.output_buckets = 32", "above the limit"),
        ("export.list = [{ tensor = 'l2w' }]", "no tensor `l2w`"),
        ("data.generate = 5", "give one of `files` and `generate`"),
    ];
    let folder = project("");
    for (line, cause) in cases {
        fs::write(folder.path().join("net.toml"), format!("{CONFIG}{line}")).unwrap();
        assert_refused(&folder, "train net.toml", cause);
    }
    assert_eq!(listing(&folder), ["games0.binpack", "net.toml"]);
}

#[test]
fn names_in_a_config_are_read_in_any_case() {
    let keys =
        "network.activation = 'CReLU'\noptimizer.kind = 'Ranger'\nlr = { schedule = 'Cosine', start = 0.01, end = 0 }";
    let [typed, plain] = [keys, &keys.to_lowercase()].map(|keys| {
        let folder = project(keys);
        run(&folder, "train net.toml");
        read(&folder, "checkpoints/net-2/raw.bin")
    });
    assert!(typed == plain);
}

#[test]
fn the_example_config_has_the_defaults_and_its_comments_are_valid() {
    let folder = project("");
    let shorten = |text: String| {
        let text = text.replace("data/games.binpack", "games0.binpack").replace("data/test.bf", "games0.binpack");
        text.replace("= 6104", "= 1").replace("= 16384", "= 16").replace("superbatches = 40", "superbatches = 20")
    };
    let example = shorten(run(&folder, "config"));
    let uncommented = |line: &str| {
        let plain = line.strip_prefix("# ").filter(|rest| {
            let key = rest.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '));
            key || rest.starts_with(['[', ']']) || rest.starts_with("    {")
        });
        let clashes =
            ["generate", "start_from", "format"].iter().any(|key| plain.is_some_and(|line| line.starts_with(key)));
        format!("{}\r\n", plain.filter(|_| !clashes).unwrap_or(line))
    };
    let bare = "name = 'bare'\ndata.files = ['games0.binpack']\n\
        training = { superbatches = 20, batches_per_superbatch = 1, batch_size = 16 }";
    let full = format!("\u{feff}{}", example.lines().map(uncommented).collect::<String>().replace("\"net\"", "'full'"));
    for text in [&*example, bare, &*full] {
        fs::write(folder.path().join("net.toml"), text).unwrap();
        run(&folder, "train net.toml");
    }
    assert!(read(&folder, "checkpoints/net-20/raw.bin") == read(&folder, "checkpoints/bare-20/raw.bin"));
    assert!(read(&folder, "checkpoints/full-20/quantised.bin").starts_with(b"NNUE\x01\0\0\0"));
    run(&folder, "eval checkpoints/full-20 startpos");
}

#[test]
fn a_network_is_trained_evaluated_exported_and_trained_on() {
    let folder = project("export.every = 1\n");
    let log = run(&folder, "train net.toml");
    assert!(
        log.contains("superbatch 2/2  loss 0.")
            && log.contains("validation 0.")
            && log.contains("error of quantising: "),
        "{log}"
    );
    assert_eq!(
        listing(folder.path().join("checkpoints/net-2")),
        ["log.txt", "optimiser_state", "quantised.bin", "quantised.json", "raw.bin"]
    );
    assert!(read(&folder, "checkpoints/net/loss.svg").starts_with(b"<svg"));
    let report = fs::read_to_string(folder.path().join("checkpoints/net/report.html")).unwrap();
    assert!(report.contains("finished after step 80") && report.contains("val_loss"));
    assert!(listing(folder.path().join("checkpoints/net")).iter().any(|name| name.starts_with("events.out.tfevents.")));
    assert_eq!(logged_losses(folder.path().join("checkpoints/net/log.txt")).0, ["1,32", "1,40", "2,32", "2,40"]);

    let fen = "4k3/8/8/8/8/8/4P3/Q3K3 b - - 0 1";
    let score = run(&folder, &format!("eval checkpoints/net-2/quantised.bin {fen}"));
    assert_eq!(
        output(
            &mut command(&folder, "eval checkpoints/net-2 -"),
            &format!("\u{feff}{fen} | 5 | 1.0\r\n\r\n{fen},5,1\r{fen}")
        ),
        score.repeat(3)
    );
    let both: Vec<f64> = run(&folder, &format!("eval --float checkpoints/net-2 {fen}"))
        .split_whitespace()
        .map(|n| n.parse().unwrap())
        .collect();
    assert!(both[0].to_string() == score.trim() && (both[0] - both[1]).abs() < 10.0);
    assert_refused(&folder, "eval checkpoints/net-2 8/8/8 w", "\"8/8/8 w\" is not a FEN: the board has 3 ranks");

    let quantised = read(&folder, "checkpoints/net-2/quantised.bin");
    fs::write(folder.path().join("bullet.bin"), &quantised).unwrap();
    assert_refused(&folder, "eval bullet.bin startpos", "give its --config");
    assert_eq!(run(&folder, &format!("eval bullet.bin --config net.toml {fen}")), score);
    fs::write(folder.path().join("bullet.bin"), &quantised[..500]).unwrap();
    assert_refused(&folder, "eval bullet.bin startpos --config net.toml", "bullet.bin: it ends at byte offset 500");

    for (i, from) in ["", "--from checkpoints/net-2", "--from checkpoints/net-2/raw.bin"].into_iter().enumerate() {
        assert!(run(&folder, &format!("export net.toml -o out{i} {from}")).contains("error of quantising: "));
        assert!(read(&folder, &format!("out{i}/quantised.bin")) == quantised);
    }

    let write = |text: String| fs::write(folder.path().join("net.toml"), text).unwrap();
    write(CONFIG.replace("superbatches = 2", "superbatches = 3"));
    assert!(run(&folder, "train net.toml").contains("resuming checkpoints/net after batch 40 of superbatch 2"));
    write(CONFIG.replace("superbatches = 2", "superbatches = 6, first_superbatch = 5"));
    assert_refused(&folder, "train net.toml", "has only come to superbatch 3, so it cannot go on with superbatch 5");
    write(format!("{CONFIG}optimizer.kind = 'ranger'"));
    assert_refused(&folder, "train net.toml", "optimizer.kind was \"adamw\", but is now \"ranger\"");
    write(format!("{CONFIG}network.activation = 'crelu'"));
    assert_refused(&folder, "export net.toml", "trained with network.activation = screlu, but the config has crelu");
    assert!(run(&folder, "train net.toml --restart").contains("superbatch 1/2"));
    write(CONFIG.replace(
        "training = {",
        "name = 'b'\nlr = 0\ntraining = { start_from = 'checkpoints/net.old-1/net-3', first_superbatch = 2,",
    ));
    assert!(!run(&folder, "train net.toml").contains("superbatch 1/2"));
    assert!(read(&folder, "checkpoints/b-2/raw.bin") == read(&folder, "checkpoints/net.old-1/net-3/raw.bin"));
}

#[test]
fn an_export_that_overflows_is_an_error_and_loses_no_training() {
    let folder = project("export.list = [{ tensor = 'l1w', type = 'i8', scale = 9000 }]");
    assert_refused(&folder, "train net.toml", "cannot export `l1w`");
    assert_refused(&folder, "export net.toml", "cannot export `l1w`");
    assert_eq!(listing(folder.path().join("checkpoints")), ["net"]);
    fs::write(folder.path().join("net.toml"), CONFIG).unwrap();
    let log = run(&folder, "train net.toml");
    assert!(log.contains("exported checkpoints/net-2") && !log.contains("superbatch 2/2"), "{log}");
}

#[cfg(unix)]
#[test]
fn a_signal_saves_the_run() {
    let folder = project("");
    fs::write(folder.path().join("net.toml"), CONFIG.replace("superbatches = 2", "superbatches = 100000")).unwrap();
    let mut child = command(&folder, "train net.toml").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.find(|line| line.starts_with("superbatch 1/")).unwrap();
    output(std::process::Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]), "");
    assert!(lines.any(|line| line.starts_with("stopped after batch ")));
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(run(&folder, "export net.toml").starts_with("exported checkpoints/net/step-"));
}

#[test]
fn a_run_and_an_export_of_format_1_are_still_read() {
    let (fixture, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1"), tempfile::tempdir().unwrap());
    assert_eq!(run(&fixture, "eval net-1 startpos 4k3/8/8/8/8/8/8/QQ2K3 b"), "123\n-234\n");
    fs::create_dir(folder.path().join("net")).unwrap();
    for file in ["net.toml", "games.vf", "net/step-000000050.safetensors"] {
        fs::copy(fixture.join(file), folder.path().join(file)).unwrap();
    }
    let longer = fs::read_to_string(fixture.join("net.toml")).unwrap().replace("superbatches = 1", "superbatches = 2");
    fs::write(folder.path().join("net.toml"), longer + "export.every = 1").unwrap();
    assert!(run(&folder, "train net.toml").contains("resuming ./net after batch 50 of superbatch 1"));
    assert!(read(&folder, "net-1/quantised.bin") == read(&fixture, "net-1/quantised.bin"));
}
