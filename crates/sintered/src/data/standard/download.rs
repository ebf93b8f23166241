//! Fetching the original files. A file gets its name only once its size and SHA-256 are right.

use std::cmp::Ordering;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use super::{StandardDataset, cifar};
use crate::atomic;
use crate::{Error, Result};

/// A file as its authors published it.
#[derive(Clone, Copy)]
struct Original {
    name: &'static str,
    bytes: u64,
    sha256: &'static str,
}

const MNIST: [Original; 4] = [
    Original {
        name: "train-images-idx3-ubyte.gz",
        bytes: 9_912_422,
        sha256: "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    },
    Original {
        name: "train-labels-idx1-ubyte.gz",
        bytes: 28_881,
        sha256: "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    },
    Original {
        name: "t10k-images-idx3-ubyte.gz",
        bytes: 1_648_877,
        sha256: "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    },
    Original {
        name: "t10k-labels-idx1-ubyte.gz",
        bytes: 4_542,
        sha256: "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
];
const FASHION_MNIST: [Original; 4] = [
    Original {
        name: "train-images-idx3-ubyte.gz",
        bytes: 26_421_880,
        sha256: "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    },
    Original {
        name: "train-labels-idx1-ubyte.gz",
        bytes: 29_515,
        sha256: "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    },
    Original {
        name: "t10k-images-idx3-ubyte.gz",
        bytes: 4_422_102,
        sha256: "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    },
    Original {
        name: "t10k-labels-idx1-ubyte.gz",
        bytes: 5_148,
        sha256: "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
];
const CIFAR_10: [Original; 1] = [Original {
    name: cifar::ARCHIVE,
    bytes: 170_052_171,
    sha256: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
}];

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// A transfer that is slower than this many bytes a second on the whole counts as stalled.
const SLOWEST: u64 = 20_000;

impl StandardDataset {
    /// Fetches into `folder` those of the original files that it lacks, or whose checksums are wrong. Needs the feature
    /// `download`.
    ///
    /// A `mirror` is a URL under which each file lies as `NAME/FILE`, such as `mnist/t10k-labels-idx1-ubyte.gz`. With
    /// one, no other host is asked.
    ///
    /// # Errors
    /// If a file cannot be fetched, or has other contents than it should. No part of such a file is kept.
    pub fn download(self, folder: impl AsRef<Path>, mirror: Option<&str>) -> Result<()> {
        let (home, files): (_, &[Original]) = match self {
            Self::Mnist => ("https://storage.googleapis.com/cvdf-datasets/mnist", &MNIST),
            Self::FashionMnist => ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com", &FASHION_MNIST),
            Self::Cifar10 => ("https://www.cs.toronto.edu/~kriz", &CIFAR_10),
        };
        let base = mirror.map_or(home.into(), |mirror| format!("{}/{self}", mirror.trim_end_matches('/')));
        files.iter().try_for_each(|&file| fetch(&base, file, folder.as_ref()))
    }
}

fn fetch(base: &str, original: Original, folder: &Path) -> Result<()> {
    let (url, path) = (format!("{base}/{}", original.name), folder.join(original.name));
    let is_there = File::open(&path).and_then(|file| copy_checked(file, &mut io::sink(), original)).is_ok();
    if is_there {
        return Ok(());
    }
    let is_local =
        url.parse().is_ok_and(|url: ureq::http::Uri| matches!(url.host(), Some("localhost" | "127.0.0.1" | "[::1]")));
    let config = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_global(Some(CONNECT_TIMEOUT + Duration::from_secs(original.bytes / SLOWEST)));
    let download = || {
        let response = config.build().new_agent().get(&url).call().map_err(io::Error::other)?;
        fs::create_dir_all(folder)?;
        atomic::replace(&path, |out| copy_checked(response.into_body().into_reader(), out, original))
    };
    download().map_err(|cause| Error::file(&path, format!("it cannot be downloaded from {url}: {cause}")))
}

/// Copies a file, and then fails unless it was the original.
fn copy_checked(from: impl Read, to: &mut dyn Write, original: Original) -> io::Result<()> {
    let Original { bytes, sha256, .. } = original;
    // One byte more is enough to show that it is too long.
    let mut from = from.take(bytes + 1);
    let (mut hasher, mut buffer, mut copied) = (Sha256::new(), vec![0; 1 << 16], 0u64);
    while let count @ 1.. = from.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
        copied += count as u64;
    }
    let found: String = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    let fault = match copied.cmp(&bytes) {
        Ordering::Equal if found == sha256 => return Ok(()),
        Ordering::Equal => format!("its SHA-256 is {found}, not {sha256}"),
        Ordering::Greater => format!("it has more than the {bytes} bytes that it should"),
        Ordering::Less => format!("it has {copied} bytes, not {bytes}"),
    };
    Err(io::Error::other(fault))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;
    use std::thread::{self, JoinHandle};

    use super::*;

    const ABC: Original =
        Original { name: "abc", bytes: 3, sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad" };

    /// A server on loopback that answers one request, and then gives that request's first line.
    fn serve(status: &str, length: usize, body: &str) -> (String, JoinHandle<String>) {
        let response = format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let answer = move || {
            let (mut stream, _) = listener.accept().unwrap();
            let request: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            stream.write_all(response.as_bytes()).unwrap();
            request[0].clone()
        };
        (url, thread::spawn(answer))
    }

    #[test]
    fn a_file_is_fetched_once_and_again_when_it_is_damaged() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("new");
        for _ in 0..2 {
            let (url, server) = serve("200 OK", 3, "abc");
            fetch(&url, ABC, &folder).unwrap();
            assert_eq!(fs::read(folder.join("abc")).unwrap(), b"abc");
            server.join().unwrap();
            // Asking anybody would fail, since this is no URL.
            fetch("", ABC, &folder).unwrap();
            fs::write(folder.join("abc"), "abd").unwrap();
        }
    }

    #[test]
    fn a_download_that_is_wrong_or_breaks_off_leaves_nothing() {
        let cases = [
            ("200 OK", 3, "abd", "its SHA-256 is"),
            ("200 OK", 3, "ab", "cannot be downloaded"),
            ("200 OK", 2, "ab", "it has 2 bytes, not 3"),
            ("200 OK", 6, "<html>", "more than the 3 bytes"),
            ("404 Not Found", 3, "abc", "404"),
        ];
        for (status, length, body, expected) in cases {
            let (folder, (url, server)) = (tempfile::tempdir().unwrap(), serve(status, length, body));
            let message = fetch(&url, ABC, folder.path()).unwrap_err().to_string();
            assert!(message.contains(expected) && message.contains(&url), "{message}");
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
            server.join().unwrap();
        }
    }

    #[test]
    fn a_mirror_is_asked_for_the_original_file() {
        let (folder, (url, server)) = (tempfile::tempdir().unwrap(), serve("200 OK", 3, "abc"));
        let refused = StandardDataset::Cifar10.download(folder.path(), Some(&format!("{url}/sets/"))).unwrap_err();
        assert!(refused.to_string().contains("it has 3 bytes, not 170052171"), "{refused}");
        assert_eq!(server.join().unwrap(), "GET /sets/cifar-10/cifar-10-binary.tar.gz HTTP/1.1");
    }
}
