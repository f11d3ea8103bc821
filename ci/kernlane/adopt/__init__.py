"""`kernlane init`: give a repository its settings, noxfile and workflows, and overwrite nothing."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

from kernlane.adopt.origin import choose_origin, is_local
from kernlane.adopt.pyproject import REQUIREMENTS_FILE, Pyproject
from kernlane.adopt.survey import survey
from kernlane.config.settings import Pool, Project, Settings
from kernlane.engines.containers.lockfile import LOCKS_FOLDER
from kernlane.util.errors import UsageError
from kernlane.util.git import git_or_nothing
from kernlane.util.installation import shipped
from kernlane.util.noxfiles import SECOND_NOXFILE

_IGNORED = ("/.nox/", "/.noxw/", "/results/")
_CALLED, _PULL_REQUEST = ".github/workflows/kernlane.yml", ".github/workflows/kernlane-pull-request.yml"
_CALLING_JOB = "jobs:\n  kernlane:\n"
_ONLY_WITH_LABEL = """\
    # No test runs without a card. Until the label is added, the required check waits.
    if: contains(github.event.pull_request.labels.*.name, 'gpu')
"""


@dataclass
class _Changes:
    """All is decided before anything is written, so that a refusal leaves the repository as it was."""

    root: Path
    files: dict[str, str] = field(default_factory=dict)
    settings: bytes = b""  # To append to pyproject.toml.
    kept: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def offer(self, name: str, text: str) -> None:
        if os.path.lexists(self.root / name):
            self.kept.append(name)
        elif obstacle := next((f for f in (self.root / name).parents if f.is_file()), None):
            raise UsageError(f"{obstacle} is a file, where {name} needs a folder; move it away")
        else:
            self.files[name] = text

    def apply(self) -> Iterator[str]:
        if self.root != Path.cwd().resolve():
            yield f"the project is {self.root}"
        for name, text in self.files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o777 if text.startswith("#!") else 0o666, exist_ok=False)
            path.write_text(text, encoding="utf-8")
            yield f"wrote {name}"
        if self.settings:
            with (self.root / "pyproject.toml").open("ab") as file:
                file.write(self.settings)
            yield "added [tool.kernlane] to pyproject.toml"
        yield from (f"kept {name}" for name in self.kept)
        yield from (f"to do: {advice}" for advice in self.advice)


def adopt(project: Project, cards: Sequence[str], origin: str | None) -> Iterator[str]:
    """Yield a line for each file, and for each thing that is left to the user."""
    targets = dict.fromkeys(map(project.table.find, cards))
    if cardless := next((target.name for target in targets if not target.has_card), None):
        raise UsageError(f"{cardless} is no card, and needs no runner of yours; leave it out")
    changes = _Changes(project.root)
    settings = _settings(changes, project, [target.name for target in targets])
    fleet = [target.name for target in map(project.table.find, settings.fleet) if target.has_card]
    _sessions(changes, origin, f"gpu-{fleet[0]}" if settings.needs_gpu and fleet else "cpu")
    _workflows(changes, settings, has_cards=bool(fleet))
    _ignore_file(changes)
    return changes.apply()


def _settings(changes: _Changes, project: Project, cards: list[str]) -> Settings:
    """Return the settings as they will be, as far as they decide which jobs can pass."""
    settings, found = project.settings, survey(project.root)
    pyproject, fleet = Pyproject(project.root, found), set(map(str.lower, settings.fleet))
    if pyproject.has_settings:
        changes.kept.append("pyproject.toml")
        lacking = [card for card in cards if card not in fleet]
        changes.advice += [f"add [tool.kernlane.fleet.{card}] to pyproject.toml" for card in lacking]
        if found.build and not settings.build:
            changes.advice.append(f'consider build = "{found.build}" in [tool.kernlane]: {found.why_build}')
        if found.why_gpu and not settings.needs_gpu:
            changes.advice.append(f"consider needs_gpu = true in [tool.kernlane]: {found.why_gpu}")
    else:
        changes.settings = pyproject.addition(cards)
        changes.advice += pyproject.advice()
        changes.offer(REQUIREMENTS_FILE, pyproject.requirements())
        changes.advice.append(f"run `kernlane lock`, and commit {LOCKS_FOLDER}/, to pin the images' packages")
        settings = replace(settings, needs_gpu=bool(found.why_gpu), fleet=dict.fromkeys(cards, Pool()))
    if not (cards or fleet):
        changes.advice.append("name the runners' cards in pyproject.toml, as in [tool.kernlane.fleet.h100]")
    return settings


def _sessions(changes: _Changes, origin: str | None, default_session: str) -> None:
    """Beside a noxfile that is not ours, ours gets another name, which noxw is told."""
    theirs = changes.root / "noxfile.py"
    is_taken = os.path.lexists(theirs) and not (
        theirs.is_file() and b"kernlane.sessions" in theirs.read_bytes()
    )
    name = SECOND_NOXFILE if is_taken else theirs.name
    if is_taken:
        changes.kept.append(theirs.name)
    if os.path.lexists(changes.root / name):
        changes.kept.append(name)
        if origin:
            changes.advice.append(f"to change the origin, edit KERNLANE in {name}")
    else:
        origin = choose_origin(origin, changes.root)
        template = Template(Path(__file__).with_name("noxfile.py.template").read_text(encoding="utf-8"))
        literals = {"origin": json.dumps(origin, ensure_ascii=False), "session": json.dumps(default_session)}
        changes.offer(name, template.substitute(literals))
        if is_local(origin):
            changes.advice.append(f"runners cannot fetch {origin}; set KERNLANE in {name} to a URL they can")
    if is_taken and os.path.lexists(changes.root / "noxw") and name in changes.files:
        changes.advice.append(f"the workflows call ./noxw, so make yours run {name}")
    changes.offer("noxw", shipped("noxw").read_text(encoding="utf-8").replace("noxfile.py", name))


def _workflows(changes: _Changes, settings: Settings, *, has_cards: bool) -> None:
    if folder := git_or_nothing(changes.root, "rev-parse", "--show-prefix").strip():
        changes.advice.append(f"the workflows need the project at the repository's top, not in {folder}")
        return
    if settings.needs_gpu and not has_cards:
        changes.advice.append(
            "no job can pass without a card; once the fleet has one, run init again for the workflows"
        )
        return
    called = changes.root / _CALLED
    is_older = called.is_file() and b"KERNLANE_SECRETS" not in called.read_bytes()
    if is_older:
        changes.advice.append(
            "for the newer workflows, delete .github/workflows/kernlane*.yml and run init again"
        )
    for file in sorted(shipped(".github/workflows").glob("kernlane*.yml")):
        name, text = f".github/workflows/{file.name}", file.read_text(encoding="utf-8")
        if name == _PULL_REQUEST and settings.needs_gpu and not settings.compile:
            text = text.replace(_CALLING_JOB, _CALLING_JOB + _ONLY_WITH_LABEL)
        # GitHub refuses a workflow that passes inputs which the called one does not have.
        if not is_older or os.path.lexists(changes.root / name):
            changes.offer(name, text)
    if _PULL_REQUEST in changes.files:
        changes.advice.append(
            "on GitHub, require approval for forks, and give the environment `gpu` reviewers"
        )


def _ignore_file(changes: _Changes) -> None:
    file = changes.root / ".gitignore"
    changes.offer(file.name, "".join(f"{pattern}\n" for pattern in ("__pycache__/", *_IGNORED)))
    if file.is_file():
        present = re.findall(r"^/?([\w.]+)/?\s*$", file.read_text(errors="replace"), re.MULTILINE)
        if lacking := [pattern for pattern in _IGNORED if pattern.strip("/") not in present]:
            changes.advice.append(f"add {' '.join(lacking)} to .gitignore")
    if ignored := git_or_nothing(
        changes.root, "check-ignore", "--", *changes.files, "pyproject.toml"
    ).split():
        changes.advice.append(f"git ignores {' '.join(ignored)}; commit them with `git add --force`")
