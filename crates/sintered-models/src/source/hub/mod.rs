//! The files of a model on the Hugging Face Hub, by way of the cache that its own libraries use.

mod cache;
mod client;

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::time::Duration;

use cache::{CacheLookup, HubCache};
use client::{HubClient, HubFailure};
use sintered::{Error, Result};

use super::IfUnknown;

/// The pause before each further attempt at a download.
const PAUSES_MS: [u64; 5] = [250, 500, 1000, 2000, 4000];
/// The longest `Retry-After` that is obeyed.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How the hub has behaved since the repository was opened.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HubContact {
    Untried,
    Answered,
    Failed,
}

pub(super) struct Repository {
    name: String,
    revision: String,
    /// `None` in offline mode.
    client: Option<HubClient>,
    cache: HubCache,
    /// The commit that the first file came from. The others come from it too, even if the branch moves meanwhile.
    commit: OnceCell<String>,
    contact: Cell<HubContact>,
}

fn is_offline() -> bool {
    let set = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let value = set("HF_HUB_OFFLINE").or_else(|| set("TRANSFORMERS_OFFLINE")).unwrap_or_default();
    ["1", "on", "true", "yes"].contains(&value.trim().to_ascii_lowercase().as_str())
}

impl Repository {
    pub fn new(name: &str, revision: Option<&str>) -> Result<Self> {
        let client =
            (!is_offline()).then(|| HubClient::new(name)).transpose().map_err(|cause| Error::file(name, cause))?;
        let revision = revision.unwrap_or("main");
        Ok(Self {
            name: name.into(),
            revision: revision.into(),
            contact: Cell::new(if client.is_some() { HubContact::Untried } else { HubContact::Failed }),
            client,
            cache: HubCache::of(name),
            commit: if cache::is_commit(revision) { OnceCell::from(revision.to_owned()) } else { OnceCell::new() },
        })
    }

    /// The cached file, downloaded first if need be. `None` if the repository has no such file.
    pub fn fetch(&self, file: &str, if_unknown: IfUnknown) -> Result<Option<PathBuf>> {
        let error = |cause: String| Error::file(format!("{}/{file}", self.name), cause);
        // A branch may have moved, but the files of a commit never change.
        let trusts_cache = self.commit.get().is_some() || self.contact.get() == HubContact::Failed;
        if trusts_cache && let Some(answer) = self.without_hub(file, if_unknown) {
            return Ok(answer);
        }
        let Some(client) = &self.client else {
            let remedy = "load the model once without it, or give the folder that holds its files";
            return Err(error(format!("it is not in the cache, and HF_HUB_OFFLINE is set; {remedy}")));
        };
        let mut pauses = PAUSES_MS.into_iter().map(Duration::from_millis);
        loop {
            let failure = match self.download(client, file) {
                Ok(answer) => {
                    self.contact.set(HubContact::Answered);
                    return Ok(answer);
                }
                Err(failure) => failure,
            };
            if self.contact.get() == HubContact::Untried {
                self.contact.set(HubContact::Failed);
            }
            if let Some(answer) = self.without_hub(file, if_unknown) {
                return Ok(answer);
            }
            let Some(pause) = pauses.next().filter(|_| failure.is_transient()) else {
                return Err(error(failure.to_string()));
            };
            std::thread::sleep(failure.retry_after().map_or(pause, |asked| asked.clamp(pause, LONGEST_PAUSE)));
            self.cache.wait_for_other_downloads();
        }
    }

    /// What [`Repository::fetch`] should return, if the cache alone can tell.
    fn without_hub(&self, file: &str, if_unknown: IfUnknown) -> Option<Option<PathBuf>> {
        let commit = self.commit.get().cloned().or_else(|| self.cache.commit_of(&self.revision))?;
        let may_assume = if_unknown == IfUnknown::AssumeAbsent && self.contact.get() == HubContact::Failed;
        let answer = match self.cache.look_up(&commit, file) {
            CacheLookup::Found(path) => Some(path),
            CacheLookup::Absent => None,
            CacheLookup::Unknown if may_assume && self.commit.get().is_some() => None,
            CacheLookup::Unknown => return None,
        };
        self.commit.get_or_init(|| commit);
        Some(answer)
    }

    /// Makes one attempt at a download.
    fn download(&self, client: &HubClient, file: &str) -> Result<Option<PathBuf>, HubFailure> {
        // `hf-hub` would stay at the cached commit for as long as this one file is unchanged.
        let latest = match self.commit.get() {
            Some(commit) => Some(commit.clone()),
            None => client.latest_commit(&self.revision, file)?.filter(|commit| cache::is_commit(commit)),
        };
        let path = client.download(latest.as_ref().unwrap_or(&self.revision), file)?;
        let Some(commit) = latest.or_else(|| self.cache.commit_of(&self.revision)) else { return Ok(path) };
        if path.is_none() {
            // The files of a commit never change. So if this one is cached, "not found" must have meant the repository.
            if matches!(self.cache.look_up(&commit, file), CacheLookup::Found(_)) {
                return Err(HubFailure::NoSuchModel);
            }
            self.cache.note_absent(&commit, file);
        }
        self.cache.note_commit(&self.revision, &commit);
        self.commit.get_or_init(|| commit);
        Ok(path)
    }
}
