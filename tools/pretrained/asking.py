"""What the checks of tokenizers, chat templates and generation share: how to ask Sintered, and how to keep score."""

import argparse
import json
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "crates/sintered-models/tests/fixtures"


def parser(description: str | None) -> argparse.ArgumentParser:
    """The option that all these scripts have."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--ours", type=Path, default=ROOT / "target/debug/sintered-pretrained", help="Sintered's side")
    return result


def ask(ours: Path, question: str, folder: Path, **request: object) -> Any:
    """Sintered's answer. A refusal is an answer, but a crash is an error."""
    command = [str(ours), "language", str(folder), "text", question]
    done = subprocess.run(command, input=json.dumps(request).encode(), check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def is_refusal(answer: object) -> bool:
    return isinstance(answer, dict) and "error" in answer


def edit(path: Path, changes: dict[str, Any]) -> None:
    """Gives a JSON file these keys, and makes it if need be. A value of `...` removes its key."""
    values = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (values | changes).items() if value is not ...}))


class Score:
    """Counts outcomes, and prints each that is a fault."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def count(self, outcome: str) -> None:
        self.counts[outcome] += 1

    def fault(self, case: str, detail: str) -> None:
        self.count("faults")
        print(f"FAULT {case}: {detail}", flush=True)

    def finish(self) -> None:
        """Prints the counts, and fails if there was a fault or nothing was the same."""
        print(", ".join(f"{outcome}: {count}" for outcome, count in sorted(self.counts.items())))
        raise SystemExit(self.counts["faults"] > 0 or self.counts["same"] == 0)
