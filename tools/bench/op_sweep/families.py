"""Every family of entries, in the order in which they run."""

from op_sweep.entries import images, indexing, losses, optimizers, pointwise, products, random, reductions, shapes

FAMILIES = [
    pointwise.POINTWISE,
    reductions.REDUCTIONS,
    reductions.NORMS,
    reductions.SEQUENCES,
    shapes.VIEWS,
    shapes.COPIES,
    indexing.INDEXING,
    images.CONVOLUTIONS,
    images.POOLS,
    images.RESAMPLING,
    products.PRODUCTS,
    products.TRANSFORMERS,
    products.RECURRENT,
    losses.LOSSES,
    random.RANDOM,
    optimizers.OPTIMIZERS,
]
ENTRIES = {entry.name: entry for family in FAMILIES for entry in family.entries}
