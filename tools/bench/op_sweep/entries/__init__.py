"""The entries: how each op's arguments are drawn, and its twin in PyTorch.

Sintered's side of each is in the file of the same name in `tools/sweep/src/entries`.
"""
