"""The jobs that time a workload beside PyTorch, and check its losses on the way."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timing

from . import PEERS
from .machine import Machine, json_lines
from .processes import Outcome
from .results import FAILED, OK, SKIPPED, Row
from .schedule import Job

PEER_NAMES = {"eager": "PyTorch", "compiled": "torch.compile"}


@dataclass
class Comparison:
    """One workload at one size and precision."""

    machine: Machine
    check: str
    # As in `gpt:batch=8`.
    spec: str
    precision: str
    # Where PyTorch writes the case and, unless the comparison is of CPUs, where it is timed.
    peer_device: str
    seconds: float
    # The speed-up that the compiled step aims at.
    target: float | None = None
    profile: bool = False
    # Those of training in float64, once the case is written.
    losses: list[float] = field(default_factory=list)

    def is_decoding(self) -> bool:
        return self.spec.startswith("decode")

    def case(self) -> Path:
        return self.machine.processes.scratch / f"case, {self.check}"

    def options(self) -> list[Any]:
        return [self.case(), "--precision", self.precision, "--seconds", self.seconds]

    def peer_command(self, mode: str, device: str) -> list[Any]:
        return [sys.executable, PEERS / "time_torch.py", *self.options(), "--mode", mode, "--device", device]

    def prepare(self, warm_up: bool) -> Job:
        """Write the case. With `warm_up`, fill `torch.compile`'s cache too, which would take most of its timing."""
        title = f"{self.check}, writing the case"

        def run(deadline: float) -> Iterator[Row]:
            if self.peer_device not in self.machine.torch_devices:
                yield Row(title, SKIPPED, f"there is no PyTorch for {self.peer_device}")
                return
            script = PEERS / ("decoding.py" if self.is_decoding() else "workloads.py")
            outcome = self.machine.run(
                title, [sys.executable, script, self.spec, self.case(), self.peer_device], deadline
            )
            if outcome.fault:
                yield Row(title, FAILED, outcome.fault)
                return
            self.losses = json_lines(outcome.output)[-1]["losses"]
            yield Row(title, OK)
            if warm_up:
                # If this fails, so will the timing, which has a row.
                self.machine.run(f"{self.check}, warming up", self.peer_command("compiled", self.peer_device), deadline)

        return Job(title, 90 if warm_up else 30, run)

    def rows(self, checks: list[str], contender: str, outcome: Outcome) -> Iterator[Row]:
        """A row for each of `checks`, from the reports that a contender printed in that order."""
        reports = json_lines(outcome.output)
        for check, report in zip(checks, reports, strict=False):
            fault = self.fault_in(report)
            yield Row(check, FAILED if fault else OK, fault, contender, report, self.target)
        for check in checks[len(reports) :]:
            yield Row(check, FAILED, outcome.fault or "it printed no report", contender)
        if outcome.fault and len(reports) >= len(checks):
            yield Row(f"{self.check}, {contender}, after its timing", FAILED, outcome.fault)
        elif self.profile and not outcome.fault:
            self.machine.results.note("profiles.txt", f"{self.check}, {contender}", outcome.output)

    def fault_in(self, report: dict[str, Any]) -> str:
        # Decoding has bf16 weights, and PyTorch's has bf16 activations too.
        if not timing.losses_agree(report["losses"], self.losses, "bf16" if self.is_decoding() else self.precision):
            return f"the losses are {report['losses']}, not {self.losses}"
        is_on_gpu = report["peak_device_mb"] is not None
        return (
            f"the plan decomposes {', '.join(report['decomposed'])}" if is_on_gpu and report.get("decomposed") else ""
        )

    def job(self, contender: str, weight: float, run: Callable[[float], Iterator[Row]]) -> Job:
        """Without a case it does nothing, since the row about the case says why."""
        return Job(f"{self.check}, {contender}", weight, lambda deadline: run(deadline) if self.losses else [])

    def ours_on_gpu(self, mode: str) -> Job:
        command = [self.machine.binary("sintered-bench"), *self.options(), "--mode", mode, "--device", "cuda"]
        command += ["--profile"] * self.profile

        def run(deadline: float) -> Iterator[Row]:
            # The first step is timed with no kernel in any cache.
            empty = tempfile.mkdtemp(dir=self.machine.processes.scratch)
            cold = {"SINTERED_KERNEL_CACHE": empty, "CUDA_CACHE_DISABLE": "1"}
            return self.rows([self.check], mode, self.machine.run_ours(self.check, command, deadline, **cold))

        return self.job(mode, 15, run)

    def peer_on_gpu(self, mode: str) -> Job:
        name, command = PEER_NAMES[mode], self.peer_command(mode, self.peer_device) + ["--profile"] * self.profile

        def run(deadline: float) -> Iterator[Row]:
            return self.rows([self.check], name, self.machine.run(f"{self.check}, {name}", command, deadline))

        return self.job(name, 12 if mode == "eager" else 20, run)

    def on_cpu(self, weight: float) -> list[Job]:
        """Our compiled step and PyTorch's eager one. Many threads come first, since few take longest."""
        counts = thread_counts(self.machine.cores)
        checks = [f"{self.check}, {count} of {self.machine.cores} cores" for count in counts]
        ours = [self.machine.binary("sintered-bench"), *self.options(), "--mode", "compiled"]
        # One process takes every count, since importing PyTorch takes longer than most timings.
        peer = [*self.peer_command("eager", "cpu"), "--threads", *counts]

        def run_ours(deadline: float) -> Iterator[Row]:
            for check, count in zip(checks, counts, strict=True):
                outcome = self.machine.run(check, ours, deadline, SINTERED_THREADS=str(count))
                yield from self.rows([check], "compiled", outcome)

        def run_peer(deadline: float) -> Iterator[Row]:
            return self.rows(checks, "PyTorch", self.machine.run(f"{self.check}, PyTorch", peer, deadline))

        return [self.job("compiled", 2 + weight / 2, run_ours), self.job("PyTorch", 7 + weight, run_peer)]


def thread_counts(cores: int) -> list[int]:
    """All the cores, and each power of two below that."""
    return sorted({cores, *(1 << power for power in range(cores.bit_length()))}, reverse=True)
