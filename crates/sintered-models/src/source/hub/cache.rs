//! One model's folder in the cache of `huggingface_hub`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::disk::write_text;

pub(super) struct HubCache {
    folder: PathBuf,
    locks: PathBuf,
}

pub(super) enum CacheLookup {
    Found(PathBuf),
    /// The model is known to lack the file.
    Absent,
    Unknown,
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

impl HubCache {
    pub fn of(model: &str) -> Self {
        let (root, name) = (hf_hub::resolve_cache_dir(), format!("models--{}", model.replace('/', "--")));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commit at which a branch or a tag was last seen.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn look_up(&self, commit: &str, file: &str) -> CacheLookup {
        let path = self.folder.join("snapshots").join(commit).join(file);
        if path.exists() {
            return CacheLookup::Found(path);
        }
        let is_unlisted = self.listing(commit).is_some_and(|files| files.value(file).is_none());
        if is_unlisted || self.absence_marker(commit, file).exists() {
            CacheLookup::Absent
        } else {
            CacheLookup::Unknown
        }
    }

    /// The list of a commit's files, which `hf download` leaves.
    fn listing(&self, commit: &str) -> Option<Config> {
        let tree = Config::read(&self.folder.join(format!("trees/{commit}.json"))).ok()?;
        let is_known_format = tree.value("format_version").is_some_and(|version| version == 1);
        tree.section("files").ok().filter(|_| is_known_format)
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn note_absent(&self, commit: &str, file: &str) {
        note(&self.absence_marker(commit, file), "");
    }

    pub fn note_commit(&self, revision: &str, commit: &str) {
        if !is_commit(revision) && self.commit_of(revision).as_deref() != Some(commit) {
            note(&self.folder.join("refs").join(revision), commit);
        }
    }

    /// Returns once each file of the model that another process is downloading has arrived or failed.
    pub fn wait_for_other_downloads(&self) {
        for lock in fs::read_dir(&self.locks).into_iter().flatten().flatten() {
            // A lock that cannot be taken here is reported by the download that needs it.
            _ = File::open(lock.path()).and_then(|lock| lock.lock_shared());
        }
    }
}

/// Writes a marker or a ref. Those only help later loads, so this one need not fail if the cache is read-only.
fn note(path: &Path, text: &str) {
    _ = write_text(path, text);
}

/// Removes a cached file and, where the system has links, its link.
pub(super) fn discard(path: &Path) -> std::io::Result<()> {
    fs::remove_file(fs::canonicalize(path)?)?;
    if path.is_symlink() { fs::remove_file(path) } else { Ok(()) }
}
