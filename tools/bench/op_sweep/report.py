"""The tables and the summary. A ratio is the fastest PyTorch's time over Sintered's, so more is better."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean

from op_sweep.limits import Limits
from op_sweep.sweep import GOALS, Result

# Sintered's growth counts as worse if it is this many times PyTorch's, and leaves it with the larger figure.
GROWTH_MARGIN = 1.5
# Smaller peaks say more about the allocator and the libraries' first use than about the op.
MIN_PEAK_BYTES = 8 << 20


def label(result: Result) -> str:
    return f"{result.op} #{result.draw} {'fwd+bwd' if result.backward else 'fwd'}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-2 else f"{seconds * 1e6:.1f} us"


def share(result: Result, limits: Limits | None) -> str:
    """Of the limit that the faster mode is nearer to. Data that fit in the cache can exceed the bandwidth."""
    if not limits:
        return ""
    seconds = min(result.seconds[mode] for mode in result.ratios())
    fma = result.flops / seconds / limits.f32_flops * (2 if result.dtype == "f64" else 1)
    memory = result.bytes / seconds / limits.bytes_per_second
    return f"{fma:.0%} FMA" if fma > memory else f"{memory:.0%} mem" if memory < 10 else "view"


def timed(results: Iterable[Result]) -> list[Result]:
    """The results that have a ratio, worst first."""
    return sorted((result for result in results if result.ratios()), key=Result.score)


def print_table(results: list[Result], limits: Limits | None, rows: int | None) -> None:
    print(f"{'compiled':>8} {'eager':>6} {'PyTorch':>11} {'limit':>8}  case")
    for result in timed(results)[:rows]:
        compiled, eager = (f"{result.ratios()[mode]:.2f}" if mode in result.seconds else "-" for mode in GOALS)
        peer = duration(result.seconds[result.peer]) + ("*" if result.peer == "openblas" else " ")
        print(f"{compiled:>8} {eager:>6} {peer:>11} {share(result, limits):>8}  {label(result)}: {result.description}")


def print_problems(results: list[Result]) -> None:
    for result in results:
        if result.skipped:
            print(f"skipped {label(result)}: {result.description}: {result.skipped}")
    for result in results:
        if result.failure:
            print(f"FAILED {label(result)}: {result.description}: {result.failure}")


def means(results: list[Result]) -> str:
    ratios = {mode: [result.ratios()[mode] for result in results if mode in result.seconds] for mode in GOALS}
    return ", ".join(f"{geometric_mean(values):.2f}x {mode}" for mode, values in ratios.items() if values)


def grouped(results: list[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def print_summary(everything: list[Result]) -> None:
    results = timed(everything)
    keys: list[Callable[[Result], str]] = [lambda r: r.family, lambda r: r.dtype, lambda r: r.size, lambda r: r.layout]
    for key in keys:
        print()
        for name, group in sorted(grouped(results, key).items()):
            missed = sum(result.score() < 1 for result in group)
            print(f"{name:>14}: {len(group):4} cases, {missed:3} miss a goal; {means(group)}")

    by_op = grouped(results, lambda result: result.op)
    slower = {mode: sum(result.ratios().get(mode, goal) < goal for result in results) for mode, goal in GOALS.items()}
    failed, skipped = sum(bool(r.failure) for r in everything), sum(bool(r.skipped) for r in everything)
    print(f"\n{len(results)} cases of {len(by_op)} ops; {failed} failed, and PyTorch refused {skipped}")
    print(f"slower than PyTorch, compiled: {slower['compiled']}; by more than 1.4x, eager: {slower['eager']}")
    print(f"geometric mean: {means(results)}")
    worst = [f"{op} ({means(group[:1])})" for op, group in list(by_op.items())[:5]]
    print("worst five ops, by their worst case: " + "; ".join(worst))


def print_growth(small: list[Result], large: list[Result], rows: int | None) -> None:
    """Compares each case with the same case at a larger size."""
    before = {label(result): result for result in timed(small)}
    lines = []
    for result in timed(large):
        base = before.get(label(result))
        for mode in result.ratios() if base else ():
            if not base or mode not in base.seconds:
                continue
            time, peer_time = (
                result.seconds[mode] / base.seconds[mode],
                result.seconds[result.peer] / base.seconds[base.peer],
            )
            peak, peer_peak = result.peak_bytes[mode], result.peak_bytes["torch"]
            # What the larger size adds leaves out the memory that each library takes at its first use.
            added, peer_added = (
                max(result.peak_bytes[s] - base.peak_bytes[s], MIN_PEAK_BYTES) for s in (mode, "torch")
            )
            excess = max(time / peer_time if result.ratios()[mode] < GOALS[mode] else 0, added / peer_added)
            times = f"{time:6.1f}x {peer_time:6.1f}x"
            memory = f"{peak / 1e6:7.0f} {peer_peak / 1e6:7.0f}"
            lines.append((excess, f"{excess:6.2f} {times} {memory}  {mode} {label(result)}: {result.description}"))
    print(f"{'excess':>6} {'time':>7} {'PyTorch':>7} {'MB':>7} {'PyTorch':>7}  case")
    for _, line in sorted(lines, reverse=True)[:rows]:
        print(line)
    worse = sum(excess > GROWTH_MARGIN for excess, _ in lines)
    print(f"\n{worse} of {len(lines)} grow more than {GROWTH_MARGIN} times as fast as PyTorch's, in time or in memory")
