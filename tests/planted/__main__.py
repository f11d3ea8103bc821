"""Plant faults, and check that --changed-since misses none that the whole suite would catch.

A fault is missed if a test that was not selected for it fails. So every test runs once, in a new process,
with all the faults planted for which it was not selected, and must pass. To show that the faults are real,
each is then planted alone, and the likeliest of its selected tests run until one fails.
"""

import argparse
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from kernlane.selection.changes import Changes
from kernlane.selection.files import Files, digests_of, listed_files
from kernlane.selection.record import read_run
from planted.faults import draw_faults

ROOT = Path(__file__).resolve().parents[2]
TESTS_FAILED = 1


@contextlib.contextmanager
def copy_with(faults):
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(lambda name: (ROOT / name).is_file(), listed_files(ROOT)):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, Path(folder, name))
        for fault in faults:
            fault.plant(Path(folder))
        yield Path(folder)


def select(record, fault):
    """What --changed-since would run, the likeliest to fail first."""
    with copy_with([fault]) as root:
        changes = Changes(record, Files(root, digests_of(root, listed_files(ROOT))), (), builds=False)
        selected = changes.tests_affected()
        nearest = [found.test for found in changes.reach.tests_at(fault.file, fault.line)]
    return list(dict.fromkeys([*filter(selected.__contains__, nearest), *selected]))


def first_failure(target, limit, faults, tests):
    """The last words of the first process that fails, if any does."""
    cases = [test for test in tests if "::" in test]
    commands = [["-m", "pytest", "-x", "-q", "--tb=line", *cases]] if cases else []
    commands += [[script] for script in tests if "::" not in script]
    with copy_with(faults) as root:
        paths = [
            *(str(root / folder) for folder in ("ci", "kernels", "refs")),
            os.environ.get("PYTHONPATH", ""),
        ]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
        env |= {"KERNLANE_TARGET": target, "TRITON_INTERPRET": str(int(target == "cpu"))}
        env |= {"CUDA_VISIBLE_DEVICES": ""} if target == "cpu" else {}
        for command in commands:
            run = ["timeout", "--signal=KILL", str(limit), sys.executable, *command]
            done = subprocess.run(run, cwd=root, env=env, capture_output=True, text=True)
            if done.returncode:
                return done.returncode, (done.stdout + done.stderr)[-600:]
    return 0, ""


def batches(tests, record, seconds):
    batch, total = [], 0
    for test in tests:
        batch.append(test)
        if (total := total + record.tests[test].seconds) >= seconds:
            yield batch
            batch, total = [], 0
    yield from filter(None, [batch])


def main():
    parser = argparse.ArgumentParser(prog="./noxw -s planted --", description=__doc__)
    parser.add_argument("target", help="the column of the run, such as cpu or h100")
    parser.add_argument("run", type=Path, help="a whole run of this very source")
    parser.add_argument("--count", type=int, default=66, help="how many faults (default: 66)")
    parser.add_argument("--seed", type=int, default=0, help="decides the faults (default: 0)")
    parser.add_argument("--batch", type=float, default=30, help="recorded seconds of tests in a process")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a process is killed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes side by side")
    arguments = parser.parse_args()
    record = read_run([arguments.run], arguments.target)
    if not record or digests_of(ROOT, listed_files(ROOT)).items() - record.files.items():
        parser.error(f"{arguments.run} has no run of this source on {arguments.target}")
    say = functools.partial(print, flush=True)
    attempt = functools.partial(first_failure, arguments.target, arguments.limit)
    faults = draw_faults(ROOT, arguments.count, arguments.seed)
    passing = [test for test, tested in record.tests.items() if tested.state.is_pass]

    with ProcessPoolExecutor(arguments.jobs) as pool:
        selected = dict(zip(faults, pool.map(functools.partial(select, record), faults), strict=True))
        whole = sum(tested.seconds for tested in record.tests.values())
        shares = {f: sum(record.tests[test].seconds for test in selected[f]) / whole for f in faults}
        say(f"{len(faults)} faults; the median selects {statistics.median(shares.values()):.0%} of the time")

        groups, sets = defaultdict(list), {fault: set(tests) for fault, tests in selected.items()}
        for test in passing:
            groups[tuple(fault for fault in faults if test not in sets[fault])].append(test)
        jobs = [(f, b) for f, tests in groups.items() if f for b in batches(tests, record, arguments.batch)]
        jobs.sort(key=lambda job: -sum(record.tests[test].seconds for test in job[1]))
        say(f"{sum(len(f) * len(b) for f, b in jobs):,} pairs of a fault and a test that it did not select")
        unselected = [pool.submit(attempt, *job) for job in jobs]
        likeliest = {
            fault: next(
                batches([t for t in tests if record.tests[t].state.is_pass], record, arguments.batch), []
            )
            for fault, tests in selected.items()
        }
        alone = {fault: pool.submit(attempt, [fault], tests) for fault, tests in likeliest.items()}

        misses = [(job, *future.result()) for job, future in zip(jobs, unselected, strict=True)]
        misses = [(job, code, words) for job, code, words in misses if code]
        for (_, tests), code, words in misses:
            say(f"MISSED: the process of {tests[0]} and {len(tests) - 1} more gave {code}:\n{words}")
        say(f"{len(misses)} of {len(jobs)} processes of unselected tests failed")
        caught = Counter()
        for fault, future in alone.items():
            is_caught = future.result()[0] == TESTS_FAILED
            caught[fault.kind] += is_caught
            say(f"{'caught' if is_caught else 'unseen'} {shares[fault]:4.0%} {fault}")
    say(f"{caught.total()} caught by their likeliest tests: {dict(caught)}")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
