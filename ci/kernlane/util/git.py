"""The only module that calls git."""

import functools
import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kernlane.util.errors import CannotRunError
from kernlane.util.subprocesses import Answer, ask, follow
from kernlane.util.text import last_line

# Settings such as safe.directory come by these. git too keeps them when it enters another repository.
_SETTINGS = {"GIT_CONFIG_COUNT", "GIT_CONFIG_PARAMETERS"}


def unbound_environment() -> dict[str, str]:
    """Ours, less what binds git to one repository wherever it is started, as GIT_DIR does in a hook."""
    return {name: value for name, value in os.environ.items() if name not in _binding_variables()}


@functools.cache
def _binding_variables() -> set[str]:
    answer = ask("git", "rev-parse", "--local-env-vars")
    return set(answer.text.split()) - _SETTINGS if answer.ok else set()


def git(folder: Path, *arguments: str, feed: str = "") -> str:
    words = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(
            words, cwd=folder, env=unbound_environment(), input=os.fsencode(feed), capture_output=True
        )
    except OSError as error:
        raise CannotRunError(f"git cannot be started: {error.strerror}; install it") from None
    if done.returncode:
        raise CannotRunError(f"git {arguments[0]} failed: {last_line(os.fsdecode(done.stderr))}")
    return os.fsdecode(done.stdout)


def git_or_nothing(folder: Path, *arguments: str) -> str:
    """Git's output, or nothing where there is no git, no repository or no such thing in it."""
    try:
        return git(folder, *arguments)
    except CannotRunError:
        return ""


def find_commit(folder: Path, revision: str) -> str:
    """The commit's full name, or nothing."""
    return git_or_nothing(folder, "rev-parse", "--verify", f"{revision}^{{commit}}").strip()


def find_top(folder: Path) -> Path:
    """The top of the repository around the folder, or without one, the folder."""
    return Path(git_or_nothing(folder, "rev-parse", "--show-toplevel").rstrip("\n") or folder)


def is_shallow(folder: Path) -> bool:
    return git_or_nothing(folder, "rev-parse", "--is-shallow-repository").strip() == "true"


def list_files(folder: Path, *options: str) -> list[str]:
    return git_or_nothing(folder, "ls-files", "-z", *options).split("\0")[:-1]


def bisect_run(
    top: Path,
    step: Sequence[str],
    env: Mapping[str, str],
    show: Callable[[str], str],
    cancelled: threading.Event,
) -> Answer:
    return follow(["git", "bisect", "run", *step], show, cancelled, top, unbound_environment() | dict(env))
