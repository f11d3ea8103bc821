"""What the pipeline itself costs: merging many results, and running a suite beside plain pytest."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from kernlane.config.request import Kind, Selection
from kernlane.config.targets import load_table
from kernlane.evidence.junit import write_junit
from kernlane.evidence.runfolder import RunFolder
from kernlane.model.hardware import Machine
from kernlane.model.manifest import Manifest
from kernlane.model.plan import Case, Plan
from kernlane.model.results import Result, State
from kernlane.source.snapshot import Source
from kernlane.util.typed_data import plain

KERNLANE = ["-m", "kernlane"]
SUITE = "tests/kernels"
FAILURE = "too far off\n" * 100 + "\nkernels/family.py:12: AssertionError"
PARAMETERS = "dtype=bfloat16\nlength={}\nblock=64\nhead_dim=128"
# Each is one file of 100 tests that do nothing.
QUICK_TESTS = {
    "functions": "import pytest\n@pytest.mark.parametrize('n', range(100))\ndef test_it(n): pass\n",
    "with torch": "import pytest, torch\n@pytest.mark.parametrize('n', range(100))\ndef test_it(n): pass\n",
    "unittest": "import unittest\n"
    + "".join(
        f"class Test{n}(unittest.TestCase):\n    test_a = test_b = lambda self: None\n" for n in range(50)
    ),
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    processor_seconds: float  # Of all its processes.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("what", choices=["merge", "overhead", "per-test"])
    parser.add_argument("--tests", type=int, default=20_000, help="for per-test (default: 20000)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each command (default: 3)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "per-test":
            time_per_test(Path(scratch), arguments.repeats, arguments.tests)
        else:
            measure = time_merges if arguments.what == "merge" else time_overhead
            measure(Path(scratch), arguments.repeats)


def time_merges(scratch: Path, repeats: int) -> None:
    forms: list[Callable[[Path, int], str]] = [run_folder, junit_file]
    for write in forms:
        for count in (25_000, 50_000, 100_000, 200_000):
            folder = scratch / f"{write.__name__}-{count}"
            # Elsewhere, since a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                given = pool.submit(write, folder, count).result()
            words = [*KERNLANE, "matrix", given, "--out", str(folder / "out")]
            costs = [cost_of(words, expected_exit=1) for _ in range(repeats)]
            seconds = statistics.median(cost.processor_seconds for cost in costs)
            peak = max(cost.megabytes for cost in costs)
            print(f"{write.__name__:<11}{count:>8,} cases{seconds:>7.1f} s{peak:>6.0f} MB", flush=True)


def time_overhead(scratch: Path, repeats: int) -> None:
    """In turns, so that a change in the machine's load falls on both."""
    ours, stock = [], []
    for turn in range(repeats):
        run = ["run", "cpu", SUITE, "--workers", "2", "--out", str(scratch / str(turn))]
        stock.append(cost_of(["-m", "pytest", "-n", "2", SUITE]).seconds)
        ours.append(cost_of([*KERNLANE, *run]).seconds)
        print(f"pytest -n 2 {stock[-1]:.1f} s, kernlane run {ours[-1]:.1f} s", flush=True)
    print(f"overhead {statistics.median(ours) / statistics.median(stock) - 1:+.1%}")


def time_per_test(scratch: Path, repeats: int, count: int) -> None:
    """The processor time of a large suite, less that of one file, which is what starting up costs."""
    # A plugin that follows every report, as pyfakefs does, makes xdist carry them all to its controller.
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS="xdist.plugin")
    files = max(2, count // 100)
    commands = {
        "pytest -n 2": ["-m", "pytest", "-q", "-n", "2", "-p", "no:kernlane.testing.plugin"],
        "kernlane run": [*KERNLANE, "run", "cpu", "--engine=host", "--workers=2", f"--out={scratch / 'out'}"],
    }
    for kind, source in QUICK_TESTS.items():
        small, large = (quick_suite(scratch / f"{kind}-{size}", source, size) for size in (1, files))
        spent: dict[str, list[float]] = {name: [] for name in commands}
        for _, (name, words) in itertools.product(range(repeats), commands.items()):
            start_up, whole = (cost_of([*words, suite]).processor_seconds for suite in (small, large))
            spent[name].append(1000 * (whole - start_up) / (100 * (files - 1)))
        stock, ours = map(statistics.median, spent.values())
        print(
            f"{kind:<11} pytest -n 2 {stock:.2f} ms, kernlane run {ours:.2f} ms, {ours - stock:+.2f} ms",
            flush=True,
        )


def quick_suite(folder: Path, source: str, files: int) -> str:
    folder.mkdir()
    (folder / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
    for number in range(files):
        (folder / f"test_{number}.py").write_text(source)
    return str(folder)


def cost_of(words: list[str], expected_exit: int = 0) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) != expected_exit:
        sys.exit(f"python {' '.join(words)} exited with {code}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime)


def made_up(count: int) -> Iterator[Result]:
    """200 to a file, and one in a hundred failed."""
    for index in range(count):
        test = f"tests/kernels/test_family_{index // 200}.py::test_matches[bfloat16-{index % 200}-64-128]"
        result = Result(test, State.PASSED, index % 997 / 1000, log="attempt-1/gw0.log", tolerance_used=0.3)
        yield result if index % 100 else replace(result, state=State.FAILED, message=FAILURE)


def run_folder(folder: Path, count: int) -> str:
    """With one shard, which costs the most memory."""
    results = list(made_up(count))
    plan = Plan((tuple(Case(r.id, parameters=PARAMETERS.format(n % 200)) for n, r in enumerate(results)),))
    manifest = Manifest(
        run="benchmark",
        started="2000-01-01T00:00:00+00:00",
        column="cpu",
        kind=Kind.CPU,
        target=load_table().find("cpu"),
        engine="host",
        machine=Machine("x86_64", 2),
        versions={},
        source=Source("0" * 64),
        selection=Selection((), (), (), None, 0),
        timeout=300,
        sanitize=None,
        plan_digest=plan.digest(),
        shard=1,
    )
    shard = RunFolder(folder, None).shard(1, 1)
    shard.create(manifest, plan)
    for result in results:
        shard.journal().append(plain(result))
    write_junit(shard.junit, {"cpu": results}, manifest.run)
    return str(folder)


def junit_file(folder: Path, count: int) -> str:
    """As pytest writes it."""
    suite = ElementTree.Element("testsuite", name="pytest")
    for result in made_up(count):
        file, _, name = result.id.partition(".py::")
        attributes = {"classname": file.replace("/", "."), "name": name, "time": f"{result.seconds:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", attributes)
        if result.message:
            ElementTree.SubElement(case, "failure", message="too far off").text = result.message
    folder.mkdir()
    ElementTree.ElementTree(suite).write(folder / "other.xml")
    return f"other={folder / 'other.xml'}"


if __name__ == "__main__":
    main()
