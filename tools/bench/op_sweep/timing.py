"""PyTorch's side: it answers the same requests as `tools/sweep/src/measure.rs`, and times them in the same way."""

import contextlib
import ctypes
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

import torch

from op_sweep import files
from op_sweep.families import ENTRIES

BATCH_SECONDS = 1e-4
MIN_BATCHES = 3
PATIENCE_SECONDS = 0.1


def fastest(budget: float, call: Callable[[], Any]) -> float:
    """The seconds that one call takes, in the fastest of the batches that fit in `budget`."""
    start, best, calls, batches = time.perf_counter(), float("inf"), 1, 0
    while True:
        batch_start = time.perf_counter()
        for _ in range(calls):
            call()
        end = time.perf_counter()
        best, batches = min(best, (end - batch_start) / calls), batches + 1
        if end - batch_start < BATCH_SECONDS:
            calls *= 2
        if end - start > budget and (batches >= MIN_BATCHES or end - start > PATIENCE_SECONDS):
            return best


def peak_resident_bytes(reset: bool = False) -> int:
    with contextlib.suppress(OSError):
        if reset:
            Path("/proc/self/clear_refs").write_text("5")
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return 0


def flattened(outputs: Any) -> list[torch.Tensor]:
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    return [tensor for output in outputs or () for tensor in flattened(output)]


def measure(request: dict[str, Any]) -> dict[str, Any]:
    """With `widen`, it computes in `f64`, to settle a disagreement. With `export`, it writes a layer's weights."""

    def load(stored: files.Stored) -> torch.Tensor:
        x = files.read(stored)
        return x.double() if request.get("widen") and x.is_floating_point() else x

    torch.manual_seed(0)
    inputs, cotangents = [load(x) for x in request["inputs"]], [load(x) for x in request["cotangents"]]
    step = ENTRIES[request["op"]].twin(inputs, request["settings"])
    params: dict[str, torch.Tensor] = {}
    if step.module is not None:
        step.module.to(files.DTYPES[request["dtype"]])
        if request.get("widen"):
            step.module.double()
        if inputs[0].dim() in (4, 5) and inputs[0].stride(1) == 1:
            step.module.to(memory_format=torch.channels_last if inputs[0].dim() == 4 else torch.channels_last_3d)
        params = dict(sorted(step.module.named_parameters()))
    exported = params.items() if request.get("export") else ()
    weights = {name: files.write(param, request["export"] + name) for name, param in exported}

    run = step.run
    if cotangents:
        tracked = [
            x.requires_grad_() for x, stored in zip(inputs, request["inputs"], strict=True) if stored["gradient"]
        ]
        leaves = [*tracked, *params.values()]

        def call() -> Any:
            outputs = run(*inputs)
            floats = outputs if isinstance(outputs, torch.Tensor) else filter_floats(flattened(outputs))
            return outputs, torch.autograd.grad(floats, leaves, cotangents, materialize_grads=True)
    else:

        def call() -> Any:
            return run(*inputs)

    with torch.set_grad_enabled(bool(cotangents)):
        if request.get("trim"):
            ctypes.CDLL(None).malloc_trim(0)
        resident = peak_resident_bytes(reset=True)
        outputs = flattened(call())
        peak_bytes = peak_resident_bytes() - resident
        outputs += [x for param in step.updated for x in (param, param.grad)]
        prefix = request["results"]
        results = [files.write(y, f"{prefix}{position}") for position, y in enumerate(outputs)] if prefix else []
        del outputs
        seconds = fastest(request["seconds"], call) if request["seconds"] else 0.0
    return {"seconds": seconds, "peak_bytes": peak_bytes, "results": results, "weights": weights}


def filter_floats(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x for x in tensors if x.is_floating_point()]


def serve(requests: Iterable[str], replies: TextIO, threads: int) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    for line in requests:
        try:
            reply = measure(json.loads(line))
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.stdin, sys.stdout, int(sys.argv[1]))
