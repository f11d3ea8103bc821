"""Keep two runs on one machine off the same GPU, with a lock file for each card."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernlane.model.hardware import Gpu
from kernlane.util.text import counted, say

_RETRY_SECONDS = 0.5


@contextlib.contextmanager
def claim(
    gpus: Sequence[Gpu], least: int, most: int, cancelled: threading.Event
) -> Iterator[tuple[Gpu, ...]]:
    """Hold up to `most` free cards, waiting until there are `least`. After a cancel, none is held."""
    least, announced = min(least, len(gpus)), False
    while not cancelled.is_set():
        # A waiting run holds nothing, so two of them cannot block each other.
        with contextlib.ExitStack() as held:
            taken: list[Gpu] = []
            for gpu in gpus:
                if len(taken) < most and _take(gpu, held):
                    taken.append(gpu)
            if len(taken) >= least:
                yield tuple(taken)
                return
        if not announced:
            say(f"waiting for another run to leave {counted(least, 'GPU')} free")
            announced = True
        cancelled.wait(_RETRY_SECONDS)
    yield tuple(gpus)


def claim_for_setup(
    gpus: Sequence[Gpu], cancelled: threading.Event
) -> contextlib.AbstractContextManager[object]:
    """The probe and the collection use the first card, which in exclusive mode cannot be shared."""
    return claim([gpu for gpu in gpus[:1] if gpu.exclusive], 1, 1, cancelled)


def is_claimed(gpu: Gpu) -> bool:
    with contextlib.ExitStack() as held:
        return os.path.exists(_lock_file(gpu)) and not _take(gpu, held)  # noqa: PTH110


def _lock_file(gpu: Gpu) -> Path:
    # Not TMPDIR, which schedulers and CI runners set for each job.
    return Path(os.environ.get("KERNLANE_LOCK_DIR") or "/tmp", f"kernlane-gpu-{gpu.uuid}.lock")


def _take(gpu: Gpu, held: contextlib.ExitStack) -> bool:
    """The lock ends with the process, however that ends."""
    try:
        handle = _open(_lock_file(gpu))
        held.callback(os.close, handle)
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        say(f"warning: another run may share the GPU: {error}; set KERNLANE_LOCK_DIR to a writable folder")
    return True


def _open(path: Path) -> int:
    try:
        handle = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        # In /tmp, Linux refuses O_CREAT on another user's file.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    os.fchmod(handle, 0o644)  # Whatever the umask, other users must be able to lock it.
    return handle
