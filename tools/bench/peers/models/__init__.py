"""The models of the workloads. Each has a twin in `src/models`, whose parameters have the same names.

A model's `batch` draws a random batch, and its `forward` takes that batch's tensors by name and gives the loss.
"""

from torch import Tensor

Batch = dict[str, Tensor]
