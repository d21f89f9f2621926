"""The only way from a cache to its pool's bytes. It waits for the plane's load."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from kvcache.device import Pool
from kvcache.errors import Unavailable
from kvcache.fence import Fence
from kvcache.layout import DTYPES

if TYPE_CHECKING:
    import torch

Kernel = Callable[[NDArray[Any]], object]


class Planes:
    def __init__(self, pool: Pool) -> None:
        self._device = pool.device
        self._layout = pool.geometry.layout
        self._loads: dict[int, Fence] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._arrays: list[NDArray[Any]] = []
        geometry = pool.geometry
        num_pages = geometry.num_pages + 1
        for (_, component), base, size in zip(self._layout.planes, geometry.bases, geometry.sizes, strict=True):
            flat = pool.memory.array[base : base + num_pages * size].view(DTYPES[component.dtype].numpy)
            self._arrays.append(flat.reshape(num_pages, -1, component.num_heads, component.head_dim))

    def loading(self, events: Sequence[Fence]) -> None:
        # Loads share one stream, so a plane's newest event also stands for its older ones.
        self._loads = dict(enumerate(events))

    def launch(self, layer: int, component: str, kernel: Kernel) -> Fence:
        plane = self._layout.plane_id(layer, component)
        self._wait_for_load(plane)
        return self._device.compute.launch(partial(kernel, self._arrays[plane]))

    def array(self, layer: int, component: str) -> NDArray[Any]:
        plane = self._layout.plane_id(layer, component)
        self._wait_for_load(plane)
        self._device.order_caller()
        return self._arrays[plane]

    def tensor(self, layer: int, component: str) -> "torch.Tensor":
        array, plane = self.array(layer, component), self._layout.plane_id(layer, component)
        if plane not in self._tensors:
            try:
                import torch
            except ImportError:
                raise Unavailable("tensors need torch: pip install torch") from None
            dtype = DTYPES[self._layout.planes[plane].component.dtype]
            self._tensors[plane] = torch.from_numpy(array).view(getattr(torch, dtype.torch))
        return self._tensors[plane]

    def _wait_for_load(self, plane: int) -> None:
        if (event := self._loads.pop(plane, None)) is not None:
            self._device.compute.wait(event)
