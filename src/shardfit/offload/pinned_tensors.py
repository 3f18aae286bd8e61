"""Pinned host tensors that last, packed so that little of the pinned memory is wasted.

torch rounds each pinned allocation up to a power of two. So this asks only for powers of two, and fills each *slab*
with the tensors that fit.
"""

from collections.abc import Iterator, Sequence

import torch

_ALIGNMENT = 512
_SLAB, _TENSORS_PER_SLAB = 2**30, 8  # a slab is larger only to hold so many of the largest tensor


def pack(sizes: Sequence[int]) -> list[tuple[int, dict[int, int]]]:
    """Each slab's size, and the offsets in it by the tensors' numbers. Earlier tensors go into earlier slabs."""
    waiting = {number: -(-size // _ALIGNMENT) * _ALIGNMENT for number, size in enumerate(sizes) if size}
    most, slabs = max(_SLAB, _TENSORS_PER_SLAB * max(sizes, default=0)), []
    while waiting:
        first, rest = next(iter(waiting.values())), min(most, sum(waiting.values()))
        size = 1 << max((first - 1).bit_length(), rest.bit_length() - 1)
        offsets, end = {}, 0
        for number, needed in list(waiting.items()):
            if end + needed <= size:
                offsets[number], end = end, end + waiting.pop(number)
        slabs.append((size, offsets))
    return slabs


def pinned_like(likes: Sequence[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    """Host tensors for copies to and from `device`, each with a storage of its own. A slab is made when it is reached.

    They are pageable where the driver can pin no more, and in a forecast.
    """
    slabs = iter(pack([like.nbytes for like in likes]))
    made: dict[int, torch.UntypedStorage] = {}
    can_pin = device.type != "cpu"
    for number, like in enumerate(likes):
        if can_pin and like.nbytes and number not in made:
            size, offsets = next(slabs)
            try:
                slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
                made.update({each: slab[start : start + likes[each].nbytes] for each, start in offsets.items()})
            except RuntimeError:
                can_pin = False
        if number in made:
            yield torch.empty(0, dtype=like.dtype, device="cpu").set_(made.pop(number)).view(like.shape)
        else:
            yield torch.empty(like.shape, dtype=like.dtype, device="cpu")
