"""What a page is made of: every component in every layer, declared once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kvcache.checks import integer, text
from kvcache.errors import InvalidArgument, InvalidType

MAX_RANKS = 1024


class DType(NamedTuple):
    num_bytes: int
    torch: str
    numpy: str  # unsigned bit patterns where NumPy has no such type


DTYPES = {
    "fp32": DType(4, "float32", "float32"),
    "fp16": DType(2, "float16", "float16"),
    "bf16": DType(2, "bfloat16", "uint16"),
    "fp8": DType(1, "float8_e4m3fn", "uint8"),
    "fp8_e5m2": DType(1, "float8_e5m2", "uint8"),
    "uint8": DType(1, "uint8", "uint8"),
}


@dataclass(frozen=True)
class Component:
    """One kind of state for each token, such as K, an MLA latent, an indexer cache or scales."""

    name: str
    num_heads: int
    head_dim: int
    dtype: str
    layers: tuple[int, ...] | None = None  # None for all of them
    first_head: int = 0  # set by `Layout.shard`

    def __post_init__(self) -> None:
        text(self.name, "a component's name")
        object.__setattr__(self, "num_heads", integer(self.num_heads, "num_heads", 1))
        object.__setattr__(self, "head_dim", integer(self.head_dim, "head_dim", 1))
        if self.dtype not in DTYPES:
            raise InvalidArgument(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if self.layers is not None:
            object.__setattr__(self, "layers", tuple(sorted({integer(n, "a layer") for n in self.layers})))

    @property
    def token_bytes(self) -> int:
        return self.num_heads * self.head_dim * DTYPES[self.dtype].num_bytes

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)


@dataclass(frozen=True)
class Shard:
    """A rank's place among tensor-parallel ranks and pipeline stages."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    layers: tuple[int, int] | None = None  # the stage's (start, stop), if the stages are not even

    def __post_init__(self) -> None:
        integer(self.tp_rank, "tp_rank", 0, integer(self.tp_size, "tp_size", 1, MAX_RANKS) - 1)
        integer(self.pp_rank, "pp_rank", 0, integer(self.pp_size, "pp_size", 1, MAX_RANKS) - 1)

    @property
    def rank(self) -> int:
        return self.pp_rank * self.tp_size + self.tp_rank

    @property
    def num_ranks(self) -> int:
        return self.pp_size * self.tp_size


class Plane(NamedTuple):
    """One component in one layer: the unit that has a tensor, and a fence when it is loaded."""

    layer: int
    component: Component


@dataclass(frozen=True)
class Layout:
    """Components are loaded in the order given, so list them in the order that a layer reads them."""

    num_layers: int
    components: tuple[Component, ...]
    part_of: "tuple[Layout, Shard] | None" = None  # set by `shard`

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_layers", integer(self.num_layers, "num_layers", 1))
        object.__setattr__(self, "components", tuple(self.components))
        if not all(isinstance(component, Component) for component in self.components):
            raise InvalidType("components must be Component objects")
        names = [component.name for component in self.components]
        if len(set(names)) != len(names) or not self.planes:
            raise InvalidArgument(f"a layout needs components with distinct names, not {names}")
        for component in self.components:
            for layer in component.layers or ():
                integer(layer, f"a layer of {component.name}", 0, self.num_layers - 1)

    @classmethod
    def mha(
        cls, num_layers: int, num_kv_heads: int, head_dim: int, dtype: str, extra: Iterable[Component] = ()
    ) -> "Layout":
        """Multi-head and grouped-query attention: components "k" and "v"."""
        return cls(num_layers, (*(Component(name, num_kv_heads, head_dim, dtype) for name in "kv"), *extra))

    @classmethod
    def mla(
        cls,
        num_layers: int,
        latent_dim: int,
        dtype: str,
        indexer_dim: int = 0,
        extra: Iterable[Component] = (),
    ) -> "Layout":
        """Multi-head latent attention: component "latent", after "indexer" for sparse attention."""
        indexer = [Component("indexer", 1, indexer_dim, dtype)] if indexer_dim else []
        return cls(num_layers, (*indexer, Component("latent", 1, latent_dim, dtype), *extra))

    def shard(self, shard: Shard) -> "Layout":
        """What one rank stores. Layers keep their numbers. With more ranks than heads, neighbours share a head."""
        if self.part_of is not None:
            raise InvalidArgument("this layout is a shard already")
        even = (n * self.num_layers // shard.pp_size for n in (shard.pp_rank, shard.pp_rank + 1))
        start, stop = shard.layers or even
        stage = range(integer(start, "a stage's start"), integer(stop, "a stage's stop", start + 1, self.num_layers))
        components = []
        for component in self.components:
            total = component.num_heads
            if max(total, shard.tp_size) % min(total, shard.tp_size):
                raise InvalidArgument(f"{total} heads of {component.name} do not divide among {shard.tp_size} ranks")
            layers = tuple(n for n in stage if component.layers is None or n in component.layers)
            first, count = shard.tp_rank * total // shard.tp_size, max(total // shard.tp_size, 1)
            components.append(replace(component, layers=layers, first_head=first, num_heads=count))
        return Layout(self.num_layers, tuple(components), (self, shard))

    @property
    def whole(self) -> "Layout":
        """The layout of all ranks together."""
        return self.part_of[0] if self.part_of else self

    def describe(self) -> str:
        """What a page holds, exactly. Stored pages are named with it, so its wording must not change."""
        parts = [
            f"{c.name!r} heads {c.first_head}-{c.heads[-1]} x {c.head_dim} {c.dtype}"
            + ("" if c.layers is None or len(c.layers) == self.num_layers else f" in layers {list(c.layers)}")
            for c in self.components
        ]
        own = f"{self.num_layers} layers of {', '.join(parts)}"
        whole = self.whole.describe() if self.part_of else own
        return own if own == whole else f"{own}, out of {whole}"

    @cached_property
    def part(self) -> Shard:
        return self.part_of[1] if self.part_of else Shard()

    def overlap(self, other: "Layout") -> dict[int, tuple[int, range]]:
        """For each plane with heads that another shard has too: its id in the other, and those heads."""
        shared = {}
        for n, (layer, ours) in enumerate(self.planes):
            if (m := other._plane_ids.get((layer, ours.name))) is not None:
                a, b = ours.heads, other.planes[m].component.heads
                if heads := range(max(a.start, b.start), min(a.stop, b.stop)):
                    shared[n] = (m, heads)
        return shared

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        return tuple(
            Plane(layer, component)
            for layer in range(self.num_layers)
            for component in self.components
            if component.layers is None or layer in component.layers
        )

    @cached_property
    def planes_by_layer(self) -> list[list[int]]:
        by_layer: list[list[int]] = [[] for _ in range(self.num_layers)]
        for n, plane in enumerate(self.planes):
            by_layer[plane.layer].append(n)
        return by_layer

    @property
    def token_bytes(self) -> int:
        return sum(plane.component.token_bytes for plane in self.planes)

    def plane_id(self, layer: int, component: str) -> int:
        """The position in `planes`."""
        try:
            return self._plane_ids[layer, component]
        except (KeyError, TypeError):
            names = ", ".join(c.name for c in self.components)
            raise InvalidArgument(
                f"no component {component!r} in layer {layer!r}: the layout has {self.num_layers} layers of {names}"
            ) from None

    @cached_property
    def _plane_ids(self) -> dict[tuple[int, str], int]:
        return {(plane.layer, plane.component.name): n for n, plane in enumerate(self.planes)}
