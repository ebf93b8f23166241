"""The machine's FMA peak and memory bandwidth, from `peers/limits.rs`."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "peers" / "limits.rs"


@dataclass
class Limits:
    f32_flops: float
    bytes_per_second: float


def load(folder: Path, threads: int) -> Limits | None:
    """Measures the limits once for each number of threads, and keeps them in `folder`. It needs x86 with AVX2."""
    saved = folder / f"sweep-limits-{threads}.json"
    if not saved.exists():
        try:
            saved.write_text(json.dumps(asdict(measure(threads))))
        except (OSError, subprocess.CalledProcessError):
            return None
    return Limits(**json.loads(saved.read_text()))


def measure(threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/limits"
        flags = ["-O", "--edition=2024", "-Ctarget-cpu=native", "-o", program]
        subprocess.run(["rustc", *flags, SOURCE], check=True, capture_output=True)

        def billions(name: str) -> float:
            line = subprocess.check_output([program, name], env=os.environ | {"SINTERED_THREADS": str(threads)})
            return float(re.findall(rb": ([\d.]+)", line)[0]) * 1e9

        return Limits(billions("peak"), billions("bandwidth"))
