"""Checks that ONNX Runtime gives Sintered's results for each exported function, at sizes far from the example's."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from sintered_side import sintered

# As a share of the largest value of a result.
TOLERANCE = 1e-4
# For the awkward values, as a share of each element.
ELEMENT_TOLERANCE = {"float16": 0.0, "float32": 1e-5, "float64": 1e-12}


def wrong_elements(got: np.ndarray, want: np.ndarray, each_alone: bool) -> np.ndarray:
    """Where the two differ. Integers, infinities and NaN must be equal."""
    if want.dtype.kind != "f":
        return np.asarray(got != want)
    if each_alone:
        # Sintered flushes denormal numbers to zero.
        relative, absolute = ELEMENT_TOLERANCE[want.dtype.name], 2 * np.finfo(want.dtype).tiny
    else:
        relative, absolute = 0.0, TOLERANCE * np.abs(want[np.isfinite(want)]).max(initial=1e-3)
    return np.asarray(~np.isclose(got, want, rtol=relative, atol=absolute, equal_nan=True))


def difference(got: np.ndarray, want: np.ndarray, each_alone: bool) -> str | None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype} {got.shape} should be {want.dtype} {want.shape}"
    wrong = wrong_elements(got, want, each_alone)
    if not wrong.any():
        return None
    return f"{wrong.sum()} wrong, from {np.flatnonzero(wrong)[:3]}: {got[wrong][:3]} should be {want[wrong][:3]}"


def failures(session: onnxruntime.InferenceSession, path: Path) -> list[str]:
    """What is wrong with the model on one file of inputs and results. If it holds no results, the model must fail."""
    with np.load(path) as case:
        inputs = {name: case[name].copy("C") for name in case if name.startswith("x")}
        expected = [case[f"y{index}"] for index in range(len(case) - len(inputs))]
    try:
        results = session.run(None, inputs)
    except InvalidArgument as error:
        return [str(error)] if expected else []
    if not expected:
        return ["the model should have failed"]
    found = {
        output.name: difference(got, want, each_alone=path.name.startswith("awkward"))
        for output, got, want in zip(session.get_outputs(), results, expected, strict=True)
    }
    return [f"{name}: {text}" for name, text in found.items() if text]


def check(model: Path) -> bool:
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    cases = sorted(model.parent.glob(f"{model.stem}.*.npz"))
    failed = [f"  at {path.suffixes[0][1:]}, {text}" for path in cases for text in failures(session, path)]
    print(f"{model.stem:22} {len(session.get_outputs()):3} outputs on {len(cases):2} inputs", *failed, sep="\n")
    return bool(cases) and not failed


def main() -> None:
    # The failures that are expected would be logged as errors.
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as folder:
        sintered("export", folder)
        passed = [check(model) for model in sorted(Path(folder).glob("*.onnx"))]
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
