"""What an entry of the sweep is, and the cases that are drawn from it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from op_sweep.draws import FLOATS, INTEGERS, LAYOUTS, SIZES, Call, Draw

NUMBERS = FLOATS + INTEGERS


@dataclass
class Step:
    """PyTorch's side of a case."""

    run: Callable[..., Any]
    # A layer, whose weights Sintered's layer gets too.
    module: Any = None
    # Parameters that a call changes, in their values or their gradients.
    updated: Sequence[Any] = ()


Twin = Callable[[list[Any], dict[str, Any]], Step]


@dataclass
class Entry:
    """An op or a layer. `name/variant` is another use of `name`."""

    name: str
    draw: Callable[[Draw], Call]
    twin: Twin
    dtypes: Sequence[str] = FLOATS
    # Other public names that only forward to this one.
    covers: Sequence[str] = ()
    backward: bool = True
    compiles: bool = True
    # How results are compared: `values`; `first`, where ties leave the other results open; `moments` for random ones.
    compare: str = "values"
    # Whether it spends its time in matrix products, so that PyTorch on OpenBLAS may be the faster peer.
    product: bool = False
    family: str = ""


@dataclass
class Family:
    """The entries of one module."""

    name: str
    entries: list[Entry] = field(default_factory=list)

    def add(self, name: str, draw: Callable[[Draw], Call], twin: Twin, **options: Any) -> None:
        self.entries.append(Entry(name, draw, twin, family=self.name, **options))

    def function(self, names: str, draw: Callable[[Draw], Call], twin: Callable[..., Any], **options: Any) -> None:
        """Adds an entry for each of the names, whose twin is `twin(*inputs, **settings)`."""
        for name in names.split():
            self.add(name, draw, lambda _, settings: Step(partial(twin, **settings)), **options)

    def layer(
        self,
        name: str,
        draw: Callable[[Draw], Call],
        build: Callable[..., Any],
        call: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        """Adds an entry whose twin is the module `build(**settings)`, called directly or as `call(module, *inputs)`."""

        def twin(_: list[Any], settings: dict[str, Any]) -> Step:
            module = build(**settings)
            return Step(partial(call, module) if call else module, module)

        self.add(name, draw, twin, **options)


@dataclass(frozen=True)
class Filter:
    """The sizes, dtypes and layouts to draw from. None of them means all."""

    sizes: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    layouts: Sequence[str] = ()


@dataclass
class Case:
    entry: Entry
    number: int
    draw: Draw
    call: Call

    def describe(self) -> str:
        shapes = " ".join("x".join(map(str, x.shape)) or "()" for x in self.call.inputs[:3])
        settings = " ".join(f"{name}={value}".replace(" ", "") for name, value in self.call.settings.items())
        return f"{self.draw.dtype} {self.draw.layout} {shapes} {settings}".strip()


def draw_case(entry: Entry, seed: int, number: int, only: Filter, scale: int = 1) -> Case | None:
    """The entry's case of this number, unless the filter leaves it no dtype. No other entry has an effect on it."""
    # `f32` gets half of the draws, and so do contiguous tensors. Everyday sizes get a third.
    dtypes = [dtype for dtype in entry.dtypes if dtype in only.dtypes or not only.dtypes]
    dtypes += ["f32"] * (len(dtypes) - 2) * ("f32" in dtypes)
    layouts = list(only.layouts or (*LAYOUTS, "contiguous", "contiguous"))
    sizes = list(only.sizes or (*SIZES, "everyday"))
    if not dtypes:
        return None

    # Dealing from shuffled lists gives consecutive cases different choices.
    order = random.Random(f"{seed} {entry.name}")
    turn = order.randrange(60) + number
    dealt = []
    for choices in (sizes, dtypes, layouts):
        deal, place = divmod(number, len(choices))
        random.Random(f"{order.random()} {deal}").shuffle(choices)
        dealt.append(choices[place])
    size, dtype, layout = dealt
    draw = Draw(random.Random(f"{seed} {entry.name} {number}"), size, dtype, layout, turn, scale)
    return Case(entry, number, draw, entry.draw(draw))
