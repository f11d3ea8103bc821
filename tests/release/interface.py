"""Describe the public interface of a source tree, and say how a later one breaks it.

`python interface.py TREE` prints the description as JSON. It learns of commands only through `--help`,
so it works on any release.
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

SOURCE_ROOTS = ("ci", "kernels", "refs")


def describe(tree):
    """In a process of its own, so that this tree's packages are the ones imported."""
    path = os.pathsep.join(str(tree / root) for root in SOURCE_ROOTS)
    command = [sys.executable, __file__, tree]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def signature_breaks(old, new):
    """The ways in which a call that fits `old` could fail, or mean something else, under `new`."""
    if _positional(new)[: len(_positional(old))] != _positional(old):
        yield f"the positional parameters were {_positional(old)}, and are {_positional(new)}"
    for name, (kind, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        new_kind, new_default = new[name]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind.startswith("VAR") and new_kind != kind):
            yield f"{name} was {kind}, and is {new_kind}"
        if default not in (None, new_default):
            yield f"the default of {name} was {default}, and is {new_default}"
    for name, (kind, default) in new.items():
        if name not in old and default is None and not kind.startswith("VAR"):
            yield f"{name} is new and has no default"


def command_breaks(old, new):
    """The ways in which a command line that fits `old` could be refused under `new`."""
    if new["required_words"] > old["required_words"]:
        yield "it requires more arguments"
    for flag, takes in old["flags"].items():
        if flag not in new["flags"]:
            yield f"{flag} is gone"
        elif not _still_takes(takes, new["flags"][flag]):
            yield f"{flag} took {takes}, and takes {new['flags'][flag]}"


def parameters(function):
    return {
        name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    }


def grammar(help_text):
    """Each flag takes "nothing", "a value", or one of a list of choices."""
    flags = {}
    for flag, value in re.findall(r"^  (--[\w-]+)(?: (\S+))?", help_text, re.MULTILINE):
        is_choice = value.startswith("{")
        flags[flag] = value.strip("{}").split(",") if is_choice else "a value" if value else "nothing"
    usage = help_text.partition("\n\n")[0]
    while "[" in usage:
        usage = re.sub(r"\[[^][]*\]", "", usage)
    return {"required_words": len(usage.split()[3:]), "flags": flags}  # After "usage: kernlane COMMAND".


def _positional(signature):
    return [name for name, (kind, _) in signature.items() if "POSITIONAL" in kind]


def _still_takes(old, new):
    if isinstance(old, list):
        return new == "a value" or (isinstance(new, list) and set(old) <= set(new))
    return new == old


def _functions(tree):
    for root in SOURCE_ROOTS:
        for file in sorted((tree / root).rglob("*.py")):
            if re.search(r"^__all__\b", file.read_text(encoding="utf-8"), re.MULTILINE):
                dotted = ".".join(file.relative_to(tree / root).with_suffix("").parts)
                module = importlib.import_module(dotted.removesuffix(".__init__"))
                for name in module.__all__:
                    value = getattr(module, name)
                    yield f"{module.__name__}.{name}", parameters(value) if callable(value) else {}


def _commands():
    def help_of(*words):
        return subprocess.check_output([sys.executable, "-m", "kernlane", *words, "--help"], text=True)

    return {name: grammar(help_of(name)) for name in re.findall(r"^  ([a-z]+) ", help_of(), re.MULTILINE)}


if __name__ == "__main__":
    print(json.dumps({"functions": dict(_functions(Path(sys.argv[1]))), "commands": _commands()}))
