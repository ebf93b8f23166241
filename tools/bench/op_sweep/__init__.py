"""The sweep of every public op and layer beside PyTorch, which `tools/bench/ops.md` describes."""
