//! Saving where something is already: permissions, links, pipes, and what killed or running writers have there.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use sintered::io::{TokenFormat, save_sharded, write_tokens};
use sintered::prelude::*;

const INDEX: &str = "model.safetensors.index.json";

fn holding(value: f32) -> Vec<Param> {
    (0..2).map(|_| Param::new(Tensor::new([value]))).collect()
}

fn loaded(path: &Path) -> f64 {
    let state = holding(0.0);
    load(&state, path).unwrap();
    assert_eq!(state[0].tensor().item(), state[1].tensor().item());
    state[0].tensor().item()
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn make_read_only(path: &Path) {
    let mut permissions = fs::metadata(path).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(path, permissions).unwrap();
}

#[test]
fn a_read_only_file_is_not_saved_over() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    save(&holding(1.0), &path).unwrap();
    make_read_only(&path);
    let message = save(&holding(2.0), &path).unwrap_err().to_string();
    assert!(message.contains("weights: it is read-only; make it writable"), "{message}");
    assert_eq!((loaded(&path), names(folder.path()).len()), (1.0, 1));
}

/// Saves in the form that the name asks for.
fn save_as(name: &str, value: f32, folder: &Path) -> sintered::Result<()> {
    let (state, path) = (holding(value), folder.join(name));
    if name == INDEX { save_sharded(&state, path, 4) } else { save(&state, path) }
}

#[test]
fn a_folder_gives_the_weights_that_were_saved_last_in_whatever_form() {
    let forms = ["model.safetensors", INDEX, "pytorch_model.bin"];
    for order in 0..27 {
        let folder = tempfile::tempdir().unwrap();
        for (value, form) in [(1.0, forms[order % 3]), (2.0, forms[order / 3 % 3]), (3.0, forms[order / 9])] {
            save_as(form, value, folder.path()).unwrap();
            assert_eq!(loaded(folder.path()), f64::from(value), "{:?}", names(folder.path()));
            let shards = names(folder.path()).into_iter().filter(|name| name.contains("-of-")).count();
            assert!(shards <= 2, "{:?}", names(folder.path()));
        }
    }
}

#[test]
fn other_weights_are_set_aside_and_the_same_weights_stay() {
    let folder = tempfile::tempdir().unwrap();
    for form in ["model.safetensors", INDEX, "pytorch_model.bin"] {
        save_as(form, 1.0, folder.path()).unwrap();
    }
    save_as("other.safetensors", 2.0, folder.path()).unwrap();
    assert!(!names(folder.path()).iter().any(|name| name.ends_with(".superseded")));

    save_as(INDEX, 3.0, folder.path()).unwrap();
    assert_eq!(loaded(&folder.path().join("model.safetensors.superseded")), 1.0);
    assert!(!folder.path().join("model.safetensors").exists());
}

#[test]
fn a_read_only_index_or_shard_is_not_saved_over() {
    for protected in [INDEX, "model-00002-of-00002.safetensors"] {
        let folder = tempfile::tempdir().unwrap();
        save_as(INDEX, 1.0, folder.path()).unwrap();
        make_read_only(&folder.path().join(protected));
        let message = save_as(INDEX, 2.0, folder.path()).unwrap_err().to_string();
        assert!(message.contains(&format!("{protected}: it is read-only")), "{message}");
        assert_eq!((loaded(folder.path()), names(folder.path()).len()), (1.0, 3));
    }
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

    use super::*;

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().permissions().mode() & 0o777
    }

    #[test]
    fn a_file_that_is_saved_over_keeps_its_mode() {
        let folder = tempfile::tempdir().unwrap();
        let (path, plain) = (folder.path().join("weights"), folder.path().join("plain"));
        save(&holding(1.0), &path).unwrap();
        fs::write(&plain, "").unwrap();
        assert_eq!(mode(&path), mode(&plain));
        for wanted in [0o600, 0o666, 0o750] {
            fs::set_permissions(&path, PermissionsExt::from_mode(wanted)).unwrap();
            save(&holding(2.0), &path).unwrap();
            assert_eq!((mode(&path), loaded(&path)), (wanted, 2.0));
        }
    }

    #[test]
    fn a_save_through_links_replaces_their_target_and_keeps_them() {
        let folder = tempfile::tempdir().unwrap();
        let [outer, inner, target] = ["latest", "runs/latest", "runs/weights"].map(|name| folder.path().join(name));
        fs::create_dir(folder.path().join("runs")).unwrap();
        symlink("runs/latest", &outer).unwrap();
        symlink("weights", &inner).unwrap();
        // The first save finds no target yet.
        for value in [1.0, 2.0] {
            save(&holding(value), &outer).unwrap();
            assert!(outer.is_symlink() && inner.is_symlink());
            assert_eq!(loaded(&target), f64::from(value));
        }

        let circle = folder.path().join("circle");
        symlink("circle", &circle).unwrap();
        assert!(save(&holding(1.0), &circle).is_err() && circle.is_symlink());
    }

    #[test]
    fn shards_follow_a_link_to_their_index_and_take_its_mode() {
        let [real, linked] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        save_as(INDEX, 1.0, real.path()).unwrap();
        fs::set_permissions(real.path().join(INDEX), PermissionsExt::from_mode(0o600)).unwrap();
        symlink(real.path().join(INDEX), linked.path().join(INDEX)).unwrap();
        save_as(INDEX, 2.0, linked.path()).unwrap();
        assert_eq!([loaded(real.path()), loaded(linked.path())], [2.0; 2]);
        let modes: Vec<_> = names(real.path()).iter().map(|name| mode(&real.path().join(name))).collect();
        assert_eq!(modes, [0o600; 3]);
    }

    #[test]
    fn a_broken_link_to_a_folders_weights_does_not_make_way_for_others() {
        let folder = tempfile::tempdir().unwrap();
        save_as("pytorch_model.bin", 1.0, folder.path()).unwrap();
        symlink("absent", folder.path().join("model.safetensors")).unwrap();
        assert!(load(&holding(0.0), folder.path()).unwrap_err().to_string().contains("model.safetensors: "));
    }

    #[test]
    fn a_save_to_a_pipe_is_refused_and_leaves_the_pipe() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let message = save(&holding(1.0), &pipe).unwrap_err().to_string();
        assert!(message.contains("a pipe or a device, not a plain file"), "{message}");
        assert!(fs::metadata(&pipe).unwrap().file_type().is_fifo());
    }
}

#[test]
fn a_save_removes_the_temporary_file_of_a_killed_writer_but_not_of_a_live_one() {
    const FOLDER: &str = "SINTERED_TEST_STALLED_WRITER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let stall = std::iter::from_fn(|| {
            println!("writing");
            std::io::stdin().lines().next().map(|_| 0)
        });
        return write_tokens(stall, TokenFormat::U16, Path::new(&folder).join("tokens")).unwrap();
    }

    let folder = tempfile::tempdir().unwrap();
    let mut writer = crate::checks::rerun_test("")
        .env(FOLDER, folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = BufReader::new(writer.stdout.take().unwrap()).lines();
    assert!(output.any(|line| line.unwrap().ends_with("writing")));
    let temporary = names(folder.path()).remove(0);

    save(&holding(1.0), folder.path().join("weights")).unwrap();
    assert_eq!(names(folder.path()), [&temporary, "weights"]);

    writer.kill().unwrap();
    writer.wait().unwrap();
    fs::write(folder.path().join(".sintered-config"), "a file of the user's").unwrap();
    save(&holding(2.0), folder.path().join("weights")).unwrap();
    assert_eq!(names(folder.path()), [".sintered-config", "weights"]);
}

#[test]
fn threads_that_save_into_one_folder_do_not_disturb_each_other() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..25).for_each(|_| save(&holding(1.0), &path).unwrap()));
        }
    });
    assert_eq!((loaded(&path), names(folder.path()).len()), (1.0, 1));
}
