"""Times every public op and layer beside PyTorch, on sizes, layouts and dtypes drawn from a seed."""

import argparse
import json
import os
import signal
import sys
import tempfile
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from op_sweep import limits, report, workers
from op_sweep.catalogue import NUMBERS, Entry, Filter, draw_case
from op_sweep.draws import LAYOUTS, SIZES
from op_sweep.families import ENTRIES, FAMILIES
from op_sweep.sweep import Result, Sweep

PASSES = {"forward": [False], "backward": [True], "both": [False, True]}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench/ops", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", help="ops, families, or patterns such as '*pool2d'; all by default")
    add("--seed", type=int, default=0)
    add("--draws", type=int, default=3, metavar="N", help="cases for each op (default: 3)")
    add("--draw", type=int, metavar="K", help="only the case that the table calls #K")
    add("--size", action="append", choices=SIZES, default=[], help="draw only this size; may be repeated")
    add("--dtype", action="append", choices=[*NUMBERS, "bool"], default=[], help="likewise")
    add("--layout", action="append", choices=LAYOUTS, default=[], help="likewise")
    add("--pass", dest="passes", choices=PASSES, default="both", help="`backward` includes the forward pass")
    add("--seconds", type=float, default=0.005, help="how long each side of a case is timed (default: 0.005)")
    add("--threads", type=int, default=int(os.environ.get("SINTERED_THREADS", torch.get_num_threads())))
    add("--profile", action="store_true", help="also print each case's plan, and its time by kernel")
    add("--scale", type=int, metavar="N", help="compare the growth of time and memory at N times everyday sizes")
    add("--rows", type=int, default=60, metavar="N", help="rows of the table; 0 prints all (default: 60)")
    add("--json", type=Path, metavar="FILE", help="write every result there")
    add("--list", action="store_true", help="print the ops of each family")
    return parser.parse_args()


def selected(patterns: list[str]) -> list[Entry]:
    def matches(entry: Entry, pattern: str) -> bool:
        names = [entry.name, entry.name.split("/")[0], entry.name.split("::")[0], entry.family, *entry.covers]
        return any(fnmatchcase(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(entry, pattern) for entry in ENTRIES.values()):
            sys.exit(f"no op or family matches {pattern!r}; --list names them")
    return [entry for entry in ENTRIES.values() if any(matches(entry, pattern) for pattern in patterns or ["*"])]


def run(sweep: Sweep, options: argparse.Namespace, results: list[Result], scaled: list[Result]) -> None:
    only = Filter(options.size or (["everyday"] if options.scale else []), options.dtype, options.layout)
    for entry in selected(options.ops):
        if sys.stderr.isatty():
            print(f"\r\x1b[K{entry.name}\r", end="", file=sys.stderr)
        for number in range(options.draws) if options.draw is None else [options.draw]:
            for scale, found in [(1, results), (options.scale, scaled)]:
                if scale and (case := draw_case(entry, options.seed, number, only, scale)):
                    found.extend(sweep.run(case, PASSES[options.passes]))


def main() -> int:
    options = parse()
    if options.list:
        for family in FAMILIES:
            print(f"{family.name}:", *(entry.name for entry in family.entries))
        return 0

    # This process only makes data and compares results. It must start no threads, since it forks.
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    program, python = os.environ["SINTERED_SWEEP"], os.environ.get("OPENBLAS_PYTHON")
    machine = limits.load(Path(program).parent, options.threads)
    ours, wheel = workers.sintered(program, options.threads), workers.wheel(options.threads)
    openblas = workers.openblas(python, options.threads) if python else None
    results: list[Result] = []
    scaled: list[Result] = []
    finished = False
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        sweep = Sweep(ours, wheel, openblas, folder, options.seconds, options.profile, isolate=bool(options.scale))
        try:
            run(sweep, options, results, scaled)
            finished = True
        except KeyboardInterrupt:
            print("Interrupted: these are the cases so far.")
        finally:
            for worker in filter(None, (ours, wheel, openblas)):
                worker.stop()

    peers = f"PyTorch {torch.__version__}" + (", and * on OpenBLAS" if openblas else "; OPENBLAS_PYTHON is not set")
    print(f"seed {options.seed}, {options.threads} threads, {peers}\n")
    for result in results:
        for mode, profile in result.profiles.items():
            print(f"== {report.label(result)}, {mode}: {result.description}\n{profile}\n")
    if options.scale:
        report.print_growth(results, scaled, options.rows or None)
        report.print_problems(results + scaled)
    else:
        report.print_table(results, machine, options.rows or None)
        report.print_problems(results)
        report.print_summary(results)
    if options.json:
        lists = {"results": results, "scaled": scaled}
        rows = {name: [asdict(result) | {"ratios": result.ratios()} for result in lists[name]] for name in lists}
        options.json.write_text(json.dumps({"seed": options.seed, "threads": options.threads} | rows, indent=1))
    return 0 if finished and not any(result.failure for result in results + scaled) else 1


sys.exit(main())
