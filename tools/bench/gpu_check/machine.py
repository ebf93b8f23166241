"""What the machine has. Each thing that is absent gets a row, and the jobs that need it are skipped."""

import json
import os
import platform
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .processes import Outcome, Processes
from .results import OK, SKIPPED, Results, Row

# A probe may take this share of the time that is left.
PROBE_SHARE = 0.12
TORCH_PROBE = """
import json, safetensors.torch, torch
print(json.dumps({"version": torch.__version__, "cuda": torch.cuda.is_available()}))
"""


@dataclass(frozen=True)
class Machine:
    processes: Processes
    results: Results
    cores: int
    # Where PyTorch can run: on none, one or both of `cpu` and `cuda`.
    torch_devices: list[str]
    sanitizer: str | None
    # The files of `heavy/tests` in `sintered-cuda`.
    heavy_families: list[str]

    def run(self, title: str, command: list[Any], deadline: float, **variables: str) -> Outcome:
        """Run a command, and keep its output if it fails."""
        outcome = self.processes.run(command, deadline, **variables)
        if outcome.fault:
            self.results.note("log.txt", f"{title}: {outcome.fault}", outcome.output[-50_000:])
        return outcome

    def run_ours(self, title: str, command: list[Any], deadline: float, **variables: str) -> Outcome:
        return self.run(title, command, deadline, **self.processes.our_variables, **variables)

    def binary(self, name: str) -> Path:
        return self.processes.binaries / name


def json_lines(output: str) -> list[Any]:
    """Of output that may also have warnings, tables, or a last line that was cut."""
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"') and line.endswith("}")]


def survey(processes: Processes, results: Results, deadline: float) -> Machine:
    def probe(*command: Any) -> Outcome:
        now = time.monotonic()
        return processes.run(list(command), now + PROBE_SHARE * (deadline - now))

    cores = len(os.sched_getaffinity(0))
    results.add(Row("processor", OK, f"{processor()}, {cores} cores, glibc {platform.libc_ver()[1]}"))

    gpu = probe("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    names = "; ".join(gpu.output.splitlines())
    results.add(Row("nvidia-smi", SKIPPED, gpu.fault) if gpu.fault else Row("nvidia-smi", OK, names))

    torch, torch_devices = probe(sys.executable, "-c", TORCH_PROBE), []
    if torch.was_cut_off:
        # The first import can be slow on a cold disk, so the jobs still get their chance.
        torch_devices = ["cpu", "cuda"]
        results.add(Row("PyTorch", SKIPPED, f"its version is unknown, since {torch.fault}"))
    elif torch.fault:
        results.add(Row("PyTorch", SKIPPED, f"the timings need torch and safetensors; {torch.fault}"))
    else:
        facts = json_lines(torch.output)[-1]
        torch_devices = ["cpu", "cuda"] if facts["cuda"] else ["cpu"]
        results.add(Row("PyTorch", OK, f"{facts['version']}, on {' and '.join(torch_devices)}"))

    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    absent = Row("compute-sanitizer", SKIPPED, f"it is neither on the path nor in {toolkit}")
    results.add(Row("compute-sanitizer", OK, sanitizer) if sanitizer else absent)

    tests = probe(processes.binaries / "kernel-tests", "--ignored", "--list").output.splitlines()
    families = sorted({test.split("::")[2] for test in tests if test.startswith("heavy::tests::")})
    return Machine(processes, results, cores, torch_devices, sanitizer, families)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
