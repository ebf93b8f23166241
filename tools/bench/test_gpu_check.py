"""`tools/gpu-check` with shell scripts for binaries, and with no PyTorch. It needs only Python.

python3 -m unittest discover tools/bench
"""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

from gpu_check import PEERS, ROOT, payload
from gpu_check.processes import Outcome
from gpu_check.results import FAILED, OK, SKIPPED, table

sys.path.insert(0, str(PEERS))

from gpu_check.timings import Comparison, thread_counts

PASS = "echo 'test result: ok. 3 passed; 0 failed'"
HANG = "exec sleep 1000"
HEAVY, LIBRARY = "heavy kernels against the CPU", "the library against the CPU"


class Command(unittest.TestCase):
    def setUp(self) -> None:
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        for folder in ("scripts", "path", "user"):
            (self.home / folder).mkdir()

    def script(self, name: str, body: str) -> None:
        (self.home / name).write_text(f"#!/bin/sh\nPATH={os.defpath}\n{body}\n")
        (self.home / name).chmod(0o755)

    def pack(self, heavy: str = PASS) -> None:
        for name in payload.BINARIES.values():
            self.script(f"scripts/{name}", f'touch here "$TMPDIR/a" "$SINTERED_KERNEL_CACHE/b" && {PASS}')
        listing = "echo heavy::tests::conv::a: test; echo map::tests::b: test"
        self.script("scripts/kernel-tests", f'case "$2" in --list) {listing};; heavy::) {heavy};; *) {PASS};; esac')
        payload.pack(self.home / "scripts", self.home / "payload", "scripts")

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        options = ["--binaries", "../payload", "--results", "../results"]
        folders = {"PATH": "path", "CUDA_HOME": "path", "HOME": "user", "TMPDIR": "user", "PYTHONPATH": "path"}
        (self.home / "path/safetensors.py").write_text("raise ImportError('it is not installed')")
        return subprocess.Popen(
            [sys.executable, ROOT / "tools/gpu-check", *arguments, *options],
            cwd=self.home / "user",
            env={name: str(self.home / folder) for name, folder in folders.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    def status(self, *arguments: str) -> int:
        with self.start(*arguments) as command:
            command.communicate()
        return command.returncode

    def verdicts(self) -> dict[str, str]:
        rows = map(json.loads, (self.home / "results/rows.jsonl").read_text().splitlines())
        return {row["check"]: row["verdict"] for row in rows}

    def listing(self, folder: str) -> list[str]:
        return sorted(os.listdir(self.home / folder))

    def test_what_is_absent_gets_a_row_and_all_is_written_under_the_results(self) -> None:
        self.pack()
        self.assertEqual(self.status("first-contact"), 0)
        verdicts = self.verdicts()
        self.assertEqual([verdicts[name] for name in ("PyTorch", "compute-sanitizer", "nvidia-smi")], [SKIPPED] * 3)
        self.assertEqual([verdicts[HEAVY], verdicts[LIBRARY]], [OK, OK])
        self.assertEqual((self.listing("results"), self.listing("user")), (["rows.jsonl", "table.md"], []))

    def test_a_wrong_answer_or_no_test_fails_the_command(self) -> None:
        for heavy in ("echo 'element 3 differs'; exit 101", "echo 'test result: ok. 0 passed'"):
            self.pack(heavy)
            self.assertEqual(self.status("parity"), 1)
            self.assertEqual([self.verdicts()[HEAVY], self.verdicts()[LIBRARY]], [FAILED, OK])
        self.assertIn("element 3 differs", (self.home / "results/log.txt").read_text())

    def test_a_job_that_hangs_leaves_time_for_those_after_it(self) -> None:
        self.pack(HANG)
        self.assertEqual(self.status("parity", "--limit", "12"), 1)
        self.assertEqual([self.verdicts()[HEAVY], self.verdicts()[LIBRARY]], [FAILED, OK])

    def test_rows_are_on_the_disk_before_the_end_and_a_signal_tidies_up(self) -> None:
        self.pack(HANG)
        with self.start("parity") as command:
            assert command.stderr
            next(line for line in command.stderr if "compute-sanitizer" in line)
            self.assertIn("compute-sanitizer", self.verdicts())
            command.send_signal(signal.SIGTERM)
            command.communicate()
        self.assertEqual(command.returncode, 1)
        self.assertEqual([name for name in self.listing("results") if name.startswith("scratch")], [])

    def test_the_sanitizer_fails_on_an_error_and_is_skipped_on_a_device_that_it_refuses(self) -> None:
        self.pack()
        cases = [
            (PASS, 0, OK),
            (f"{PASS}; echo '========= ERROR SUMMARY: 1 error'; exit 1", 1, FAILED),
            ("echo '========= Error: Device not supported.'; exit 1", 0, SKIPPED),
        ]
        for body, status, verdict in cases:
            self.script("path/compute-sanitizer", body)
            self.assertEqual(self.status("sanitizer"), status)
            self.assertEqual([self.verdicts()["memcheck, conv"], self.verdicts()["racecheck, conv"]], [verdict] * 2)

    def test_a_payload_above_the_limit_fails(self) -> None:
        self.pack()
        with (self.home / "payload/more").open("wb") as file:
            file.truncate(45_000_000)
        with self.assertRaisesRegex(SystemExit, "over the limit of 45 MB"):
            self.pack()


class Timings(unittest.TestCase):
    def rows(self, contender: str, fault: str | None, *changes: dict[str, Any]) -> list[Any]:
        comparison = Comparison(mock.Mock(), "gpt", "gpt", "f32", "cuda", 1, target=1.2, losses=[2.0, 1.0])
        report = {"step_ms": 4, "first_step_ms": 500, "losses": [2.0, 1.0], "peak_device_mb": 10}
        output = "\n".join(json.dumps(report | change) for change in changes)
        return list(comparison.rows(["a", "b"], contender, Outcome(f"a warning\n{output}", fault)))

    def test_other_losses_and_a_decomposition_fail(self) -> None:
        rows = self.rows("compiled", None, {"losses": [2.0, 1.1]}, {"decomposed": ["attention"]})
        self.assertEqual([row.verdict for row in rows], [FAILED, FAILED])

    def test_the_reports_before_a_fault_are_kept_and_compared(self) -> None:
        rows = self.rows("PyTorch", "time ran out", {"step_ms": 6}) + self.rows("compiled", None, {}, {})
        self.assertIn("| a | 6 |  |  | 4 | 1.50x of 1.2x | 10 of 10 | 0.5 s |", table(rows))
        self.assertIn("| b | FAILED |  |  | 4 |  |  | 0.5 s |", table(rows))

    def test_the_cores_go_from_all_to_one(self) -> None:
        self.assertEqual([thread_counts(cores) for cores in (1, 6, 16)], [[1], [6, 4, 2, 1], [16, 8, 4, 2, 1]])
