"""Running a command until its deadline, with all the files that it makes in the scratch folder."""

import contextlib
import ctypes
import importlib.util
import os
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A process that is stuck in the driver may never die, so it is not waited for longer than this.
KILL_SECONDS = 1
POLL_SECONDS = 0.1
MOST_OUTPUT_BYTES = 1_000_000
# The variables with which Sintered, CUDA, PyTorch and Triton are told where to keep their files.
FOLDER_VARIABLES = [
    "TMPDIR",
    "XDG_CACHE_HOME",
    "SINTERED_KERNEL_CACHE",
    "CUDA_CACHE_PATH",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
]


@dataclass(frozen=True)
class Outcome:
    # Standard output and standard error together.
    output: str
    # Why it failed, if it did.
    fault: str | None
    was_cut_off: bool = False


class Processes:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.binaries = scratch, scratch / "binaries"
        self.stopping = threading.Event()
        self.variables = os.environ | bytecode_variables(scratch) | {"PYTHONUNBUFFERED": "1", "RUST_BACKTRACE": "0"}
        for name in FOLDER_VARIABLES:
            self.variables[name] = str(scratch / name.lower())
            (scratch / name.lower()).mkdir()
        self.our_variables = {"LD_LIBRARY_PATH": library_path()}

    def run(self, command: list[Any], deadline: float, **variables: str) -> Outcome:
        began = time.monotonic()
        with tempfile.TemporaryFile(dir=self.scratch) as output:
            try:
                process = subprocess.Popen(
                    [str(word) for word in command],
                    cwd=self.scratch,
                    env=self.variables | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
            except OSError as error:
                return Outcome("", f"it cannot be started: {error}")
            status = self.wait(process, deadline)
            output.seek(max(0, output.seek(0, os.SEEK_END) - MOST_OUTPUT_BYTES))
            text = output.read().decode(errors="replace")
        if status is None:
            cause = "the command was stopped" if self.stopping.is_set() else "its share of the time ran out"
            return Outcome(text, f"{cause} after {time.monotonic() - began:.0f} s", was_cut_off=True)
        return Outcome(text, f"status {status}: {telling_line(text)}" if status else None)

    def wait(self, process: subprocess.Popen[bytes], deadline: float) -> int | None:
        """The exit status, if it came in time. Whatever is left of the process's group is killed."""
        try:
            while process.poll() is None and time.monotonic() < deadline and not self.stopping.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
            return process.returncode
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(KILL_SECONDS)


def telling_line(output: str) -> str:
    """The last line, which has a program's error, the count of its tests or a sanitizer's summary."""
    return output.strip().rpartition("\n")[2][:200]


def bytecode_variables(scratch: Path) -> dict[str, str]:
    """Python must not write beside its sources. If PyTorch came without bytecode, each import would compile it anew."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        return {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    return {"PYTHONDONTWRITEBYTECODE": "1"}


def library_path() -> str:
    """The loader's path, followed by the folders of pip's NVRTC and cuBLAS for each that is not on it."""

    def loads(name: str) -> bool:
        try:
            return bool(ctypes.CDLL(name))
        except OSError:
            return False

    packages = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in (packages and packages.submodule_search_locations) or []]
    folders = [os.environ.get("LD_LIBRARY_PATH", "")]
    for library in ("libnvrtc.so", "libcublas.so"):
        if not any(loads(library + version) for version in ("", ".13", ".12")):
            folders += [str(file.parent) for root in roots for file in sorted(root.glob(f"*/lib/{library}.*"))]
    return os.pathsep.join(dict.fromkeys(folder for folder in folders if folder))
