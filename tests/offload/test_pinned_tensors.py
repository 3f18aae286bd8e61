"""Packing tensors into slabs whose sizes are powers of two."""

import pytest

from shardfit.offload.pinned_tensors import pack

LLAMA_8B = [128256 * 4096, *[4096 * rows for rows in (4096, 1024, 1024, 4096, 14336, 14336, 14336, 1, 1)] * 32]


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_models_shards_waste_little_and_do_not_overlap(ranks):
    sizes = [0, *(2 * count // ranks for count in (*LLAMA_8B, LLAMA_8B[0]))]
    slabs = pack(sizes)
    assert sorted(number for _, offsets in slabs for number in offsets) == list(range(1, len(sizes)))
    for size, offsets in slabs:
        assert size.bit_count() == 1
        ends = [offset + sizes[number] for number, offset in offsets.items()]
        assert all(end <= start for end, start in zip(ends, [*list(offsets.values())[1:], size], strict=True))
    assert sum(size for size, _ in slabs) < 1.08 * sum(sizes)
