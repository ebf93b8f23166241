"""The jobs that say whether the back end is right. None is timed, so they can run side by side."""

import re
from collections.abc import Iterator
from pathlib import Path

from .machine import Machine
from .processes import Outcome, telling_line
from .results import FAILED, OK, SKIPPED, Row
from .schedule import Job

SANITIZER_TOOLS = ["memcheck", "racecheck"]


def tests_row(check: str, outcome: Outcome) -> Row:
    if outcome.fault:
        failed = re.findall(r"^test (\S+) \.\.\. FAILED", outcome.output, re.MULTILINE)
        return Row(check, FAILED, "; ".join([outcome.fault, *failed[:3]]))
    passed = re.search(r"\b[1-9]\d* passed", outcome.output)
    return Row(check, OK, passed[0]) if passed else Row(check, FAILED, "no test ran")


def parity(machine: Machine) -> list[Job]:
    def job(check: str, weight: float, binary: str, *arguments: str) -> Job:
        command = [machine.binary(binary), *arguments]
        return Job(check, weight, lambda deadline: [tests_row(check, machine.run_ours(check, command, deadline))])

    return [
        job("heavy kernels against the CPU", 90, "kernel-tests", "--ignored", "heavy::"),
        job("other kernels against the CPU", 90, "kernel-tests", "--ignored", "--skip", "heavy::"),
        job("the library against the CPU", 90, "library-tests", "cuda::", "--skip", "simulated"),
    ]


def conformance(machine: Machine, mode: str, files: list[Path]) -> Job:
    check = f"conformance, {mode}"

    def run(deadline: float) -> Iterator[Row]:
        command = [machine.binary("sintered-conformance"), "--device", "cuda", "--mode", mode, *files]
        outcome = machine.run_ours(check, command, deadline)
        yield Row(check, FAILED, outcome.fault) if outcome.fault else Row(check, OK, telling_line(outcome.output))

    return Job(check, 300, run)


def sanitized(machine: Machine) -> list[Job]:
    """The tests of each family of heavy kernels, under each of `compute-sanitizer`'s tools."""

    def job(tool: str, family: str) -> Job:
        check = f"{tool}, {family}"
        # A failed call to the driver is for the library to handle, and the tests see whether it does.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"]
        command = [
            machine.sanitizer,
            *options,
            machine.binary("kernel-tests"),
            "--ignored",
            f"heavy::tests::{family}::",
        ]

        def run(deadline: float) -> Iterator[Row]:
            outcome = machine.run_ours(check, command, deadline)
            if "device not supported" in outcome.output.lower():
                yield Row(check, SKIPPED, "compute-sanitizer does not support this device")
            else:
                yield tests_row(check, outcome)

        return Job(check, 45, run)

    families = machine.heavy_families if machine.sanitizer else []
    if machine.sanitizer and not families:
        return [Job("sanitizer", 1, lambda _: [Row("sanitizer", FAILED, "kernel-tests lists no heavy kernels")])]
    return [job(tool, family) for tool in SANITIZER_TOOLS for family in families]
