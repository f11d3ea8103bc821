"""Tensors with awkward strides and addresses."""

import mmap
import tempfile
from contextlib import contextmanager

import pytest
import torch
from kernel_calls import DEVICE, ON_GPU


def scattered(tensor, gap):
    """The same values with their axes in reverse memory order, and poison between all neighbours."""
    poison = torch.nan if tensor.is_floating_point() else 0
    buffer = tensor.new_full([*(size + 1 for size in reversed(tensor.shape)), gap], poison)
    view = buffer[(*[slice(1, None)] * tensor.ndim, -1)].permute(*reversed(range(tensor.ndim)))
    return view.copy_(tensor)


def needs_address_space(gib):
    """Such a test also runs in the interpreter, where untouched memory costs nothing."""
    return pytest.mark.requires(memory_gib=gib if ON_GPU else 0)


def untouched(elements, dtype):
    """A buffer that is never filled: on the CPU, a sparse file whose pages exist only once written."""
    size = elements * dtype.itemsize
    if ON_GPU:
        return torch.empty(0, dtype=dtype, device=DEVICE).set_(torch.UntypedStorage(size, device=DEVICE))
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype)


@contextmanager
def never_written(shape):
    """Ones in fp32 on the CPU, over which the block may not even store ones.

    They are a private mapping of a file, whose pages stop following the file once they are written.
    """
    with tempfile.TemporaryFile(buffering=0) as file:
        size = file.write(torch.ones(shape).numpy().tobytes())
        ones = torch.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY), dtype=torch.float32)
        yield ones.view(shape)
        file.seek(0)
        file.write(bytes(size))
        assert not ones.any(), "the tensor was written"
