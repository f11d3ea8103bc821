"""A script as a pytest item, so that it is sharded, timed and retried like any test."""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from kernlane.contract import layout
from kernlane.contract.messages import Job
from kernlane.model.results import State
from kernlane.testing.after_test import Aftermath
from kernlane.testing.children import CHILD_OUTCOME, DUMP_SECONDS, ChildOutcome, end_group
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import read_record
from kernlane.util.text import describe_exit

# A script has no markers, so it says what it needs in a comment.
_DECLARATION = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*kernlane:[ \t]*(\w+ ?[(=].*?)\s*$", re.MULTILINE)


class ScriptItem(pytest.Item):
    def __init__(self, *, job: Job, folder: Path, **node: Any) -> None:
        super().__init__(**node)
        self._timeout = job.timeout
        self._folder = folder
        for declaration in _DECLARATION.findall(self.path.read_bytes()):
            self.add_marker(_marker(declaration.decode(errors="replace"), self.name))

    @classmethod
    def at(cls, session: pytest.Session, script: str, job: Job, folder: Path) -> "ScriptItem":
        path = session.config.rootpath / script
        return cls.from_parent(session, name=script, nodeid=script, path=path, job=job, folder=folder)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def runtest(self) -> None:
        aftermath_file = self._folder / layout.AFTERMATH.name(os.getpid())
        code = self._run(self._command(aftermath_file))
        aftermath = Aftermath()
        if aftermath_file.exists():
            aftermath = read_record(aftermath_file, Aftermath)
            aftermath_file.unlink()
        # We are its parent, so a signal is negative, and 130 is only a number that the script chose.
        state = State.TIMEOUT if code is None else State.CRASHED if code < 0 else State.PASSED
        self.stash[CHILD_OUTCOME] = ChildOutcome(state, aftermath)
        if code is None:
            pytest.fail(f"the script was still running after {self._timeout:g} s", pytrace=False)
        if code != 0:
            how = describe_exit(code) if code < 0 else f"exited with code {code}"
            pytest.fail(f"the script {how}", pytrace=False)

    def _command(self, aftermath_file: Path) -> list[str | Path]:
        if self.path.suffix == ".py":
            runner = [sys.executable, "-m", "kernlane.testing.script_main"]
            return [*runner, self._folder / layout.JOB, aftermath_file, self.name]
        with self.path.open("rb") as file:
            is_program = file.read(4).startswith((b"#!", b"\x7fELF"))
        return [self.path] if is_program and os.access(self.path, os.X_OK) else ["bash", self.path]

    def _run(self, command: list[str | Path]) -> int | None:
        """The exit code, or None after a timeout."""
        roots = [*map(str, self.config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, roots))}
        script = subprocess.Popen(
            command, cwd=self.config.rootpath, env=env, stdin=subprocess.DEVNULL, process_group=0
        )
        try:
            return script.wait(self._timeout)
        except subprocess.TimeoutExpired:
            script.send_signal(signal.SIGABRT)  # faulthandler answers it with the stack.
            with contextlib.suppress(subprocess.TimeoutExpired):
                script.wait(DUMP_SECONDS)
            return None
        finally:
            end_group(script)


def _marker(declaration: str, script: str) -> pytest.MarkDecorator:
    with contextlib.suppress(SyntaxError, ValueError):
        match ast.parse(declaration, mode="eval").body:
            case ast.Call(func=ast.Name("requires"), args=[], keywords=keywords):
                needs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                if "ranks" in needs:
                    raise UsageError(
                        f"{script} is a script, which starts its own ranks; ask for gpus instead"
                    )
                return pytest.mark.requires.with_args(**needs)
    raise UsageError(f"{script} says 'kernlane: {declaration}'; write it as '# kernlane: requires(gpus=2)'")
