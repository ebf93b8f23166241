"""Cut the embedded subset from the four Fashion-MNIST files: `python cut.py FOLDER`."""

import gzip
import math
import struct
import sys
from pathlib import Path

KEPT = {"train": 10_000, "t10k": 2_000}


def first_items(idx: bytes, count: int) -> bytes:
    """An IDX file of bytes, with its first axis shortened to `count`."""
    rank = idx[3]
    _, *item = struct.unpack_from(f">{rank}I", idx, 4)
    return idx[:4] + struct.pack(f">{rank}I", count, *item) + idx[4 + 4 * rank :][: count * math.prod(item)]


for split, count in KEPT.items():
    for name in (f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"):
        whole = gzip.decompress((Path(sys.argv[1]) / name).read_bytes())
        (Path(__file__).parent / "data" / name).write_bytes(gzip.compress(first_items(whole, count), mtime=0))
