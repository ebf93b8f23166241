//! Single requests to the hub through `hf-hub`, to which this adds timeouts, a check of the length and a progress bar.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use hf_hub::progress::{DownloadEvent, FileStatus, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, HFResult, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::runtime::{Builder, Runtime};

use super::cache::discard;

/// How often a request is checked for a timeout.
const TICK: Duration = Duration::from_millis(200);

pub(super) struct HubClient {
    repository: HFRepository<RepoTypeModel>,
    /// It is there until the client is dropped.
    runtime: Option<Runtime>,
}

pub(super) enum HubFailure {
    Hub(HFError),
    NoSuchModel,
    /// It holds the name of the environment variable that sets the timeout.
    Timeout(&'static str),
    WrongLength {
        found: u64,
        promised: u64,
    },
}

impl HubClient {
    pub fn new(name: &str) -> Result<Self, String> {
        let (owner, model) = hf_hub::split_id(name);
        // The caller retries, once it has seen that the cache cannot serve.
        let client = HFClient::builder().retry_max_attempts(0).build().map_err(|cause| cause.to_string())?;
        let runtime = Builder::new_current_thread().enable_all().build().map_err(|cause| cause.to_string())?;
        Ok(Self { repository: client.model(owner, model), runtime: Some(runtime) })
    }

    /// The commit that a revision stands for, if the hub names it in its answer about `file`.
    pub fn latest_commit(&self, revision: &str, file: &str) -> Result<Option<String>, HubFailure> {
        let request = self.repository.get_file_metadata().filepath(file).revision(revision).send();
        match self.with_timeout(request, &FileTransfer::new(file))? {
            Ok(metadata) => Ok(Some(metadata.commit_hash)),
            Err(HFError::EntryNotFound { .. } | HFError::MalformedResponse { .. }) => Ok(None),
            Err(cause) => Err(HubFailure::Hub(cause)),
        }
    }

    /// Brings a file into the cache. `None` if the hub says that there is none.
    pub fn download(&self, revision: &str, file: &str) -> Result<Option<PathBuf>, HubFailure> {
        let transfer = Arc::new(FileTransfer::new(file));
        let request = self.repository.download_file().filename(file).revision(revision);
        let path = match self.with_timeout(request.progress(Progress::from(transfer.clone())).send(), &transfer)? {
            Ok(path) => path,
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            Err(cause) => return Err(HubFailure::Hub(cause)),
        };
        // `hf-hub` keeps whatever body it is sent, be that an error page or a stream that ended early.
        let on_disk = |cause| HubFailure::Hub(HFError::Io(cause));
        let found = fs::metadata(&path).map_err(on_disk)?.len();
        match transfer.size.get() {
            Some(&promised) if promised > 0 && promised != found => {
                discard(&path).map_err(on_disk)?;
                Err(HubFailure::WrongLength { found, promised })
            }
            _ => Ok(Some(path)),
        }
    }

    /// Runs a request, and cancels it if nothing has arrived for too long.
    fn with_timeout<T: Send>(
        &self,
        request: impl Future<Output = HFResult<T>> + Send,
        transfer: &FileTransfer,
    ) -> Result<HFResult<T>, HubFailure> {
        let watch = async {
            let mut request = std::pin::pin!(request);
            loop {
                if let Ok(answer) = tokio::time::timeout(TICK, &mut request).await {
                    return Ok(answer);
                }
                transfer.check_timeout()?;
            }
        };
        // The caller's thread may belong to another runtime, where this one cannot run.
        let runtime = self.runtime.as_ref().expect("the client is alive");
        let ended = thread::scope(|scope| scope.spawn(|| runtime.block_on(watch)).join());
        ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for HubClient {
    /// A plain drop would wait for whatever a cancelled request left running.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl HubFailure {
    /// Whether another attempt may succeed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Hub(HFError::Http { context }) => context.status.is_server_error() || context.status.as_u16() == 408,
            Self::Hub(HFError::Request { .. } | HFError::RateLimited { .. }) => true,
            Self::Hub(HFError::CacheLockTimeout { .. } | HFError::Xet { .. }) => true,
            Self::Timeout(_) | Self::WrongLength { .. } => true,
            Self::Hub(_) | Self::NoSuchModel => false,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Hub(HFError::RateLimited { retry_after, .. }) => *retry_after,
            _ => None,
        }
    }
}

impl fmt::Display for HubFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ACCESS: &str = "there is no such folder, and the hub has no such model or denies access to it; \
                              a private or gated one needs HF_TOKEN";
        match self {
            Self::NoSuchModel => f.write_str(ACCESS),
            Self::Hub(
                cause @ (HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. }),
            ) => {
                write!(f, "{ACCESS} ({cause})")
            }
            Self::Hub(cause) => write!(f, "it is not in the cache, and cannot be downloaded: {cause}"),
            Self::Timeout(variable) => write!(f, "the hub has timed out; {variable} sets how many seconds it gets"),
            Self::WrongLength { found, promised } => {
                write!(f, "the download gave {found} bytes where {promised} were promised; try again")
            }
        }
    }
}

/// One file's download: the size that the server promised, and a bar once bytes flow.
struct FileTransfer {
    file: String,
    size: OnceLock<u64>,
    bar: OnceLock<ProgressBar>,
    last_heard: Mutex<Instant>,
}

impl FileTransfer {
    fn new(file: &str) -> Self {
        Self { file: file.into(), size: OnceLock::new(), bar: OnceLock::new(), last_heard: Mutex::new(Instant::now()) }
    }

    /// The timeouts have the names and the default that they have in `huggingface_hub`.
    fn check_timeout(&self) -> Result<(), HubFailure> {
        let variable = if self.size.get().is_some() { "HF_HUB_DOWNLOAD_TIMEOUT" } else { "HF_HUB_ETAG_TIMEOUT" };
        let seconds = std::env::var(variable).ok().and_then(|text| text.trim().parse().ok());
        let limit = Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(10));
        let silence = self.last_heard.lock().unwrap_or_else(PoisonError::into_inner).elapsed();
        if silence > limit { Err(HubFailure::Timeout(variable)) } else { Ok(()) }
    }

    fn show(&self, done: u64, total: u64) {
        let new = || {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
            let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
            bar.with_message(self.file.clone()).with_finish(ProgressFinish::AndClear)
        };
        self.bar.get_or_init(new).set_position(done);
    }
}

impl ProgressHandler for FileTransfer {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        // Xet storage reports ten times a second whether bytes flow or not, and has timeouts of its own.
        *self.last_heard.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        match event {
            DownloadEvent::Start { total_bytes, .. } => _ = self.size.set(*total_bytes),
            DownloadEvent::Progress { files } => {
                let flowing = files.iter().filter(|file| file.status == FileStatus::InProgress);
                flowing.for_each(|file| self.show(file.bytes_completed, file.total_bytes));
            }
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => {
                self.show(*bytes_completed, *total_bytes);
            }
            DownloadEvent::Complete => {}
        }
    }
}
