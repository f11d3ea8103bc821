"""What the build and the tests get from outside their image: variables, folders and the network."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from kernlane.util.masking import Mask

# Many suites turn a skip into a failure when this is set.
_ALWAYS_PASSED = ("CI",)
# Each of these is what makes a column mean what it says, so no setting may change it.
_RESERVED = {
    "CUDA_DEVICE_ORDER": "kernlane sets it to number the cards that it claimed",
    "CUDA_VISIBLE_DEVICES": "export it before calling kernlane to limit the cards",
    "NVIDIA_VISIBLE_DEVICES": "export CUDA_VISIBLE_DEVICES before calling kernlane to limit the cards",
    "HOME": "use caches or mounts to keep a folder under it",
    "KERNLANE_SEED": "use --seed",
    "KERNLANE_TARGET": "it is the target's name",
    "PYTHONHASHSEED": "use --seed",
    "TRITON_INTERPRET": "the cpu target uses the interpreter, and the others do not",
}
# These name folders of the caller's machine, which an image does not have.
_NEVER_PASSED = {*_RESERVED, "PATH", "PYTHONPATH", "PYTHONHOME", "PWD"}


@dataclass(frozen=True)
class Volume:
    """One of the `mounts`, with its paths as the user wrote them."""

    source: str
    target: str
    writable: bool

    @classmethod
    def parse(cls, text: str) -> "Volume":
        found = re.fullmatch(r"([^:\0]+):([^:]+)(?::((?:ro|rw|z|Z)(?:,(?:ro|rw|z|Z))*))?", text)
        if not found:
            raise ValueError(f"mounts has {text!r}; write each as SOURCE:TARGET or SOURCE:TARGET:ro")
        _check_place("mounts", found[2])
        return cls(found[1], found[2], "ro" not in (found[3] or ""))


@dataclass(frozen=True)
class World:
    """The settings of the same names. It holds no passed value, so it is safe to store and to show."""

    env: Mapping[str, str] = field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    network: bool = False

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            check_variable(name, value)
        for pattern in self.pass_env:
            # The entry is not echoed, in case it is NAME=SECRET.
            if not re.fullmatch(r"[A-Za-z_*?][\w*?]*", pattern, re.ASCII):
                raise ValueError("pass_env takes only names, one in each string, such as HF_TOKEN or NCCL_*")
            if pattern in _NEVER_PASSED:
                raise ValueError(f"{pattern} cannot be passed; {_RESERVED.get(pattern, 'set it in env')}")
        mask = Mask(self.secrets)
        for name, value in self.env.items():
            if secret := mask.found_in(value):
                raise ValueError(f"{name} holds the value of {secret}, and env is recorded; pass {name} too")
        for cache in self.caches:
            _check_place("caches", cache)
        places = [PurePosixPath(place) for place in (*self.caches, *(v.target for v in self.volumes))]
        if twice := next((place for place in places if places.count(place) > 1), None):
            raise ValueError(f"mounts and caches name {twice} twice; keep one")

    @property
    def volumes(self) -> tuple[Volume, ...]:
        return tuple(map(Volume.parse, self.mounts))

    @property
    def passed(self) -> tuple[str, ...]:
        """The names that `pass_env` finds in the caller's environment. `env` wins over it."""
        patterns = (*_ALWAYS_PASSED, *self.pass_env)
        names = os.environ.keys() - _NEVER_PASSED - self.env.keys()
        return tuple(sorted(name for name in names if any(fnmatchcase(name, p) for p in patterns)))

    @property
    def secrets(self) -> tuple[str, ...]:
        """The passed names whose values must be stored nowhere."""
        return tuple(name for name in self.passed if name not in _ALWAYS_PASSED)


def check_variable(name: str, value: str) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"{name!r} is not a variable's name; use letters, digits and _")
    if name in _RESERVED:
        raise ValueError(f"{name} cannot be set; {_RESERVED[name]}")
    if "\0" in value:
        raise ValueError(f"the value of {name} has a null character; remove it")


def _check_place(setting: str, place: str) -> None:
    parts = PurePosixPath(place).parts
    if len(parts) < 2 or parts[0] not in ("/", "~") or ".." in parts or re.search("[:,\0]", place):
        raise ValueError(
            f"{setting} has {place!r}, which is no folder in a container; "
            "begin it with / or ~/, and use no '..', ':' or ','"
        )
