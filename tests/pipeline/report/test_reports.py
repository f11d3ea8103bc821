"""Stored results and rendered reports keep any text as it was."""

import re
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kernlane.config.request import Kind
from kernlane.evidence.junit import read_junit, write_junit
from kernlane.model.matrix import Column, Matrix
from kernlane.model.results import Result, State
from kernlane.report.markdown import render_markdown
from kernlane.report.summary import summarise
from kernlane.source.snapshot import read_source
from kernlane.util.jsonl import Journal

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
MARKUP = [
    "<b>",
    "[a](b)",
    "![a](b)",
    "`",
    "```",
    "|",
    "*a*",
    "_a_",
    "__a__",
    "~~a~~",
    "&lt;",
    "\\",
    "\n",
    "\r",
    "# ",
    "a",
]
markup = st.lists(st.sampled_from(MARKUP), max_size=8).map("".join)
any_text = st.text(st.characters(codec=None), max_size=20) | markup


def column(name, *results, problems=()):
    return Column(name, Kind.GPU, {result.id: result for result in results}, problems)


@seeded
@given(st.builds(Result, id=any_text, state=st.sampled_from(State), message=any_text))
@example(Result("a.py::t[\x00\ud800]", State.FAILED, message="]]>\x1b"))
def test_a_result_survives_junit(tmp_path_factory, result):
    path = tmp_path_factory.getbasetemp() / "round-trip.xml"
    write_junit(path, {"suite": [result]}, run="1")
    assert read_junit(path, run="1", known={}) == [result]


@seeded
@given(markup)
def test_a_tests_text_never_becomes_markdown(text):
    def structure(text):
        bad = Result(f"file{text}.py::test", State.FAILED, message=f"why{text}", log=f"log{text}.log")
        skipped = replace(bad, id=f"file{text}.py::other", state=State.SKIPPED)
        page = render_markdown(summarise(Matrix((column("h100", bad, skipped, problems=(f"a{text}",)),))))
        blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(page)
        return [
            token.type
            for block in blocks
            for token in [block, *(block.children or [])]
            if token.type != "text"
        ]

    assert structure(text) == structure("")


@pytest.mark.parametrize("name", ["- a", "+ a", "1. a", "2) a", "---", "      a"])
def test_a_tests_name_starts_no_list_of_its_own(name):
    page = render_markdown(summarise(Matrix((column("h100", Result(name, State.SKIPPED)),))))
    assert f"<li>{name.strip()}</li>" in MarkdownIt("commonmark").render(page)


def failures(count, text):
    return [
        Result(f"{n}{text}::t", State.FAILED, message=text, log=text, repro=f"kernlane repro {text}")
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("columns", "results", "problems", "text", "left_out"),
    [
        (1, 1, 1, "a" * 2**20, "1 long command"),
        (1, 1, 1000, "\U0001f600" * 500, r"\d+ problems"),
        (500, 2, 0, "a", "400 table columns"),
        (40, 200, 100, "\u202e\ud800" * 1000, r"\d+ problems, \d+ causes, \d+ table rows"),
    ],
    ids=["huge text", "many problems", "many columns", "all at once"],
)
def test_markdown_fits_a_job_summary_and_says_what_it_left_out(columns, results, problems, text, left_out):
    cells = failures(results, text)
    matrix = Matrix(tuple(column(f"{n}{text}", *cells) for n in range(columns)), (text,) * problems)
    page = render_markdown(summarise(matrix))
    assert len(page.encode()) < 2**20
    blocks = MarkdownIt("commonmark").enable("table").disable("inline").parse(f"{page}\nThe end")
    verdict, note, *_, end = (block.content for block in blocks if block.type == "inline")
    assert verdict == f"Red: {columns * results:,} failed"
    assert re.fullmatch(f"Left out to fit a job summary: {left_out}. matrix.json has them all.", note)
    assert end == "The end"  # So no fence was left open.
    kinds = {block.type for block in blocks}
    assert ("table_open" in kinds, "fence" in kinds) == (True, "causes" not in left_out)


def test_markdown_leaves_nothing_out_of_a_large_fleets_report():
    cells = failures(200, "tests/kernels/test_conv.py")
    assert "Left out" not in render_markdown(
        summarise(Matrix(tuple(column(f"c{n}", *cells) for n in range(40))))
    )


def test_a_test_ran_nowhere_only_if_every_column_left_it():
    skipped = [Result(test, State.SKIPPED) for test in ("a.py", "b.py", "c.py::test_x", "c.py::test_y")]
    ran = [Result("a.py::test_x", State.PASSED), Result("c.py::test_x", State.FAILED)]
    assert Matrix((column("cpu", *skipped), column("h100", *ran))).ran_nowhere() == ["b.py", "c.py::test_y"]


def test_the_card_near_the_edge_of_a_tolerance_is_named():
    h100, b200 = (Result("a.py::test_x", State.PASSED, tolerance_used=share) for share in (0.4, 0.95))
    (section,) = summarise(Matrix((column("h100", h100), column("b200", b200)))).sections
    assert [entry.title for entry in section.entries] == ["b200: 95% used by a.py::test_x"]


def test_a_torn_journal_line_costs_only_itself(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.start()
    journal.append({"n": 1})
    with journal.path.open("a") as file:
        file.write('{"n": 2')
    assert journal.read_new()[1:] == [{"n": 1}]
    journal.append({"n": 3})
    assert journal.read_new() == [{"n": 3}]


def test_a_checkout_and_its_copy_without_git_are_one_revision(sandbox, new_sandbox):
    files = {"kernel.py": "BLOCK = 1\n", "README.md": ""}
    sandbox.commit(files)
    committed = read_source(sandbox.root)
    copy = new_sandbox().write(files | {"env/pyvenv.cfg": "", "env/lib.py": "", "NOTES.md": "more"})
    assert committed.commit
    assert committed.same_as(read_source(copy.root))

    edited = read_source(sandbox.write({"kernel.py": "BLOCK = 2\n", "new.py": ""}).root)
    assert "+BLOCK = 2" in edited.diff
    assert edited.untracked == ("new.py",)
    assert not edited.same_as(committed)
    assert not edited.same_as(read_source(copy.root))
