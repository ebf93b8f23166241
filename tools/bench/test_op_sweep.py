"""Every public op and layer has an entry in the op sweep, on both sides. It runs without PyTorch."""

import importlib
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

ROOT = Path(__file__).parents[2]

# The types and modules whose functions are ops, apart from layers, losses and optimisers.
OWNERS = r"Tensor|SparseTensor|Normal|Bernoulli|Categorical|generate::Sampler|nn::\w+"

COMPUTE_NOTHING = """
    as_slice backward detach from_fill from_fill_bytes from_slice from_vec new to with_grad Identity Layer Sequential
    Normal::mean Normal::std KvCache::positions SparseTensor::with_values TransformerConfig::activation
"""
# These run once, when a model is built or converted.
SET_UP = "Init::tensor QuantizedWeight::dequantize"
# Each of these runs the kernels of the entry that it is listed with.
SAME_KERNELS = {
    "Gru": "Gru::forward_with",
    "Lstm": "Lstm::forward_with",
    "MixtureOfExperts": "MixtureOfExperts::forward_with_balance_loss",
    "Rnn": "Rnn::forward_with",
    "LearnedPositions": "LearnedPositions::forward_at",
    "RotaryPositions": "RotaryPositions::forward_at",
    "SinusoidalPositions": "SinusoidalPositions::forward_at",
    "KvCache::attend": """MultiheadAttention::forward_cached TransformerDecoder::forward_cached
        TransformerEncoder::forward_cached TransformerEncoderLayer::forward_cached""",
    "MultiheadAttention::forward_masked": "TransformerEncoder::forward_masked TransformerEncoderLayer::forward_masked",
    "Sampler::penalize": "Sampler::sample_after",
    "embedding": "QuantizedWeight::embedding",
}


def public_ops() -> set[str]:
    """The public names that need an entry. A `try_` form or a `forward` counts as its plain name."""
    names = set()
    for line in (ROOT / "tools/api/sintered.txt").read_text().splitlines():
        layer_or_optimizer = re.match(r"sintered::(?:nn|optim)::(\w+)(<\w+>)?: .*(nn::Layer|optim::Optimizer)", line)
        function = re.match(r"pub fn sintered::(?:optim::)?(\w+)\(.* -> sintered::tensor::Tensor$", line)
        if found := layer_or_optimizer or function:
            names.add(found[1])
        elif found := re.match(rf"pub fn sintered::({OWNERS}|\w+Loss)::(?:try_)?(\w+).*? -> (.*)", line):
            owner, method, result = found[1].split("::")[-1], found[2], found[3]
            if re.search(r"\bSelf\b" if owner == "Tensor" else r"\bTensor\b", result) and "&" not in result:
                names.add(method if owner == "Tensor" else owner if method == "forward" else f"{owner}::{method}")
    return names


class Coverage(unittest.TestCase):
    entries: dict[str, Any]
    catalogue: Any

    @classmethod
    def setUpClass(cls) -> None:
        torch = MagicMock()
        torch.nn.Module = torch.nn.Linear = object
        with patch.dict(
            sys.modules, {"torch": torch, "torch.nn": torch.nn, "torch.nn.functional": torch.nn.functional}
        ):
            cls.entries = importlib.import_module("op_sweep.families").ENTRIES
            cls.catalogue = importlib.import_module("op_sweep.catalogue")

    def test_every_public_op_has_an_entry(self) -> None:
        covered = {name for entry in self.entries.values() for name in (entry.name, *entry.covers)}
        exempt = " ".join([COMPUTE_NOTHING, SET_UP, *SAME_KERNELS.values()]).split()
        self.assertGreater(len(public_ops()), 300)
        self.assertEqual(public_ops() - covered - set(exempt), set())
        self.assertEqual(SAME_KERNELS.keys() - covered, set())

    def test_both_sides_have_the_same_entries(self) -> None:
        program = os.environ.get("SINTERED_SWEEP")
        command = [program] if program else ["cargo", "run", "--quiet", "--package", "sintered-sweep", "--"]
        names = subprocess.check_output([*command, "--list"], cwd=ROOT, text=True).split()
        self.assertEqual(set(names), set(self.entries))
        self.assertEqual(len(names), len(self.entries))

    def test_a_case_depends_only_on_its_seed_and_number(self) -> None:
        def described(entry: Any, seed: int) -> list[str]:
            cases = [self.catalogue.draw_case(entry, seed, number, self.catalogue.Filter()) for number in range(6)]
            return [case.describe() for case in cases]

        for entry in self.entries.values():
            self.assertEqual(described(entry, 1), described(entry, 1), entry.name)
            self.assertNotEqual(described(entry, 1), described(entry, 2), entry.name)
