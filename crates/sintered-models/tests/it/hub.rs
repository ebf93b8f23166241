//! Downloads, from a stand-in for the hub on the loopback interface.
//!
//! The client reads its settings from the environment, so each load runs in a process of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::json;
use sintered::io::save_sharded;
use sintered_models::prelude::*;
use tempfile::TempDir;

use crate::fixtures::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Conduct {
    Serves,
    /// Gives this status, whatever it is asked.
    Answers(&'static str),
    /// Takes a request, and says nothing.
    Ignores,
    // The rest is what it does when it is asked for the weights themselves.
    HangsUp,
    /// With no length given, so that the end looks like the file's.
    EndsEarly,
    SendsErrorPage,
    /// Sends their start, and then nothing.
    Stalls,
}

struct State {
    conduct: Conduct,
    /// How often it misbehaves before it serves again.
    lapses: usize,
    commit: &'static str,
    /// The file of each request so far.
    requests: Vec<String>,
    /// Whether a client sat out a silence without hanging up.
    waited_in_vain: bool,
}

/// A server with one model, and an empty cache.
struct Hub {
    model: &'static str,
    served: TempDir,
    home: TempDir,
    endpoint: String,
    state: Arc<Mutex<State>>,
}

fn respond(mut stream: TcpStream, folder: PathBuf, state: &Mutex<State>) -> std::io::Result<()> {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let has_header = |header: &str| lines.iter().any(|line| line.eq_ignore_ascii_case(header));
    let file = path.split_once("/resolve/").and_then(|(_, rest)| rest.split_once('/')).unwrap().1;
    let (conduct, commit) = {
        let mut state = state.lock().unwrap();
        state.requests.push(file.into());
        let sends_weights = method == "GET" && file.ends_with(".safetensors");
        let lapse =
            state.lapses > 0 && (sends_weights || matches!(state.conduct, Conduct::Answers(_) | Conduct::Ignores));
        state.lapses -= usize::from(lapse);
        (if lapse { state.conduct } else { Conduct::Serves }, state.commit)
    };
    let mut reply = |status: &str, headers: &str, body: &[u8]| {
        write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\n{headers}\r\n")?;
        stream.write_all(if method == "GET" { body } else { &[] })
    };
    if !has_header("authorization: Bearer secret") {
        return reply("401 Unauthorized", "", b"");
    }
    let body = fs::read(folder.join(file)).ok();
    let checksum = body.iter().flatten().map(|&byte| u64::from(byte)).sum::<u64>();
    let (commit, etag) = (format!("x-repo-commit: {commit}\r\n"), format!("\"{}-{checksum}\"", file.replace('/', "-")));
    let headers = format!("{commit}etag: {etag}\r\ncontent-length: {}\r\n", body.as_ref().map_or(0, Vec::len));
    match (conduct, body) {
        (Conduct::Answers(status), _) => reply(status, "", b""),
        (Conduct::Ignores, _) => Ok(()),
        (_, None) => reply("404 Not Found", &commit, b""),
        _ if has_header(&format!("if-none-match: {etag}")) => reply("304 Not Modified", &commit, b""),
        (Conduct::Serves, Some(body)) => reply("200 OK", &headers, &body),
        (Conduct::HangsUp | Conduct::Stalls, Some(body)) => reply("200 OK", &headers, &body[..99]),
        (Conduct::EndsEarly, Some(body)) => reply("200 OK", "", &body[..99]),
        (Conduct::SendsErrorPage, _) => reply("403 Forbidden", "", b"<html>expired</html>"),
    }?;
    if matches!(conduct, Conduct::Ignores | Conduct::Stalls) {
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        if stream.read(&mut [0]).is_err_and(|error| error.kind() != std::io::ErrorKind::ConnectionReset) {
            state.lock().unwrap().waited_in_vain = true;
        }
    }
    Ok(())
}

impl Hub {
    fn with(model: &'static str) -> Self {
        let (listener, served) = (TcpListener::bind("127.0.0.1:0").unwrap(), copy_of(model));
        let state =
            State { conduct: Conduct::Serves, lapses: 0, commit: COMMIT, requests: vec![], waited_in_vain: false };
        let (endpoint, state) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(state)));
        let (folder, shared) = (served.path().to_owned(), state.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (folder, state) = (folder.clone(), shared.clone());
                thread::spawn(move || respond(stream, folder, &state));
            }
        });
        Self { model, served, home: tempfile::tempdir().unwrap(), endpoint, state }
    }

    fn sometimes(&self, conduct: Conduct, lapses: usize) -> &Self {
        let mut state = self.state.lock().unwrap();
        (state.conduct, state.lapses) = (conduct, lapses);
        self
    }

    fn always(&self, conduct: Conduct) -> &Self {
        self.sometimes(conduct, usize::MAX)
    }

    /// Loads the model in another process, and checks its results.
    fn load(&self, variables: &[(&str, &str)]) -> sintered::Result<()> {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--ignored", "--exact", "hub::load_by_name"]).env_clear().env("HF_HOME", self.home.path());
        child.envs([("HF_ENDPOINT", &*self.endpoint), ("HF_TOKEN", "secret"), ("MODEL", self.model)]);
        let done = child.envs(variables.iter().copied()).output().unwrap();
        if done.status.success() { Ok(()) } else { Err(sintered::Error::other(String::from_utf8_lossy(&done.stdout))) }
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(format!("hub/models--tiny--{}", self.model)).join(path)
    }
}

#[test]
#[ignore = "the other tests run it in a process of its own"]
fn load_by_name() {
    if !env::var("HF_ENDPOINT").is_ok_and(|url| url.starts_with("http://127.0.0.1:")) {
        return;
    }
    match &*env::var("MODEL").unwrap() {
        #[cfg(feature = "text")]
        "bert" => {
            let vector = SentenceEncoder::from_pretrained("tiny/bert").unwrap().encode(&["hello"]).unwrap();
            assert_close(&vector, &vector.normalize(1));
        }
        #[cfg(feature = "text")]
        "llama" if env::var("ONLY_TOKENIZER").is_ok() => {
            let encode = |source: Source| Tokenizer::from_pretrained(source).unwrap().encode("hello there").unwrap();
            assert_eq!(encode("tiny/llama".into()), encode(fixture("llama").into()));
        }
        _ => {
            let want = expected("llama");
            assert_close(&Llama::from_pretrained("tiny/llama").unwrap().forward(&want["ids"]), &want["logits"]);
        }
    }
}

#[test]
fn a_broken_download_is_never_kept_and_a_whole_one_serves_offline() {
    let hub = Hub::with("llama");
    let index = hub.served.path().join("model.safetensors.index.json");
    save_sharded(&Llama::from_pretrained(&hub.served).unwrap(), index, 30_000).unwrap();
    _ = fs::remove_file(hub.served.path().join("model.safetensors"));

    assert_refused(hub.load(&[OFFLINE]), &["config.json", "HF_HUB_OFFLINE"]);
    assert_refused(hub.load(&[("HF_TOKEN", "wrong")]), &["tiny/llama", "HF_TOKEN"]);
    assert_refused(hub.always(Conduct::HangsUp).load(&[]), &[".safetensors", "cannot be downloaded"]);
    assert_refused(hub.always(Conduct::EndsEarly).load(&[]), &[".safetensors", "gave 99 bytes"]);
    assert_refused(hub.always(Conduct::SendsErrorPage).load(&[]), &[".safetensors", "gave 20 bytes"]);
    assert_refused(hub.load(&[OFFLINE]), &["model-00001", "HF_HUB_OFFLINE"]);
    hub.always(Conduct::Serves).load(&[]).unwrap();
    assert!(hub.cached("snapshots").join(COMMIT).join("config.json").exists());
    hub.state.lock().unwrap().requests.clear();
    for offline in [OFFLINE, ("TRANSFORMERS_OFFLINE", "1")] {
        hub.load(&[offline]).unwrap();
    }
    assert_eq!(hub.state.lock().unwrap().requests, [""; 0]);
}

#[cfg(feature = "text")]
#[test]
fn a_file_that_is_not_cached_is_not_taken_for_one_that_the_model_lacks() {
    let hub = Hub::with("bert");
    hub.load(&[]).unwrap();
    hub.load(&[OFFLINE]).unwrap();
    fs::remove_file(hub.cached("snapshots").join(COMMIT).join("modules.json")).unwrap();
    assert_refused(hub.load(&[OFFLINE]), &["modules.json", "HF_HUB_OFFLINE"]);
    assert_refused(hub.load(&[("HF_TOKEN", "wrong")]), &["modules.json", "HF_TOKEN"]);
}

#[cfg(feature = "text")]
#[test]
fn a_whole_snapshot_serves_offline_by_its_list_of_files() {
    let hub = Hub::with("bert");
    hub.load(&[]).unwrap();
    // This leaves what `hf download` makes.
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    fs::create_dir(hub.cached("trees")).unwrap();
    let tree = json!({ "format_version": 1, "files": { "config.json": {}, "modules.json": {} } });
    fs::write(hub.cached(&format!("trees/{COMMIT}.json")), tree.to_string()).unwrap();
    hub.load(&[OFFLINE]).unwrap();
}

#[cfg(feature = "text")]
#[test]
fn offline_a_tokenizer_needs_the_models_config_only_if_that_may_choose_its_class() {
    let (hub, only_tokenizer) = (Hub::with("llama"), ("ONLY_TOKENIZER", "1"));
    hub.load(&[only_tokenizer]).unwrap();
    // Sintered 0.1 and `transformers` 4 do not fetch the config for a tokenizer. Nor does every mirror allow notes.
    let snapshot = hub.cached("snapshots").join(COMMIT);
    fs::remove_file(snapshot.join("config.json")).unwrap();
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    hub.load(&[only_tokenizer, OFFLINE]).unwrap();
    hub.load(&[only_tokenizer, ("HF_TOKEN", "wrong")]).unwrap();

    let split = json!({ "type": "Split", "pattern": { "Regex": "\\d" }, "behavior": "Isolated", "invert": false });
    edit(&snapshot, "tokenizer.json", json!({ "pre_tokenizer": split }), &[]);
    for class in [json!(null), json!("LlamaTokenizerFast"), json!("GPT2Tokenizer")] {
        edit(&snapshot, "tokenizer_config.json", json!({ "tokenizer_class": class }), &[]);
        assert_refused(hub.load(&[only_tokenizer, OFFLINE]), &["llama/config.json", "HF_HUB_OFFLINE"]);
    }
}

#[test]
fn a_language_model_serves_offline_with_no_notes_of_the_files_that_it_lacks() {
    let hub = Hub::with("llama");
    hub.load(&[]).unwrap();
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    hub.load(&[OFFLINE]).unwrap();
}

#[test]
fn a_cached_model_loads_whatever_is_wrong_with_the_hub() {
    let hub = Hub::with("llama");
    hub.load(&[]).unwrap();
    fs::remove_dir_all(hub.cached(".no_exist")).ok();
    for status in ["401 Unauthorized", "403 Forbidden", "404 Not Found", "429 Too Many Requests", "503 Unavailable"] {
        hub.always(Conduct::Answers(status)).load(&[]).expect(status);
    }
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    hub.load(&[("HF_ENDPOINT", &closed)]).unwrap();
}

#[test]
fn a_silent_hub_is_given_up_on() {
    let (hub, timeouts) = (Hub::with("llama"), [("HF_HUB_ETAG_TIMEOUT", "2"), ("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
    hub.sometimes(Conduct::Stalls, 1).load(&timeouts).unwrap();
    hub.always(Conduct::Ignores).load(&timeouts).unwrap();
    assert!(!hub.state.lock().unwrap().waited_in_vain);
}

#[test]
fn a_passing_failure_is_retried() {
    for conduct in [Conduct::Answers("429 Too Many Requests"), Conduct::HangsUp, Conduct::EndsEarly] {
        let hub = Hub::with("llama");
        hub.sometimes(conduct, 2).load(&[]).unwrap();
        assert_eq!(hub.state.lock().unwrap().lapses, 0, "{conduct:?}");
    }
}

#[test]
fn a_long_download_of_another_process_is_waited_for() {
    let hub = Hub::with("llama");
    let weights = fs::read(hub.served.path().join("model.safetensors")).unwrap();
    let etag = format!("model.safetensors-{}", weights.iter().map(|&byte| u64::from(byte)).sum::<u64>());
    let locks = hub.home.path().join("hub/.locks/models--tiny--llama");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(format!("{etag}.lock"))).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let load = scope.spawn(|| hub.always(Conduct::HangsUp).load(&[]));
        let has_asked = || hub.state.lock().unwrap().requests.iter().any(|file| file == "model.safetensors");
        while !has_asked() && !load.is_finished() {
            thread::sleep(Duration::from_millis(50));
        }
        // Longer than `hf-hub` waits for a lock.
        thread::sleep(Duration::from_secs(12));
        fs::write(hub.cached("blobs").join(&etag), weights).unwrap();
        drop(lock);
        load.join().unwrap().unwrap();
    });
}

#[test]
fn new_weights_are_fetched_though_the_config_is_unchanged() {
    let hub = Hub::with("llama");
    let stale = with_weights("llama", |tensors| tensors.values_mut().for_each(|weight| *weight = weight.ones_like()));
    let serve =
        |folder: PathBuf| fs::copy(folder.join("model.safetensors"), hub.served.path().join("model.safetensors"));
    serve(stale.path().into()).unwrap();
    assert_refused(hub.load(&[]), &["is off by"]);
    serve(fixture("llama")).unwrap();
    hub.state.lock().unwrap().commit = "fedcba9876543210fedcba9876543210fedcba98";
    hub.load(&[]).unwrap();
    hub.load(&[OFFLINE]).unwrap();
}
