"""Changes each key of a model's config files in turn, and checks that Sintered gives Python's results or refuses.

It also checks that `keys.rs` lists each key that Python reads, that no key which Python ignores is refused, and that
Python gives the same results for what Sintered saves.
"""

import argparse
import json
import logging
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import python_side
from asking import FIXTURES, ROOT, Score
from config_cases import GROUPS, OUR_ADAPTERS, VALUES, Subject
from python_side import Outputs

REFUSED = 3
TOLERANCE = 1e-4
# `transformers` resizes with torchvision, whose fixed point is coarser than Pillow's.
PICTURE_LEVELS = 1.2
MEAN_PICTURE_LEVELS = 0.1
UNKNOWN_KEY = "a_key_of_my_own"


@dataclass
class Lists:
    """What `keys.rs` says of a subject's keys."""

    listed: set[str]
    harmless: set[str]
    refuses_unknown: bool
    ignores_unknown: bool

    @classmethod
    def of(cls, subject: Subject) -> "Lists":
        source = (ROOT / "crates/sintered-models/src/keys.rs").read_text()
        bodies = dict(re.findall(r"const (\w+): Keys =\s+Keys \{(.*?)\};", source, re.DOTALL))
        text = " ".join(bodies[name] for name in subject.lists)

        def words(field: str) -> set[str]:
            return set(" ".join(re.findall(rf'{field}:\s+"(.*?)"', text, re.DOTALL)).split())

        return cls(words(r"\w+"), words("harmless"), "UnknownKeys::Refused," in text, "UnknownKeys::Ignored" in text)


def values_for(key: str, present: Any) -> list[Any]:
    """The values to try. `...` removes the key."""
    if key == "device":
        return ["cpu"]
    if isinstance(present, bool):
        changed: list[Any] = [not present]
    elif isinstance(present, int | float):
        changed = [present + 1, present * 2]
    else:
        changed = [True, False, 3] if present in (None, ...) else []
    return [value for value in [*changed, *VALUES.get(key, []), None, ...] if repr(value) != repr(present)]


def difference(ours: Outputs, theirs: Outputs) -> str | None:
    if theirs.labels is not None and ours.labels != list(theirs.labels):
        return f"the labels are {ours.labels}, not {theirs.labels}"
    for name, want in theirs.tensors.items():
        got = ours.tensors.get(name)
        if got is None or got.shape != want.shape:
            return f"{name} has shape {None if got is None else got.shape}, not {want.shape}"
        allowed = PICTURE_LEVELS * theirs.level if name == "picture" else TOLERANCE * want.abs().max()
        error = (got - want).abs().max()
        if name == "picture" and (got - want).abs().mean() > MEAN_PICTURE_LEVELS * theirs.level:
            return f"the picture is off by {(got - want).abs().mean() / theirs.level:.3g} levels on average"
        if not error <= allowed:
            return f"{name} is off by {error:.3g}, and may be by {allowed:.3g}"
    return None


def attempt(run: Callable[[Path], Outputs], folder: Path) -> Outputs | str:
    """Python's outputs, or its error."""
    try:
        return run(folder)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"


class Checker:
    def __init__(self, program: Path, work: Path, verbose: bool) -> None:
        self.program, self.work, self.verbose, self.score = program, work, verbose, Score()
        picture = torch.from_numpy(numpy.array(python_side.PICTURE)).permute(2, 0, 1).contiguous()
        inputs = {"ids": python_side.IDS, "images": python_side.IMAGES, "picture": picture}
        save_file(inputs, work / "input.safetensors", {"texts": "\n".join(python_side.TEXTS)})

    def ours(self, kind: str, folder: Path, *options: object) -> Outputs | str:
        """Sintered's outputs, or its refusal. A crash is an error."""
        shutil.rmtree(self.work / "saved", ignore_errors=True)
        command = [str(word) for word in (self.program, kind, folder, self.work, *options)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode == REFUSED:
            return done.stderr.strip()
        if done.returncode != 0:
            raise RuntimeError(f"{command} crashed: {done.stderr}")
        with safe_open(self.work / "output.safetensors", "pt") as file:
            labels, names = (file.metadata() or {}).get("labels"), file.keys()
            return Outputs({name: file.get_tensor(name).clone() for name in names}, labels and labels.split("\n"))

    def note(self, outcome: str, case: str, detail: str) -> None:
        self.score.count(outcome)
        if self.verbose:
            print(f"{outcome} {case}: {detail}", flush=True)

    def compare(self, case: str, ours: Outputs, theirs: Outputs | str, outcome: str) -> None:
        if fault := theirs if isinstance(theirs, str) else difference(ours, theirs):
            self.score.fault(case, fault)
        else:
            self.score.count(outcome)

    def check_folder(self, subject: Subject, folder: Path, case: str, must_load: bool) -> None:
        arguments = (subject.base, "--adapter", folder) if subject.base else (folder,)
        ours = self.ours(subject.kind, *arguments)
        if isinstance(ours, str) and not must_load:
            return self.note("refused", case, ours)
        theirs = attempt(subject.run, folder)
        if isinstance(theirs, str):
            if folder == subject.folder:
                return self.score.fault(case, f"Python cannot load it: {theirs}")
            return self.note("refused" if isinstance(ours, str) else "only Python refuses", case, theirs)
        if isinstance(ours, str):
            return self.score.fault(case, f"it is refused needlessly: {ours}")
        self.compare(case, ours, theirs, "same")
        self.compare(f"{case}, saved", ours, attempt(subject.run, self.work / "saved"), "same after saving")

    def check_subject(self, subject: Subject) -> None:
        lists = Lists.of(subject)
        unlisted = subject.keys - lists.listed
        if unlisted and subject.lists and not lists.refuses_unknown:
            self.score.fault(subject.name, f"Python reads {sorted(unlisted)}, which `keys.rs` does not list")
        self.check_folder(subject, subject.folder, subject.name, must_load=True)

        folder = self.work / "changed"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(subject.folder, folder)
        original = (folder / subject.file).read_text()
        for key in sorted(subject.keys | lists.listed | {UNKNOWN_KEY}):
            whole = json.loads(original)
            section = whole[subject.section] if subject.section else whole
            is_ignored = key == UNKNOWN_KEY and lists.ignores_unknown
            for value in values_for(key, section.get(key, ...)):
                section[key] = value
                if value is ...:
                    del section[key]
                (folder / subject.file).write_text(json.dumps(whole))
                case = f"{subject.name} {key}={value!r}"
                self.check_folder(subject, folder, case, must_load=is_ignored or key in lists.harmless)

    def check_our_adapters(self, cases: Iterable[tuple[str, str, dict[str, Any]]]) -> None:
        for name, kind, options in cases:
            case = f"our adapter for {name} with {options}"
            ours = self.ours(kind, FIXTURES / name, "--attach", json.dumps(options))
            if isinstance(ours, str):
                self.score.fault(case, ours)
            else:
                self.compare(case, ours, python_side.automatic(kind, self.work / "saved"), "same after saving")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--ours", type=Path, default=ROOT / "target/debug/probe", help="Sintered's side")
    parser.add_argument("--verbose", action="store_true", help="also print each refusal")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as work:
        checker = Checker(args.ours, Path(work), args.verbose)
        for group in args.only:
            for subject in GROUPS[group](Path(work)):
                checker.check_subject(subject)
        if "adapters" in args.only:
            checker.check_our_adapters(OUR_ADAPTERS)
    checker.score.finish()


if __name__ == "__main__":
    main()
