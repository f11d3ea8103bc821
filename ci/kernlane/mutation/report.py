"""`mutants.json`, and `mutants.html`: one file that makes no request, with each mutant beside its line."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

from markupsafe import Markup

from kernlane.contract import layout
from kernlane.mutation.findings import COUNTED, Findings, diff_of
from kernlane.mutation.mutant import Fate, Mutant, Outcome
from kernlane.mutation.sites import KernelFile
from kernlane.report.html import asset, content_hash, environment
from kernlane.util.stamped_files import STAMP, TEXT_STAMP, write_text

_LOOKS = {Fate.SURVIVED: "failed", Fate.UNREACHED: "missing", Fate.ACCEPTED: "xfailed", Fate.CAUGHT: "passed"}


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    mutants: list[tuple[Mutant, Outcome]]

    @property
    def worst(self) -> Fate | None:
        return min((outcome.state for _, outcome in self.mutants), key=list(Fate).index, default=None)


def write_findings(findings: Findings) -> None:
    write_text(findings.scope.folder / layout.MUTANTS_HTML, _render_html(findings))
    write_text(findings.scope.folder / layout.MUTANTS_JSON, json.dumps(_as_json(findings), indent=1) + "\n")


def _as_json(findings: Findings) -> dict[str, object]:
    def entry(mutant: Mutant, outcome: Outcome) -> dict[str, object]:
        place = {"id": mutant.id, "file": mutant.file, "line": mutant.line, "kernel": mutant.function}
        change = {"kind": mutant.kind, "change": mutant.change, "diff": "\n".join(diff_of(mutant))}
        return place | change | vars(outcome) | {"replay": findings.scope.replay(mutant)}

    return STAMP | {
        "target": findings.scope.request.target.name,
        "seed": findings.scope.options.seed,
        "verdict": findings.verdict,
        "totals": findings.totals,
        "problems": [findings.problem] if findings.problem else [],
        "notes": findings.notes,
        "sites": findings.sites,
        "score": findings.tally.score,
        "kernels": [
            {"file": file, "kernel": function, "score": tally.score} | {fate: tally[fate] for fate in COUNTED}
            for (file, function), tally in findings.by_kernel().items()
        ],
        "mutants": [entry(*pair) for pair in findings.having(*COUNTED)],
        "not_compiled": [entry(*pair) for pair in findings.having(Fate.NOT_COMPILED)],
    }


def _render_html(findings: Findings) -> str:
    own = resources.files("kernlane.mutation")
    style = asset("page.css") + (own / "page.css").read_text(encoding="utf-8")
    by_line: dict[str, dict[int, list[tuple[Mutant, Outcome]]]] = defaultdict(lambda: defaultdict(list))
    for mutant, outcome in findings.having(*COUNTED):
        by_line[mutant.file][mutant.line].append((mutant, outcome))
    template = environment().from_string((own / "page.html.jinja").read_text(encoding="utf-8"))
    return template.render(
        stamp=TEXT_STAMP,
        policy=f"default-src 'none'; style-src {content_hash(style)}; img-src data:; base-uri 'none'",
        style=Markup(style),
        findings=findings,
        fates=COUNTED,
        looks=_LOOKS,
        survivors=findings.having(Fate.SURVIVED),
        sources={name: list(_listings(findings.scope.files[name], each)) for name, each in by_line.items()},
        diff_of=diff_of,
    )


def _listings(
    file: KernelFile, mutants: dict[int, list[tuple[Mutant, Outcome]]]
) -> Iterator[tuple[str, list[_Line]]]:
    """Each function that has a mutant, with its lines."""
    for tree in sorted((function.tree for function in file.functions), key=lambda tree: tree.lineno):
        numbers = range(tree.lineno, (tree.end_lineno or 0) + 1)
        if not mutants.keys().isdisjoint(numbers):
            yield tree.name, [_Line(n, file.lines[n - 1], mutants.get(n, [])) for n in numbers]
