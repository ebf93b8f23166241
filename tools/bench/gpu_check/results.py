"""The results' folder. Everything is appended and on the disk at once, so a command that is cut off loses nothing."""

import json
import os
import sys
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 2
OK, SKIPPED, FAILED = "ok", "skipped", "FAILED"
PEER_COLUMNS, OUR_COLUMNS = ["PyTorch", "torch.compile"], ["eager", "compiled"]
FIRST_STEP_SECONDS = 10


@dataclass(frozen=True)
class Row:
    check: str
    verdict: str
    detail: str = ""
    # Only for a timing: its column, the benchmark's report, and the speed-up that the compiled step aims at.
    contender: str = ""
    report: dict[str, Any] = field(default_factory=dict)
    target: float | None = None


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lock, self.has_failure = folder, threading.Lock(), False

    def add(self, row: Row) -> None:
        # A command that was killed may have left half a line.
        path = self.folder / "rows.jsonl"
        with self.lock:
            is_cut = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
            append(path, "\n" * is_cut + json.dumps({"version": VERSION} | asdict(row)) + "\n")
            self.has_failure |= row.verdict == FAILED
            figure = f"{row.report['step_ms']:.4g} ms" if row.report else ""
            print(*filter(None, [row.verdict, row.check, row.contender, figure, row.detail]), sep=": ", file=sys.stderr)

    def note(self, file: str, title: str, text: str) -> None:
        with self.lock:
            append(self.folder / file, f"==== {title}\n{text.rstrip()}\n\n")

    def rows(self) -> list[Row]:
        """The latest of each check and contender, those of earlier commands too."""
        latest = {}
        for line in (self.folder / "rows.jsonl").read_text().splitlines():
            try:
                fields = json.loads(line)
            except json.JSONDecodeError:
                continue
            if fields.pop("version") == VERSION:
                latest[fields["check"], fields["contender"]] = Row(**fields)
        return list(latest.values())

    def write_table(self) -> str:
        text, unfinished = table(self.rows()), self.folder / "table.tmp"
        unfinished.write_text(text)
        unfinished.replace(self.folder / "table.md")
        return text


def append(path: Path, text: str) -> None:
    with path.open("a") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def table(rows: list[Row]) -> str:
    verdicts = [row for row in rows if not row.contender or row.verdict != OK]
    lines = [[", ".join(filter(None, [row.check, row.contender])), row.verdict, row.detail] for row in verdicts]
    text = markdown(["check", "verdict", "detail"], lines)
    timings: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row.contender:
            timings.setdefault(row.check, {})[row.contender] = row
    if timings:
        text += "\nThe speed-up is the compiled step's, over the faster mode of PyTorch that was timed.\n\n"
        columns = ["ms a step", *PEER_COLUMNS, *OUR_COLUMNS, "speed-up", "device MB", "first step"]
        text += markdown(columns, [[check, *timing_cells(contenders)] for check, contenders in timings.items()])
    return text


def timing_cells(rows: dict[str, Row]) -> list[str]:
    reports = {name: row.report for name, row in rows.items() if row.verdict == OK}
    verdicts = {name: row.verdict for name, row in rows.items()}
    shown = verdicts | {name: f"{report['step_ms']:.4g}" for name, report in reports.items()}
    speed_up = memory = first_step = ""
    if ours := reports.get("compiled"):
        seconds, target = ours["first_step_ms"] / 1e3, rows["compiled"].target
        first_step = f"{seconds:.1f} s" + missed(seconds >= FIRST_STEP_SECONDS)
        if peers := [reports[name] for name in PEER_COLUMNS if name in reports]:
            best = min(peers, key=lambda report: report["step_ms"])
            ratio = best["step_ms"] / ours["step_ms"]
            speed_up = f"{ratio:.2f}x" + (f" of {target:g}x" + missed(ratio < target) if target else "")
            own, other = ours["peak_device_mb"], best["peak_device_mb"]
            if own is not None and other is not None:
                memory = f"{own:.0f} of {other:.0f}" + missed(own > other)
    return [*(shown.get(name, "") for name in PEER_COLUMNS + OUR_COLUMNS), speed_up, memory, first_step]


def missed(is_missed: bool) -> str:
    return " (missed)" if is_missed else ""


def markdown(columns: list[str], lines: list[list[str]]) -> str:
    cells = [columns, ["---"] * len(columns), *lines]
    return "".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |\n" for line in cells)
