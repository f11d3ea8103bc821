"""`kernlane bisect`: the first commit at which one test is bad, with the image held fixed."""

import sys
import threading
from pathlib import Path

from kernlane.engines.base import Engine
from kernlane.engines.host import inherited_python_path
from kernlane.repro.bisect_step import Step, judge_commit
from kernlane.repro.differences import compare_runs
from kernlane.repro.gaps import gaps
from kernlane.repro.record import Record, find_record
from kernlane.repro.rerun import recorded_engine
from kernlane.repro.tree import Tree, restored
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.git import bisect_run, find_commit, git, git_or_nothing, is_shallow
from kernlane.util.installation import IMPORT_ROOT
from kernlane.util.text import one_line


def bisect(record: Record, checkout: Path, good: str, engine: str, cancelled: threading.Event) -> str:
    """The answer. `good` is a revision or a run folder."""
    source = record.manifest.source
    if not record.result.state.is_bad:
        raise UsageError(f"the test's state in that run is {record.result.state}; name a run where it is bad")
    if Path(good).is_dir() and not find_commit(checkout, good):
        other = _compare_with(record, Path(good))
        if other.manifest.source.same_as(source):
            return "the source is the same in both runs, so no commit is to blame"
        good = other.manifest.source.commit or ""
    if not (source.commit and good):
        raise UsageError("a run was made outside git and has no commit; run it again from a git checkout")
    with restored(checkout, source) as tree:
        start = _ancestor(checkout, good, source.commit)
        place = recorded_engine(record.manifest, tree, engine, cancelled)
        for gap in gaps(record.manifest, tree, place):
            _show(f"differs here: {gap}")
        return _try_ends(record, tree, place, start, cancelled) or _search(
            record, tree, place, start, cancelled
        )


def _compare_with(bad: Record, run: Path) -> Record:
    good = find_record(run, bad.result.id, bad.manifest.column)
    if not good.result.state.is_pass:
        raise UsageError(
            f"the test's state in {run} is {good.result.state}; give --good a run where it passed"
        )
    for aspect, changes in compare_runs(good.manifest, bad.manifest).items():
        _show(f"{aspect} changed: {'; '.join(changes)}" if changes else f"{aspect} did not change")
    return good


def _ancestor(checkout: Path, revision: str, bad: str) -> str:
    fetch = "`git fetch --unshallow`" if (shallow := is_shallow(checkout)) else "`git fetch`"
    if not (commit := find_commit(checkout, revision)):
        raise UsageError(f"{revision!r} is neither a commit here nor a run folder; check --good, or {fetch}")
    # Where the history is cut off, git would blame the commit at the cut for all that came before it.
    if shallow and git(checkout, "rev-list", "--max-parents=0", f"{commit}..{bad}"):
        raise UsageError(f"this shallow clone lacks commits between {revision} and {bad[:8]}; {fetch}")
    if git_or_nothing(checkout, "merge-base", commit, bad).strip() != commit:
        raise UsageError(f"{revision} is no ancestor of the run's commit {bad[:8]}; give --good one that is")
    return commit


def _try_ends(
    record: Record, tree: Tree, engine: Engine, good: str, cancelled: threading.Event
) -> str | None:
    """git takes both ends on trust, and would blame some commit for a fault of the stack or machine."""
    source = record.manifest.source
    judged = judge_commit(record, tree, engine, cancelled, str(source))
    if judged.departure and judged.departure.is_other_kind:
        raise CannotRunError(f"{judged.departure}; see what differs with `kernlane repro`")
    if judged.step is not Step.BAD:
        why = "is not bad" if judged.step is Step.GOOD else "does not run"
        raise CannotRunError(f"the test {why} here; see what differs with `kernlane repro --with-preceding`")
    if source.commit and (source.diff or source.new_files or any(s.diff for s in source.submodules)):
        tree.switch(source.commit)
        if (step := judge_commit(record, tree, engine, cancelled, source.commit[:8]).step) is Step.GOOD:
            return f"the uncommitted changes are to blame: without them, {source.commit[:8]} is good"
        if step is Step.SKIP:
            raise CannotRunError(
                "the test does not run without the uncommitted changes, so the fault may be theirs or a "
                "commit's; bisect a test that the commits have"
            )
    tree.switch(good)
    judged = judge_commit(record, tree, engine, cancelled, good[:8])
    if judged.departure and judged.step is Step.BAD:
        raise CannotRunError(
            f"at {good[:8]} the test is bad too, but {judged.departure}; give --good another commit"
        )
    if judged.step is not Step.GOOD:
        why = "is bad too, so look to the stack or the machine" if judged.step is Step.BAD else "does not run"
        raise CannotRunError(f"at {good[:8]} the test {why}; or give --good another commit")
    return None


def _search(record: Record, tree: Tree, engine: Engine, good: str, cancelled: threading.Event) -> str:
    git(tree.top, "bisect", "start", str(record.manifest.source.commit), good)
    step = [sys.executable, "-P", "-m", "kernlane.repro.bisect_step", str(record.run), record.result.id]
    step += [str(tree.checkout), str(tree.root), engine.name, engine.image.name if engine.image else ""]
    env = {"PYTHONPATH": ":".join(map(str, [*inherited_python_path(), IMPORT_ROOT])), "LANGUAGE": "en"}
    if not bisect_run(tree.top, step, env, _show_progress, cancelled).ok:
        suspects = git(
            tree.top, "rev-list", "--abbrev-commit", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*"
        )
        raise CannotRunError(
            f"the first bad commit is one of {', '.join(suspects.split())}; try them by hand"
        )
    return f"first bad commit: {git(tree.top, 'log', '-1', '--format=%H %s', 'refs/bisect/bad').strip()}"


def _show_progress(line: str) -> str:
    return _show(line) if line.startswith(("Bisecting:", "at ", "kernlane:")) else line


def _show(line: str) -> str:
    print(one_line(line), flush=True)
    return line
