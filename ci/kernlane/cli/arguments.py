"""The command line's grammar."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from kernlane.config.columns import SANITIZERS
from kernlane.config.request import RESULTS, Options
from kernlane.config.settings import MAX_PERCENT, MAX_RETRIES, MAX_SECONDS
from kernlane.engines.choose import ENGINES
from kernlane.util.errors import UsageError, suggest
from kernlane.util.installation import version

_START_PYTEST = ("run", "compile", "bench", "mutate")


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """The command's name as `command`, its arguments, and what follows `--` as `passed_on`."""
    parsers = {
        "init": _init(),
        "targets": _targets(),
        "doctor": _doctor(),
        "lock": _lock(),
        "build": _build(),
        "run": _run(),
        "compile": _compile(),
        "bench": _bench(),
        "mutate": _mutate(),
        "matrix": _matrix(),
        "fleet": _fleet(),
        "slurm": _slurm(),
        "repro": _repro(),
        "bisect": _bisect(),
    }
    if not words or words[0] in ("-h", "--help"):
        commands = "\n".join(f"  {name:<9}{parser.description}" for name, parser in parsers.items())
        print(f"usage: kernlane COMMAND [--help]\n       kernlane --version\n\n{commands}")
        raise SystemExit(0 if words else UsageError.exit_code)
    if words[0] == "--version":
        print(f"kernlane {version()}")
        raise SystemExit(0)
    command, *rest = words
    if command not in parsers:
        raise UsageError(f"unknown command {command!r}; {suggest(command, parsers)}")
    split = rest.index("--") if "--" in rest and command in (*_START_PYTEST, "slurm") else len(rest)
    arguments, unknown = parsers[command].parse_known_intermixed_args(rest[:split])
    if unknown:
        flags = re.findall(r"--[a-z-]+", parsers[command].format_usage())
        raise UsageError(_unknown_argument(unknown[0], command, flags))
    return argparse.Namespace(command=command, passed_on=rest[split + 1 :], **vars(arguments))


def options_of(arguments: argparse.Namespace, **more: object) -> Options:
    given = vars(arguments) | {"pytest_args": arguments.passed_on}
    known = {key: value for key, value in given.items() if key in Options.__annotations__}
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in known.items()}
    return Options(**values | more)  # type: ignore[arg-type]


def parse_run(words: Sequence[str]) -> Options:
    """The options of `kernlane run WORDS`."""
    return options_of(parse_arguments(["run", *words]))


def salvage_arguments(words: Sequence[str]) -> argparse.Namespace:
    """As much of a refused command line as tells where its results were to go."""
    parser = _Parser("kernlane", "")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--shard", type=int)
    parser.add_argument("--variant")
    parser.add_argument("--stack")
    parser.add_argument("--sanitize")
    parser.add_argument("--resume", action="store_true")
    return parser.parse_known_intermixed_args(words[: words.index("--")] if "--" in words else words)[0]


def _unknown_argument(word: str, command: str, flags: list[str]) -> str:
    for_pytest = " (arguments for pytest go after --)" if command in _START_PYTEST else ""
    return f"{command} has no argument {word!r}{for_pytest}; {suggest(word, flags)}"


def _init() -> _Parser:
    parser = _Parser("kernlane init", "Write this repository's settings, noxfile and workflows.")
    add = parser.add_argument
    add("targets", metavar="TARGET", nargs="*", default=[], help="the cards that its runners have")
    add("--origin", metavar="URL", help="where the noxfile gets kernlane (default: where this one came from)")
    return parser


def _targets() -> _Parser:
    return _Parser("kernlane targets", "List the hardware targets.")


def _doctor() -> _Parser:
    parser = _Parser("kernlane doctor", "Check this machine for a target, and change nothing.")
    parser.add_argument("target", metavar="TARGET", help="a name from `kernlane targets`")
    _add_environment(parser, with_base=False)
    return parser


def _lock() -> _Parser:
    parser = _Parser("kernlane lock", "Pin the stacks' packages and the project's requirements by hash.")
    add = parser.add_argument
    add("stacks", metavar="STACK", nargs="*", default=[], help="default: all that the settings use")
    add("--upgrade", action="store_true", help="take the newest versions, and not those locked before")
    add("--no-digest", action="store_true", help="do not ask a registry for the base image's digest")
    return parser


def _build() -> _Parser:
    parser = _Parser("kernlane build", "Pull or build a target's image, unless it is here.")
    parser.add_argument("target", metavar="TARGET", help="a name from `kernlane targets`")
    _add_environment(parser)
    parser.add_argument("--push", action="store_true", help="push it to the settings' registry")
    return parser


def _run() -> _Parser:
    parser = _Parser("kernlane run", "Run the tests on one target. Arguments after -- go to pytest.")
    add = parser.add_argument
    add("target", metavar="TARGET", help="a name from `kernlane targets`")
    add(
        "paths",
        metavar="PATH",
        nargs="*",
        default=[],
        help="folders, files or test ids (default: the settings')",
    )
    add(
        "--script",
        dest="scripts",
        metavar="FILE",
        action="append",
        default=[],
        help="a test judged by its exit code",
    )
    _add_environment(parser)
    _add_env(parser)
    add("--stage", metavar="NAME", help="leave out files that are registered only for other stages")
    add("--shards", metavar="N", type=_whole(1, 10_000), help="split the tests into N shards")
    add("--shard", metavar="I", type=_whole(1, 10_000), help="run only shard I, counted from 1")
    add("--durations", metavar="FILE", type=Path, help="plan by the times and memory in this matrix.json")
    add(
        "--seed",
        metavar="N",
        type=_whole(0, 2**32 - 1),
        default=0,
        help="seed of every test's inputs (default: 0)",
    )
    add(
        "--retries",
        metavar="N",
        type=_whole(0, MAX_RETRIES),
        help="retry a bad test; a pass is then flaky (default: the retries setting, or 0)",
    )
    add(
        "--changed-since",
        metavar="DIR",
        type=Path,
        help="run only the tests affected by what has changed since this run, or this history's nearest",
    )
    add("--resume", action="store_true", help="run only what the run in --out is missing")
    add("--sanitize", choices=SANITIZERS, help="check memory accesses: bounds on cpu, the others on a card")
    _add_limits(parser)
    add("--out", metavar="DIR", type=Path, help="the run folder (default: results/TARGET)")
    return parser


def _compile() -> _Parser:
    parser = _Parser(
        "kernlane compile", "Compile the kernels for cards that are not here, and check that they fit."
    )
    parser.add_argument("targets", metavar="TARGET", nargs="+", help="names from `kernlane targets`")
    _add_environment(parser)
    _add_env(parser)
    _add_limits(parser)
    parser.add_argument(
        "--against",
        metavar="RUN_DIR",
        help="list the kernels that differ from an earlier run's, or a commit's",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="gets the report (default: results/compile-TARGET)"
    )
    return parser


def _bench() -> _Parser:
    parser = _Parser("kernlane bench", "Time the benchmarks on one target. Arguments after -- go to pytest.")
    add = parser.add_argument
    add("target", metavar="TARGET", nargs="?", help="default: the card of this machine")
    add("paths", metavar="PATH", nargs="*", default=[], help="folders, files or ids (default: the settings')")
    add("--against", metavar="REV", help="also build this commit, and time the two in turns")
    add("--threshold", metavar="PERCENT", type=_percent, help="a slowdown past it is red (default: 3)")
    add("--no-peers", action="store_true", help="time only the project's own calls")
    _add_environment(parser)
    _add_env(parser)
    _add_limits(parser)
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="gets bench.json and the report (default: results/bench-TARGET)",
    )
    return parser


def _mutate() -> _Parser:
    parser = _Parser("kernlane mutate", "Put faults into the kernels, and report those that no test notices.")
    add = parser.add_argument
    add("target", metavar="TARGET", help="a name from `kernlane targets`")
    add("paths", metavar="PATH", nargs="*", default=[], help="kernels to mutate, or tests to run, or both")
    add("--count", metavar="N", type=_whole(1, 10**9), help="try a sample of N mutants (default: all)")
    add("--seed", metavar="N", type=_whole(0, 2**32 - 1), default=0, help="of the sample (default: 0)")
    add("--only", metavar="ID,...", action="append", default=[], help="try these mutants again")
    add("--changed-since", metavar="DIR", type=Path, help="mutate only lines changed since this run")
    add("--shards", metavar="N", type=_whole(1, 10_000), help="split the mutants into N shards")
    add("--shard", metavar="I", type=_whole(1, 10_000), help="try only shard I, counted from 1")
    add("--durations", metavar="FILE", type=Path, help="plan the run with no mutant by this matrix.json")
    add("--resume", action="store_true", help="try only what the runs in --out are missing")
    add("--no-bounds", action="store_true", help="on cpu, do not check memory accesses")
    _add_environment(parser)
    _add_env(parser)
    add("--stage", metavar="NAME", help="leave out files that are registered only for other stages")
    _add_limits(parser)
    add("--out", metavar="DIR", type=Path, help="gets the report (default: results/mutate-TARGET)")
    return parser


def _matrix() -> _Parser:
    parser = _Parser("kernlane matrix", "Join runs and shards into one matrix.")
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="+", help="run folders, folders that hold them, or LABEL=FILE.xml")
    add("--expect", metavar="TARGET,...", action="append", default=[], help="columns that must be present")
    _add_history(parser)
    add("--github", action="store_true", help="also write a workflow's job summary and annotations")
    add("--mixed-revisions", action="store_true", help="accept runs of different source revisions")
    add("--out", metavar="DIR", type=Path, default=RESULTS, help="gets the report (default: results)")
    return parser


def _fleet() -> _Parser:
    parser = _Parser("kernlane fleet", "List the jobs of a GitHub workflow run.")
    add = parser.add_argument
    add(
        "targets",
        metavar="TARGET",
        nargs="*",
        default=[],
        help="all (the default), hosted, cpu, bounds, compile, gpu, bench, CARD[-VARIANT], compile-CARD or "
        "bench-CARD",
    )
    _add_variants(parser)
    add("--stage", metavar="NAME", help="the stage of every job whose variant has none")
    add("--history", metavar="DIR", type=Path, help="take the durations and dependencies from the runs here")
    add("--out", metavar="DIR", type=Path, help="gets them, for every shard to plan by")
    add("--github", action="store_true", help="also set the step's outputs")
    return parser


def _slurm() -> _Parser:
    parser = _Parser(
        "kernlane slurm", "Submit shards and their merge to Slurm. Arguments after -- go to run."
    )
    add = parser.add_argument
    add("targets", metavar="TARGET", nargs="*", default=[], help="default: the fleet in the settings")
    _add_variants(parser)
    add("--shards", metavar="N", type=_whole(1, 10_000), help="for each target (default: the settings')")
    _add_history(parser)
    add("--wait", action="store_true", help="wait for the matrix, and exit with its verdict")
    add("--out", metavar="DIR", type=Path, default=RESULTS, help="on a shared disk (default: results)")
    return parser


def _add_variants(parser: _Parser) -> None:
    parser.add_argument(
        "--variant",
        dest="variants",
        metavar="NAME,...",
        action="append",
        default=[],
        help="run these, in place of the fleet's variants; `default` is the run with none",
    )


def _add_history(parser: _Parser) -> None:
    parser.add_argument(
        "--history", metavar="DIR", type=Path, help="compare with the runs here, and add this"
    )


def _repro() -> _Parser:
    parser = _Parser("kernlane repro", "Run one test again, with the source, image and seed of its run.")
    _add_recorded_test(parser)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--shell", action="store_true", help="open a shell there instead")
    either("--with-preceding", action="store_true", help="first run the tests that its worker ran before it")
    return parser


def _bisect() -> _Parser:
    parser = _Parser("kernlane bisect", "Find the commit that broke one test.")
    _add_recorded_test(parser)
    parser.add_argument(
        "--good", metavar="REV", required=True, help="a commit or a run folder where it passed"
    )
    return parser


def _add_recorded_test(parser: _Parser) -> None:
    parser.add_argument("run", metavar="RUN_DIR", type=Path, help="the run folder, from any machine")
    parser.add_argument("test", metavar="TEST_ID", help="as the report gives it")
    parser.add_argument("--engine", choices=ENGINES, default="auto", help="default: as in the run")


def _add_environment(parser: _Parser, *, with_base: bool = True) -> None:
    add = parser.add_argument
    add("--engine", choices=ENGINES, default="auto", help="where the tests run")
    add("--variant", metavar="NAME", help="one of [tool.kernlane.variants], in a column of its own")
    add("--stack", metavar="NAME", help="use this stack, and not the target's own")
    if with_base:
        add(
            "--base-image",
            metavar="REF",
            type=_reference,
            help="build on this image, and not the stack's base",
        )


def _reference(text: str) -> str:
    # The manifest records it, so it is not echoed here in case it holds a password.
    if not re.fullmatch(r"\w[\w.:/-]*(@sha256:[0-9a-f]{64})?", text) or "//" in text:
        raise argparse.ArgumentTypeError("write it as [HOST/]NAME[:TAG][@sha256:DIGEST]")
    return text


def _add_env(parser: _Parser) -> None:
    parser.add_argument(
        "--env",
        metavar="NAME=VALUE",
        type=_assignment,
        action="append",
        default=[],
        help="set a variable, and record it; secrets go in the settings' pass_env",
    )


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, or list the name in the settings' pass_env")
    return name, value


def _add_limits(parser: _Parser) -> None:
    parser.add_argument("--workers", metavar="N", type=_whole(1, 1000), help="most test processes on a GPU")
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=_seconds, help="limit for each test (default: 300)"
    )


def _whole(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return convert


def _percent(text: str) -> float:
    number = text.removesuffix("%")
    if not (re.fullmatch(r"\d*\.?\d+", number) and float(number) <= MAX_PERCENT):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to {MAX_PERCENT}, such as 2.5")
    return float(number)


def _seconds(text: str) -> float:
    if not (re.fullmatch(r"\d*\.?\d+", text) and 0 < float(text) <= MAX_SECONDS):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds above 0 and up to {MAX_SECONDS}"
        )
    return float(text)
