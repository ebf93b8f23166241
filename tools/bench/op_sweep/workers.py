"""The processes that are timed. Each is stopped while it has no request, so that its threads cannot spin."""

import importlib
import json
import os
import resource
import select
import signal
from collections.abc import Callable
from typing import Any

from op_sweep import timing

# A request that takes longer than this, or Sintered's process if it maps more, fails its case and not the sweep.
TIMEOUT_SECONDS = 20
MEMORY_LIMIT = 8 << 30


class WorkerError(Exception):
    """A side refused a case, crashed on it or took too long."""


class Worker:
    """A child process that answers a line of JSON with another. It starts at the first request after `stop`."""

    def __init__(self, name: str, main: Callable[[], None]) -> None:
        self.name, self.main, self.pid = name, main, 0

    def start(self) -> None:
        (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.dup2(their_input, 0)
                os.dup2(their_output, 1)
                os.close(requests)
                self.main()
            finally:
                os._exit(1)
        os.close(their_input)
        os.close(their_output)
        self.requests, self.replies = os.fdopen(requests, "w"), os.fdopen(replies)

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if not self.pid:
            self.start()
        os.kill(self.pid, signal.SIGCONT)
        print(json.dumps(request), file=self.requests, flush=True)
        answered = select.select([self.replies], [], [], TIMEOUT_SECONDS)[0]
        line = self.replies.readline() if answered else ""
        if not line:
            self.stop()
            raise WorkerError(f"{self.name} " + ("crashed" if answered else f"took over {TIMEOUT_SECONDS} s"))
        os.kill(self.pid, signal.SIGSTOP)
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise WorkerError(f"{self.name}: {reply['error'].splitlines()[0][:200]}")
        return reply

    def stop(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.requests.close()
            self.replies.close()
            self.pid = 0


def environment_without(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}


def sintered(program: str, threads: int) -> Worker:
    """Sintered runs as users get it, without the settings for `malloc` that PyTorch has."""

    def main() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
        os.execve(program, [program], environment_without("MALLOC_") | {"SINTERED_THREADS": str(threads)})

    return Worker("Sintered", main)


def wheel(threads: int) -> Worker:
    """A fork of this process, which has imported PyTorch already and has started none of its threads."""
    # PyTorch imports these at its first backward pass and its first optimiser, which would count as their memory.
    for module in ("torch.fx.experimental.symbolic_shapes", "torch._dynamo"):
        importlib.import_module(module)
    return Worker("PyTorch", lambda: timing.serve(os.fdopen(0), os.fdopen(1, "w"), threads))


def openblas(python: str, threads: int) -> Worker:
    """`OPENBLAS_CORETYPE` and its kin would keep OpenBLAS from choosing its kernels for the processor."""
    command = [python, "-m", "op_sweep.timing", str(threads)]
    return Worker("PyTorch on OpenBLAS", lambda: os.execvpe(python, command, environment_without("OPENBLAS_")))
