"""Divides the parameters among the workers of one host, as if they lay end to end, and moves shards between them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fulltilt.engine.internals import foreach_add, foreach_copy
from fulltilt.training.workers.process_group import ProcessGroup

_LINE = 64  # bytes

# One for each parameter, in its memory order.
Tensors = Sequence[Tensor | None]


class _Piece(NamedTuple):
    """A run of one parameter's values."""

    parameter: int
    start: int
    length: int
    offset: int  # in bytes, with all parameters end to end

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided((self.length,), (1,), int(tensor.storage_offset()) + self.start)


class Shards:
    """Each worker has a shared copy of all the parameters' bytes, which only it writes to.

    In the others' shards, that copy carries gradients to their owners. In its own, it carries results back.
    """

    def __init__(self, parameters: Sequence[Tensor], group: ProcessGroup) -> None:
        *offsets, total = accumulate((-(-each.nbytes // _LINE) * _LINE for each in parameters), initial=0)
        copies = group.shared_bytes(group.size * max(total, _LINE)).view(group.size, -1)
        borders = [total // _LINE * rank // group.size * _LINE for rank in range(group.size + 1)]

        def pieces_of(rank: int) -> list[_Piece]:
            pieces = []
            for index, (parameter, offset) in enumerate(zip(parameters, offsets, strict=True)):
                first, end = max(offset, borders[rank]), min(offset + parameter.nbytes, borders[rank + 1])
                if first < end:
                    size = parameter.itemsize
                    pieces.append(_Piece(index, (first - offset) // size, (end - first) // size, first))
            return pieces

        def places(owner: int, writer: int) -> list[tuple[_Piece, Tensor]]:
            typed = ((piece, parameters[piece.parameter].dtype) for piece in pieces_of(owner))
            return [(p, copies[writer, p.offset : p.offset + p.length * kind.itemsize].view(kind)) for p, kind in typed]

        rank, others = group.rank, [each for each in range(group.size) if each != group.rank]
        self._group, self._own = group, {id(parameters[piece.parameter]): piece for piece in pieces_of(rank)}
        self._outgoing = [place for other in others for place in places(other, rank)]
        self._incoming = [place for other in others for place in places(rank, other)]
        self._own_results = places(rank, rank)
        self._other_results = [place for other in others for place in places(other, other)]
        self._places: dict[int, list[Tensor]] = {id(each): [] for each in parameters}
        for piece, place in self._own_results + self._incoming:
            self._places[id(parameters[piece.parameter])].append(place)

    def part_of(self, weight: Tensor, tensor: Tensor) -> Tensor:
        return self._own.get(id(weight), _Piece(0, 0, 0, 0)).of(tensor)

    def places_of(self, weight: Tensor) -> list[Tensor]:
        return self._places[id(weight)]

    @torch.no_grad()
    def send(self, gradients: Tensors) -> None:
        """A message between the workers must follow, and then `add_up` or a partial update."""
        for piece, place in self._outgoing:
            if gradients[piece.parameter] is None:
                place.zero_()
        if pairs := _pairs(self._outgoing, gradients):
            foreach_copy(pairs[1], pairs[0])

    @torch.no_grad()
    def add_up(self, gradients: Tensors) -> None:
        """Leaves the totals in this worker's shard of them."""
        if pairs := _pairs(self._incoming, gradients):
            foreach_add(*pairs)

    @torch.no_grad()
    def all_gather(self, tensors: Tensors) -> None:
        """Gives each worker the others' shards. A message must have passed since the last call."""
        if pairs := _pairs(self._own_results, tensors):
            foreach_copy(pairs[1], pairs[0])
        self.fetch(tensors)

    @torch.no_grad()
    def fetch(self, tensors: Tensors) -> None:
        """The second half of `all_gather`, for shards that an update has already put in their places."""
        self._group.barrier()
        if pairs := _pairs(self._other_results, tensors):
            foreach_copy(*pairs)


def _pairs(places: list[tuple[_Piece, Tensor]], tensors: Tensors) -> list[list[Tensor]]:
    """The pieces of those tensors that are there, and their places in shared memory."""
    found = [(piece.of(each), place) for piece, place in places if (each := tensors[piece.parameter]) is not None]
    return list(map(list, zip(*found, strict=True)))
