"""One round: start a run, signal one of its processes, and resume it. No other process is ever signalled."""

import contextlib
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, Signals

import psutil

from kernlane.evidence.reconcile import reconcile
from kernlane.evidence.runfolder import gather
from kernlane.model.matrix import Verdict
from kernlane.model.results import State
from pipeline.support.sandbox import Sandbox

TESTS = 12
KILLS = list(itertools.product([SIGKILL, SIGTERM, SIGINT], ["host", "supervisor", "pytest", "worker"]))
PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Draw:
    victim: str
    signal: Signals
    after_tests: int  # How many have begun. With 0, the kill falls in the probe, the listing or the start.
    delay: float
    suspended: float  # For how long the host is stopped first, so that it falls behind the tests.
    workers: int
    shards: int
    failing: int | None
    older_green: bool


@dataclass(frozen=True)
class Played:
    draw: Draw
    verdict: str
    faults: list[str]


def play(seed, number):
    """The kinds of kill come in turn, and the rest is drawn. A run that ends unharmed is drawn again."""
    chance = random.Random(f"{seed} {number}")
    while True:
        folder = Path(tempfile.mkdtemp(prefix="soak-"))
        round_ = Round(folder, draw(chance, *KILLS[number % len(KILLS)]))
        played = round_.play()
        if played and played.faults:
            played.faults.append(f"its files are kept in {folder}")
        else:
            shutil.rmtree(folder)
        if played:
            return played


def draw(chance, signal, victim):
    is_early = chance.random() < 0.25
    return Draw(
        victim,
        signal,
        after_tests=0 if is_early else chance.randint(1, TESTS),
        delay=round(chance.uniform(0, 1 if is_early else 0.1), 3),
        suspended=chance.choice([0, 0.15]) if victim == "host" else 0,
        workers=chance.choice([1, 1, 2]),
        shards=chance.choice([1, 2]),
        failing=chance.choice([None, chance.randrange(TESTS)]),
        older_green=chance.random() < (0.5 if is_early else 0.05),
    )


class Round:
    def __init__(self, folder, drawn):
        self.folder, self.draw, self.out = folder, drawn, folder / "out"
        self.faults = []
        self.project = Sandbox(folder / "project")
        self.project.env = {"SOAK_ROUND": str(folder), "SOAK_TESTS": str(TESTS), "TMPDIR": str(folder)}
        self.project.env["PYTHONDONTWRITEBYTECODE"] = None
        shutil.copy(Path(__file__).with_name("suite.py"), self.project.root / "test_suite.py")

    def play(self):
        try:
            if self.draw.older_green:
                self.expect(self.start().wait(PATIENCE_SECONDS) == 0, "the undisturbed run was not green")
            (self.folder / "diary").write_text("")
            (self.folder / f"fail-{self.draw.failing}").touch()
            host = self.start()
            was_hit = self.strike(host)
            code = host.wait(PATIENCE_SECONDS)
            return self.check_and_resume(code) if was_hit else None
        except subprocess.TimeoutExpired:
            return Played(self.draw, "hung", [*self.faults, "kernlane hung"])
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def start(self, *more):
        words = ["run", "cpu", "--engine=host", f"--out={self.out}", f"--workers={self.draw.workers}"]
        command = [sys.executable, "-m", "kernlane", *words, f"--shards={self.draw.shards}", *more]
        with (self.folder / "log").open("a") as log:
            env = self.project.environment()
            return subprocess.Popen(command, cwd=self.project.root, env=env, stdout=log, stderr=log)

    def strike(self, host):
        """Whether the victim was there to be signalled."""
        while host.poll() is None and not self.is_time():
            time.sleep(0.01)
        time.sleep(self.draw.delay)
        while host.poll() is None:
            with contextlib.suppress(psutil.Error):
                if victims := self.victims(psutil.Process(host.pid)):
                    victim = victims[round(self.draw.delay * 1000) % len(victims)]
                    if self.draw.suspended:
                        victim.suspend()
                        time.sleep(self.draw.suspended)
                    victim.send_signal(self.draw.signal)
                    host.send_signal(Signals.SIGCONT)
                    return True
            time.sleep(0.05)
        return False

    def is_time(self):
        begun = sum(what == "began" for _, what, _ in self.diary())
        return begun >= self.draw.after_tests and (begun or any(self.out.glob("unplanned-*")))

    def victims(self, host):
        if self.draw.victim == "host":
            return [host]
        roles = {process: role_of(process) for process in host.children(recursive=True)}
        return [process for process, role in roles.items() if role == self.draw.victim]

    def check_and_resume(self, code):
        self.expect_nothing_running(patience=20 if code == -SIGKILL else 0)
        finished, (verdict, before) = self.finished(), self.stored()
        self.expect_honest(verdict, code, finished)
        for number, outcome in finished.items():
            self.expect(before.get(name_of(number)) == outcome, f"test {number} had {outcome}, and is lost")

        code = self.start("--resume").wait(PATIENCE_SECONDS)
        self.expect_nothing_running(patience=0)
        verdict, after = self.stored()
        self.expect(code == verdict.exit_code, f"the resume exited with {code}, and the folder is {verdict}")
        self.expect_honest(verdict, code, finished | self.finished())
        starts = Counter(number for _, what, number in self.diary() if what == "began")
        # Where only pytest's exit is missing, the good tests are meant to run again.
        may_repeat = State.MISSING not in before.values()
        for number, outcome in finished.items():
            self.expect(after.get(name_of(number)) == outcome, f"test {number} lost its result on resuming")
            self.expect(starts[number] == 1 or may_repeat, f"test {number} had finished, and ran again")
        # A killed worker is a crash, of its test or of its file. Any other kill must leave no trace.
        odd = {test: str(state) for test, state in after.items() if state is not State.PASSED}
        if after.get(name_of(self.draw.failing)) is State.FAILED:
            del odd[name_of(self.draw.failing)]
        blamed = [test for test, state in odd.items() if state != State.MISSING]
        is_explained = not odd or (self.draw.victim == "worker" and len(blamed) == 1)
        self.expect(is_explained and verdict is not Verdict.INCOMPLETE, f"resumed to {verdict}: {odd}")
        return Played(self.draw, str(verdict), self.faults)

    def expect_honest(self, verdict, code, finished):
        passed = {number for _, what, number in self.diary() if what == "passed"}
        may_be_green = len(passed) == TESTS and State.FAILED not in finished.values()
        report = self.out / "matrix.json"
        says_green = report.exists() and json.loads(report.read_text())["verdict"] == "green"
        self.expect(
            may_be_green or not (verdict is Verdict.GREEN or says_green or code == 0), "wrongly green"
        )

    def expect_nothing_running(self, patience):
        deadline = time.monotonic() + patience
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.expect(not left, f"still running: {left}")

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    def processes(self):
        """The living ones that descend from this round's runs, as their environment shows."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SOAK_ROUND") == str(self.folder):
                    found.append(process)
        return found

    def diary(self):
        lines = (self.folder / "diary").read_text().split("\n")[:-1]
        return [(pid, what, int(number)) for pid, what, number in map(str.split, lines)]

    def finished(self):
        """The outcome of each test after which its worker began another."""
        last, finished = {}, {}
        for pid, what, number in self.diary():
            if what != "began":
                last[pid] = {number: State(what)}
            else:
                finished |= last.pop(pid, {})
        return finished

    def stored(self):
        """What `kernlane matrix` makes of the folder."""
        matrix = reconcile(gather([self.out], self.out))
        return matrix.verdict, {r.id: r.state for column in matrix.columns for r in column.results.values()}


def name_of(number):
    return f"test_suite.py::test_it[{number}]"


def role_of(process):
    with contextlib.suppress(psutil.Error):
        words = process.cmdline()
        if "kernlane.engines.reaper" in words:
            return "supervisor"
        if "pytest" in words:
            return "pytest"
        if "-c" in words and role_of(process.parent()) == "pytest":
            return "worker"
    return None
