import torch


def assert_same_tensors(found, expected):
    """Two sequences hold equal tensors, as many of them, and at least one."""
    assert len(found) == len(expected) > 0
    pairs = enumerate(zip(found, expected, strict=True))
    assert [number for number, (one, other) in pairs if not torch.equal(one, other)] == []
