//! Data, and ways to run the command.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use sintered_nnue::SelfPlay;
use sintered_nnue::chess::Position;
use sintered_nnue::formats::{Filter, Format, Reader, Writer};
use tempfile::TempDir;

pub const FORMATS: [Format; 5] = [Format::Bullet, Format::Marlin, Format::Text, Format::Viri, Format::Binpack];

/// About 3,000 positions.
pub static POSITIONS: LazyLock<Vec<Position>> =
    LazyLock::new(|| SelfPlay::new(30, 1).positions(&Filter::default()).unwrap());

/// Writes self-played games into `folder`, under a name whose extension tells the format.
pub fn games(folder: impl AsRef<Path>, format: Format, count: usize, seed: u64) -> PathBuf {
    let path = folder.as_ref().join(format!("games{seed}.{format}"));
    let mut writer = Writer::overwrite(&path, format).unwrap();
    SelfPlay::new(count, seed).for_each(|entry| writer.write(entry)).unwrap();
    writer.finish().unwrap();
    path
}

/// Each entry as a line of text.
pub fn lines(bytes: impl Into<Vec<u8>>, format: Format) -> sintered::Result<Vec<String>> {
    let mut lines = Vec::new();
    Reader::from_bytes("sample", bytes.into(), format)?.for_each(|entry| lines.push(entry.to_string()))?;
    Ok(lines)
}

pub fn positions(path: impl AsRef<Path>) -> Vec<Position> {
    let (mut reader, mut positions) = (Reader::open(&path, Format::of(&path).unwrap()).unwrap(), Vec::new());
    reader.for_each(|entry| positions.push(entry.position())).unwrap();
    positions
}

/// For comparing lists whose order does not matter.
pub fn sorted(positions: &[Position]) -> Vec<String> {
    let mut lines: Vec<_> = positions.iter().map(Position::to_string).collect();
    lines.sort();
    lines
}

/// The names in a folder, in order.
pub fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = folder.as_ref().read_dir().unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
pub fn assert_fails<T>(outcome: sintered::Result<T>, expected: &str) {
    let message = outcome.map(drop).expect_err(expected).to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

/// The command with these words for arguments, to be run in `folder`.
pub fn command(folder: impl AsRef<Path>, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sintered-nnue"));
    command.current_dir(folder).args(words.split_whitespace());
    command
}

/// What a program that succeeds prints for a short input.
#[track_caller]
pub fn output(command: &mut Command, input: &str) -> String {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn run(folder: impl AsRef<Path>, words: &str) -> String {
    output(&mut command(folder, words), "")
}

pub const CONFIG: &str = "network.hidden = 8
data.files = ['games0.binpack']
validation.positions = 200
training = { superbatches = 2, batches_per_superbatch = 40, batch_size = 64 }
";

/// A folder with games, and `net.toml` with these lines more.
pub fn project(more: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    games(&folder, Format::Binpack, 20, 0);
    fs::write(folder.path().join("net.toml"), format!("{CONFIG}{more}")).unwrap();
    folder
}

#[track_caller]
pub fn assert_refused(folder: impl AsRef<Path>, words: &str, cause: &str) {
    let output = command(folder, words).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(cause), "`{words}` gave {}: {message}", output.status);
}

pub fn read(folder: impl AsRef<Path>, file: &str) -> Vec<u8> {
    fs::read(folder.as_ref().join(file)).unwrap()
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// The `superbatch,batch` and the loss of each line of a log in bullet's format.
pub fn logged_losses(path: impl AsRef<Path>) -> (Vec<String>, Vec<f32>) {
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().map(|line| line.rsplit_once(',').unwrap());
    lines.map(|(moment, loss)| (moment.to_owned(), loss.parse::<f32>().unwrap())).unzip()
}

#[track_caller]
pub fn assert_near(got: &[f32], want: &[f32], tolerance: f32) {
    assert!(got.len() == want.len() && !got.is_empty(), "there are {} values, not {}", got.len(), want.len());
    for (got, want) in got.iter().zip(want) {
        assert!((got - want).abs() <= tolerance, "{got} is not {want}");
    }
}

/// Every file and folder below `folder`, with the files' contents.
pub fn tree(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for name in listing(&folder) {
        let path = folder.as_ref().join(&name);
        if path.is_dir() {
            all.extend(tree(&path).into_iter().map(|(inner, bytes)| (Path::new(&name).join(inner), bytes)));
        }
        all.insert(name.into(), if path.is_dir() { Vec::new() } else { fs::read(path).unwrap() });
    }
    all
}

/// As [`assert_refused`], and that nothing in the folder has changed.
#[track_caller]
pub fn assert_refused_cleanly(folder: impl AsRef<Path>, words: &str, cause: &str) {
    let before = tree(&folder);
    assert_refused(&folder, words, cause);
    assert!(tree(&folder) == before, "`{words}` changed the folder");
}
