"""The modules of `tools/gpu-check`, each of which uses only those before it.

| Module | Job |
|---|---|
| `payload` | builds and packs the binaries, and unpacks them where there is no cargo |
| `results` | appends rows and texts to the results' folder, and makes the table |
| `processes` | runs a command until its deadline, with all its files in the scratch folder |
| `schedule` | shares the time among the jobs |
| `machine` | finds out what the machine has |
| `checks`, `timings` | the jobs |
| `parts` | which jobs each part has |
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PEERS = ROOT / "tools/bench/peers"
