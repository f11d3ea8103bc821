"""Secrets for `pass_env`. A workflow cannot name a project's variables, so all arrive in one."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from kernlane.config.settings import load_project
from kernlane.engines.containers.mirror import INDEX_VARIABLE
from kernlane.schedulers.github.runner import issue_command
from kernlane.util.errors import UsageError
from kernlane.util.text import say

VARIABLE = "KERNLANE_SECRETS"
_LINE = re.compile(r"""(?:export +)?([A-Za-z_]\w*) *= *(["']?)(.*)\2""", re.ASCII)


def receive_secrets() -> None:
    """Turn each line of the variable into a variable of this process, if `pass_env` names it."""
    if not (text := os.environ.pop(VARIABLE, "")):
        return
    wanted = (*load_project(Path.cwd()).settings.pass_env, INDEX_VARIABLE)
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if not line or line.startswith("#"):
            continue
        # No message shows any part of a line, since a stray one may be a value that has `=` in it.
        if not (found := _LINE.fullmatch(line)):
            raise UsageError(f"line {number} of the secret {VARIABLE} is not NAME=VALUE; write one a line")
        name, _, value = found.groups()
        if not any(fnmatchcase(name, pattern) for pattern in wanted):
            say(f"warning: pass_env does not name line {number} of {VARIABLE}, so it is left out")
            continue
        if value and os.environ.get("GITHUB_ACTIONS"):
            issue_command("add-mask", {}, value)  # The runner knows only the whole line.
        os.environ[name] = value
