"""The binaries that travel to the GPU's machine: stripped, compressed, and all in one folder."""

import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import ROOT

MOST_BYTES = 45_000_000
ORIGIN = "origin.txt"

# Each binary by the name of its target. The first command builds three at once, so that they share their dependencies.
BINARIES = {
    "sintered-bench": "sintered-bench",
    "sintered-conformance": "sintered-conformance",
    "it": "library-tests",
    "sintered_cuda": "kernel-tests",
}
BUILDS = [
    "build --package sintered-bench --package sintered-conformance --package sintered --features sintered/cuda"
    " --bin sintered-bench --bin sintered-conformance --test it",
    "test --no-run --package sintered-cuda --lib",
]


def build(folder: Path, profile: str) -> None:
    executables = {}
    for arguments in BUILDS:
        command = ["cargo", *arguments.split(), "--profile", profile, "--message-format", "json-render-diagnostics"]
        for line in subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines():
            if (message := json.loads(line)).get("executable"):
                executables[BINARIES[message["target"]["name"]]] = message["executable"]
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as stripped:
        for name, executable in executables.items():
            subprocess.run(["strip", "-o", Path(stripped, name), executable], check=True)
        pack(Path(stripped), folder, f"{commit.stdout.strip() or 'no commit'}, {profile}")


def pack(binaries: Path, folder: Path, origin: str) -> None:
    """Compress each file of `binaries` into `folder`, and fail if that is then too large to travel."""
    folder.mkdir(parents=True, exist_ok=True)
    for binary in sorted(binaries.iterdir()):
        unfinished = folder / f"{binary.name}.tmp"
        size = unfinished.write_bytes(lzma.compress(binary.read_bytes()))
        unfinished.replace(folder / f"{binary.name}.xz")
        print(f"{binary.name}: {binary.stat().st_size / 1e6:.1f} MB, packed to {size / 1e6:.1f} MB")
    (folder / ORIGIN).write_text(origin)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"{folder}: {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        sys.exit(f"that is over the limit of {MOST_BYTES / 1e6:.0f} MB; the folder should hold only these binaries")


def missing(folder: Path) -> list[str]:
    return [name for name in [*(f"{name}.xz" for name in BINARIES.values()), ORIGIN] if not (folder / name).is_file()]


def unpack(folder: Path, binaries: Path) -> str:
    """Put the executables into `binaries`, and say what they were built from."""
    binaries.mkdir()
    for name in BINARIES.values():
        try:
            with lzma.open(folder / f"{name}.xz") as packed, (binaries / name).open("wb") as binary:
                shutil.copyfileobj(packed, binary)
        except (lzma.LZMAError, EOFError) as error:
            sys.exit(f"{folder / name}.xz is damaged: {error}; copy it again, or make it again with --build")
        (binaries / name).chmod(0o755)
    return (folder / ORIGIN).read_text()
