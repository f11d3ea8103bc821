"""The module that probes read from. A probe is the statement `__kernlane__.p17`.

The first read of a name finds nothing here, so Python calls `__getattr__`, which tells the listener and
defines the name. Later reads cost a few nanoseconds. Compilers that read bytecode, as Dynamo and Numba do,
take a module's attribute for a constant, so a probe changes nothing in what they compile.
"""

from collections.abc import Callable

PREFIX = "p"

# A process that has only unpickled a function has nobody to tell.
on_probe: Callable[[str], None] = lambda name: None  # noqa: E731
on_import: Callable[[str, tuple[str, ...]], None] = lambda file, names: None  # noqa: E731

_defined: list[str] = []
_namespace = globals()


def __getattr__(name: str) -> None:
    if not name.removeprefix(PREFIX).isdigit():
        raise AttributeError(name)
    _namespace[name] = None
    _defined.append(name)
    on_probe(name)


def rearm() -> None:
    """Have every probe report once more."""
    while _defined:
        _namespace.pop(_defined.pop(), None)
