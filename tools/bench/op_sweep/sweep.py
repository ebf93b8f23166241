"""Runs one case on each side."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from op_sweep import files
from op_sweep.catalogue import Case
from op_sweep.compare import disagreement
from op_sweep.draws import FLOATS, Input
from op_sweep.workers import Worker, WorkerError

# The least ratio of PyTorch's time to Sintered's that each mode should have.
GOALS = {"compiled": 1.0, "eager": 1 / 1.4}
# A case that misses a goal, or meets it by less than this factor, is timed again for `RETIMING` times as long.
MARGIN = 1.05
RETIMING = 3


@dataclass
class Result:
    """One pass of one case. The sides are `torch`, `openblas`, `eager` and `compiled`."""

    op: str
    family: str
    draw: int
    backward: bool
    size: str
    dtype: str
    layout: str
    description: str
    flops: float = 0
    bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    profiles: dict[str, str] = field(default_factory=dict)
    # Sintered failed, or gave another result.
    failure: str | None = None
    # PyTorch does not take these arguments.
    skipped: str | None = None

    @property
    def peer(self) -> str:
        return min((side for side in ("torch", "openblas") if side in self.seconds), key=self.seconds.__getitem__)

    def ratios(self) -> dict[str, float]:
        """The fastest PyTorch's time over Sintered's, for each mode that ran."""
        return {mode: self.seconds[self.peer] / self.seconds[mode] for mode in GOALS if mode in self.seconds}

    def score(self) -> float:
        """The worse mode's ratio over its goal."""
        return min(ratio / GOALS[mode] for mode, ratio in self.ratios().items())


@dataclass
class Sweep:
    sintered: Worker
    wheel: Worker
    openblas: Worker | None
    folder: str
    seconds: float
    profile: bool = False
    # Whether each request gets a new process, whose peak memory then owes nothing to earlier ones.
    isolate: bool = False

    def run(self, case: Case, passes: list[bool]) -> Iterator[Result]:
        """Yields a result for each of `passes` that the case has, where `True` is forward and backward."""
        for result in self.run_on_data(case, passes, 0):
            # In 16 bits, rounding can put one ReLU on the other side of 0, which changes a gradient by much more than
            # rounding does. A real difference shows on other data too.
            may_be_a_kink = result.failure and result.backward and result.dtype in ("bf16", "f16")
            yield from self.run_on_data(case, [True], 100) if may_be_a_kink else [result]

    def run_on_data(self, case: Case, passes: list[bool], first_seed: int) -> Iterator[Result]:
        entry, call, draw = case.entry, case.call, case.draw
        request: dict[str, Any] = {
            "op": entry.name,
            "settings": call.settings,
            "dtype": draw.dtype,
            "inputs": [
                files.make(x, first_seed + place, f"{self.folder}/input{place}") for place, x in enumerate(call.inputs)
            ],
            "weights": {},
            "cotangents": [],
            "seconds": self.seconds,
            "results": None,
            "profile": self.profile,
            "trim": self.isolate,
        }
        for backward in (False, True):
            result = Result(
                entry.name, entry.family, case.number, backward, draw.size, draw.dtype, draw.layout, case.describe()
            )
            wanted = backward in passes
            if backward and not (wanted and request["cotangents"]):
                return
            try:
                extra = {"results": f"{self.folder}/torch", "export": None if backward else f"{self.folder}/weight."}
                theirs = self.ask("torch", request | extra | ({} if wanted else {"seconds": 0}), result)
            except WorkerError as error:
                result.skipped = str(error)
                yield result
                return
            request["weights"] = request["weights"] or theirs["weights"]
            if wanted:
                self.measure(case, request, theirs["results"], result)
                yield result
            differentiable = request["weights"] or any(x.gradient for x in call.inputs)
            if not backward and entry.backward and differentiable and True in passes:
                request["cotangents"] = self.cotangents(theirs["results"], draw.layout)

    def cotangents(self, outputs: list[files.Stored], layout: str) -> list[files.Stored]:
        """In a channels-last network the gradients are channels-last too. Otherwise they are contiguous."""
        layout = layout if layout == "channels-last" else "contiguous"
        specs = [Input(tuple(y["shape"]), y["dtype"], layout) for y in outputs if y["dtype"] in FLOATS]
        return [files.make(spec, 20 + place, f"{self.folder}/cotangent{place}") for place, spec in enumerate(specs)]

    def measure(self, case: Case, request: dict[str, Any], expected: list[files.Stored], result: Result) -> None:
        entry = case.entry
        result.flops = case.call.flops * (3 if result.backward else 1)
        stored = [*request["weights"].values(), *request["cotangents"], *expected]
        result.bytes = sum(files.size_in_bytes(x.shape, x.dtype) for x in case.call.inputs)
        result.bytes += sum(files.size_in_bytes(x["shape"], x["dtype"]) for x in stored)

        @cache
        def exact() -> Any:
            return self.wheel.ask(request | {"widen": True, "seconds": 0, "results": f"{self.folder}/exact"})["results"]

        try:
            for mode in ("eager", "compiled") if entry.compiles else ("eager",):
                reply = self.ask(mode, request | {"results": f"{self.folder}/ours"}, result)
                result.profiles |= {mode: reply["profile"]} if reply["profile"] else {}
                difference = disagreement(reply["results"], expected, entry.compare, result.dtype, exact)
                result.failure = result.failure or (difference and f"{mode}: {difference}")
            # Only `f32` and `f64` products go to the BLAS.
            if self.openblas and entry.product and result.dtype in ("f32", "f64"):
                self.ask("openblas", request, result)
            if result.score() < MARGIN:
                missed = [mode for mode, ratio in result.ratios().items() if ratio < MARGIN * GOALS[mode]]
                for side in (result.peer, *missed):
                    self.ask(side, request | {"seconds": RETIMING * self.seconds}, result)
        except WorkerError as error:
            result.failure = str(error)

    def ask(self, side: str, request: dict[str, Any], result: Result) -> dict[str, Any]:
        """Runs the request on one side, and keeps that side's best time."""
        worker = {"torch": self.wheel, "openblas": self.openblas}.get(side) or self.sintered
        request = request | {"compiled": side == "compiled"}
        if self.isolate and side != "openblas":
            worker.stop()
        reply = worker.ask(request)
        result.seconds[side] = min(reply["seconds"], result.seconds.get(side, float("inf")))
        result.peak_bytes.setdefault(side, reply["peak_bytes"])
        return reply
