"""Draws, and the two ways that one changes a network: noise in layers, and other weights."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqconvert.distributed import current_shard
from uqconvert.engine.graph.tracing import Leaf

# Small noise is made for several draws at once, in blocks of about this many numbers.
_BLOCK = 4096
_LARGEST_KEPT = 2**18


def seeded_generator(*key: object) -> torch.Generator:
    """Each kind of device has its own stream of numbers, so noise for any of them is drawn on the processor."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little") >> 1)


def drawn(
    make: Callable[..., Tensor], shape: Sequence[int], generator: torch.Generator, device: torch.device
) -> Tensor:
    noise = make(shape, generator=generator, device=generator.device, dtype=torch.float32)
    # On MPS, a copy that does not wait may read memory that has been freed.
    return noise.to(device, non_blocking=device.type == "cuda")


@contextmanager
def seeded_construction(seed: int) -> Iterator[None]:
    """Whatever mode the caller is in, make ordinary tensors, and leave the global generator as it was."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


@dataclass
class KeptNoise:
    """The activations' noise between calls, up to `room` bytes. An accelerator would wait while it was drawn again."""

    room: int
    blocks: dict[Hashable, tuple[Hashable, Tensor]] = field(default_factory=dict)

    def get(self, place: Hashable, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Each `place` holds the noise for its latest `key`."""
        held, block = self.blocks.pop(place, (None, None))
        self.room += 0 if block is None else block.nbytes
        block = make() if block is None or held != key else block
        if block.nbytes <= self.room:
            self.blocks[place], self.room = (key, block), self.room - block.nbytes
        return block


@dataclass(frozen=True)
class Draw:
    """One function out of the distribution. Its noise depends only on `seed`, `index` and the site's name.

    A draw for training has no seed, and its noise is fresh each time. Under `torch.vmap`, `index` and
    `member` are tensors, and `span` holds every index of the batch. `tables` keeps each site's noise for the
    latest span between calls, since making it takes longer than a small network does.
    """

    index: Any
    member: Any
    seed: int | None
    per_input: bool = False
    span: range | None = None
    blocks: dict[Any, tuple[int, Tensor]] = field(default_factory=dict, repr=False, compare=False)
    tables: dict[str, tuple[Any, Tensor]] = field(default_factory=dict, repr=False, compare=False)
    kept: KeptNoise | None = field(default=None, repr=False, compare=False)

    def select(self, members: Tensor) -> Tensor:
        """The member's row. Under `torch.vmap`, torch 2.8 cannot index with a tensor that has no axes."""
        if isinstance(self.member, Tensor):
            return members.index_select(0, self.member.view(1))[0]
        return members[self.member]

    def normal(self, site: str, shape: Sequence[int], like: Tensor) -> Tensor:
        return self._noise(torch.randn, site, tuple(shape), like.device).to(like.dtype)

    def normal_like(
        self, site: str, x: Tensor, batch_axes: Sequence[int], shape: Sequence[int] | None = None
    ) -> Tensor:
        """Noise for an activation, which broadcasts over the batch unless each input gets its own."""
        return self._activation_noise(torch.randn, site, x, batch_axes, shape or x.shape).to(x.dtype)

    def uniform_like(self, site: str, x: Tensor, batch_axes: Sequence[int], shape: Sequence[int]) -> Tensor:
        """Always float32: half precision is too coarse for small rates."""
        return self._activation_noise(torch.rand, site, x, batch_axes, shape)

    def _activation_noise(
        self,
        make: Callable[..., Tensor],
        site: str,
        x: Tensor,
        batch_axes: Sequence[int],
        shape: Sequence[int],
    ) -> Tensor:
        sizes = tuple(
            1 if axis in batch_axes and not self.per_input else size for axis, size in enumerate(shape)
        )
        shard = current_shard()
        if shard is None or not self.per_input or len(batch_axes) != 1 or sizes[batch_axes[0]] % shard.rows:
            return self._laid_out(make, site, sizes, x)
        # These rows' part of the noise for the whole batch, as one process would draw it.
        axis, each = batch_axes[0], sizes[batch_axes[0]] // shard.rows
        whole = self._laid_out(make, site, (*sizes[:axis], each * shard.total, *sizes[axis + 1 :]), x)
        return whole.narrow(axis, each * shard.start, sizes[axis])

    def _laid_out(self, make: Callable[..., Tensor], site: str, sizes: tuple[int, ...], x: Tensor) -> Tensor:
        if len(sizes) != 4:
            return self._noise(make, site, sizes, x.device, self.kept)
        # Channels last, as the fast path's activations are: mixed layouts multiply slowly.
        return self._noise(make, site, (sizes[0], *sizes[2:], sizes[1]), x.device, self.kept).permute(
            0, 3, 1, 2
        )

    def _noise(
        self,
        make: Callable[..., Tensor],
        site: str,
        shape: tuple[int, ...],
        device: torch.device,
        kept: KeptNoise | None = None,
    ) -> Tensor:
        if self.seed is None:
            return make(shape, device=device, dtype=torch.float32)
        size = max(_BLOCK // max(math.prod(shape), 1), 1)

        def block(number: int) -> Tensor:
            assert self.seed is not None
            return drawn(make, (size, *shape), seeded_generator(self.seed, site, number), device)

        if self.span is not None:
            first, last = self.span[0] // size, self.span[-1] // size
            wanted = (self.seed, shape, device, first, last)
            held, table = self.tables.get(site, (None, None))
            if table is None or held != wanted:
                table = torch.cat([block(number) for number in range(first, last + 1)])
                if table.numel() <= _LARGEST_KEPT:
                    self.tables[site] = wanted, table
            return table.index_select(0, self.index.view(1) - first * size)[0]
        number, row = divmod(self.index, size)
        if kept is not None:
            return kept.get((site, number), (self.seed, shape), lambda: block(number))[row]
        if size == 1:
            return block(number)[0]
        if self.blocks.get((site, shape), (None,))[0] != number:
            self.blocks[site, shape] = number, block(number)
        return self.blocks[site, shape][1][row]


class NoiseLayer(Leaf):
    """A layer in the network that acts on activations. The sampler sets `draw`; None is no noise.

    A layer that runs twice in a pass takes new noise each time, through `next_site`. It counts its own `calls`,
    because a hook would switch off the very fast paths of PyTorch that can skip it.
    """

    draw: Draw | None = None
    token_axes: Mapping[str, Sequence[int]] = {}

    def __init__(self, site: str, batch_axes: Mapping[str, Sequence[int]] | None = None) -> None:
        super().__init__()
        self.site = site
        self.batch_axes = {rank: list(map(int, axes)) for rank, axes in dict(batch_axes or {}).items()}
        self.calls = 0

    def shared_along_tokens(self, token_axes: Mapping[str, Sequence[int]] | None) -> Self:
        self.token_axes = {rank: list(map(int, axes)) for rank, axes in dict(token_axes or {}).items()}
        return self

    def noise_shape(self, x: Tensor) -> list[int]:
        """In prediction all tokens of a text get the same noise, so padding cannot change it."""
        seeded = self.draw is not None and self.draw.seed is not None
        shared = set(self.token_axes.get(str(x.ndim), ()) if seeded else ()) - set(self.axes_of_batch(x.ndim))
        return [1 if axis in shared else size for axis, size in enumerate(x.shape)]

    def axes_of_batch(self, rank: int) -> Sequence[int]:
        return self.batch_axes.get(str(rank), [0])

    def next_site(self) -> str:
        self.calls += 1
        return f"{self.site}#{self.calls}"


class Variation(nn.Module, ABC):
    """Other values for some of the network's tensors, by the draw. The network's own stay as they are."""

    @abstractmethod
    def names(self) -> Sequence[str]:
        """The tensors that it sets, as in the source's `state_dict`."""

    @abstractmethod
    def tensors(self, net: nn.Module, draw: Draw) -> dict[str, Tensor]: ...

    def centre(self, net: nn.Module) -> dict[str, Tensor]:
        """The values with no noise and no spread between members. Those left out are the network's own."""
        return {}
