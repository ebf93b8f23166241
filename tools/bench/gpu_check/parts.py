"""Which jobs each part has, and at which sizes."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timing

from . import checks
from .machine import Machine
from .schedule import Job, Stage
from .timings import Comparison


class Workload(NamedTuple):
    # The speed-up that a compiled step aims at on a GPU.
    target: float
    # Sizes for the simulator, and sizes that fill a GPU.
    small: str
    large: str
    # A guess at the seconds that PyTorch takes to be timed on every count of cores.
    cpu_weight: float = 3


WORKLOADS = {
    "tiny": Workload(3.0, "batch=4,hidden=8", "batch=65536,hidden=256"),
    "mlp": Workload(3.0, "batch=8,inputs=20,hidden=16", "batch=8192,hidden=4096"),
    "nnue": Workload(3.0, "batch=16,features=48,hidden=16", "batch=32768,features=7680,hidden=1024", 12),
    "lstm": Workload(
        1.2, "batch=3,vocab=11,context=4,width=8,hidden=8", "batch=256,context=128,width=512,hidden=1024", 5
    ),
    "cnn": Workload(1.2, "batch=4,side=8,width=8,hidden=8", "batch=2048,width=64", 5),
    "resnet": Workload(1.2, "batch=6,side=16,width=2", "batch=512", 22),
    "gpt": Workload(
        1.2,
        "batch=2,vocab=24,context=9,width=16,heads=2,layers=1",
        "batch=8,vocab=32768,context=1024,width=768,heads=12,layers=6",
        18,
    ),
}
DECODE = Workload(1.0, "vocab=48,width=32,heads=4,kv_heads=2,layers=1,prompt=12,tokens=20", "")
# `torch.compile` takes up to a minute or two for each of the deep ones.
GROUPS = {"shallow": ["tiny", "mlp", "nnue", "lstm"], "deep": ["cnn", "resnet", "gpt"]}
# Each in the precision that people run it in. Decoding has bf16 weights in any.
FIRST_CONTACT = {"gpt": "bf16", "resnet": "bf16", "nnue": "f32", "decode": "f32"}
CPU_SECONDS = 0.3
MOST_LANES = 8

Part = Callable[[Machine], list[Stage]]


def spec(name: str, size: str) -> str:
    workload = WORKLOADS.get(name, DECODE)
    return f"{name}:" + {"usual": "", "small": workload.small, "large": workload.large}[size]


def side_by_side(machine: Machine, jobs: list[Job]) -> Stage:
    """The longest start first."""
    return Stage(sorted(jobs, key=lambda job: -job.weight), lanes=max(1, min(machine.cores // 2, MOST_LANES)))


def on_gpu(args: Namespace, machine: Machine, name: str, size: str, precision: str, profile: bool) -> Comparison:
    check = f"{name}, {size}, {'bf16 weights' if name == 'decode' else precision}"
    target = WORKLOADS.get(name, DECODE).target
    return Comparison(machine, check, spec(name, size), precision, args.peer_device, args.seconds, target, profile)


def first_contact(args: Namespace, machine: Machine) -> list[Stage]:
    gpu_size, cpu_size = ("small", "small") if args.small else ("large", "usual")
    gpu = [on_gpu(args, machine, name, gpu_size, precision, True) for name, precision in FIRST_CONTACT.items()]
    writer = args.peer_device if args.peer_device in machine.torch_devices else "cpu"
    cpu = {
        name: Comparison(machine, f"CPU, {name}, {cpu_size}", spec(name, cpu_size), "f32", writer, CPU_SECONDS)
        for name in WORKLOADS
    }
    untimed = checks.parity(machine) + checks.sanitized(machine)
    untimed += [comparison.prepare(warm_up="compiled" in args.peer_modes) for comparison in gpu]
    timed = [job for each in gpu for job in [each.ours_on_gpu("compiled"), *map(each.peer_on_gpu, args.peer_modes)]]
    timed += [job for name, comparison in cpu.items() for job in comparison.on_cpu(WORKLOADS[name].cpu_weight)]
    cases = [comparison.prepare(warm_up=False) for comparison in cpu.values()]
    return [side_by_side(machine, untimed + cases), Stage(timed)]


def workloads(args: Namespace, names: list[str], size: str, precision: str, machine: Machine) -> list[Stage]:
    comparisons = [on_gpu(args, machine, name, size, precision, False) for name in names]
    timed: list[Job] = []
    for comparison in comparisons:
        timed += [*map(comparison.ours_on_gpu, ["eager", "compiled"]), *map(comparison.peer_on_gpu, args.peer_modes)]
    cases = [comparison.prepare(warm_up="compiled" in args.peer_modes) for comparison in comparisons]
    return [side_by_side(machine, cases), Stage(timed)]


def conformance(args: Namespace, mode: str, machine: Machine) -> list[Stage]:
    return [Stage([checks.conformance(machine, mode, args.conformance)])]


def parts(args: Namespace) -> dict[str, Part]:
    known: dict[str, Part] = {
        "first-contact": partial(first_contact, args),
        "parity": lambda machine: [side_by_side(machine, checks.parity(machine))],
        "sanitizer": lambda machine: [side_by_side(machine, checks.sanitized(machine))],
    }
    for mode in ("eager", "compiled") if args.conformance else ():
        known[f"conformance-{mode}"] = partial(conformance, args, mode)
    for precision in timing.LOSS_TOLERANCES:
        for size in ("small",) if args.small else ("usual", "large"):
            for group, names in GROUPS.items():
                known[f"{precision}-{size}-{group}"] = partial(workloads, args, names, size, precision)
    return known
