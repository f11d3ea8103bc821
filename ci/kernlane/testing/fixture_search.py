"""Spare pytest the search for fixtures among the methods that every unittest class inherits.

It is over half of what such a class costs to collect, and a run collects once more than plain pytest.
"""

import unittest

_STOCK = vars(object) | {
    name: member
    for name, member in vars(unittest.TestCase).items()
    if getattr(member, "__module__", None) == unittest.TestCase.__module__
}


def candidates_in(holder: object) -> list[str]:
    """The names that may be fixtures."""
    kind = type(holder)
    if not issubclass(kind, unittest.TestCase):
        return dir(holder)
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return [name for name in dir(holder) if name not in _STOCK or members.get(name) is not _STOCK[name]]
