"""Four real nights on two cards, read as a colleague reads the last one's downloaded artifact."""

import json
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest

from pipeline.support.pages import open_cell, pasted, texts
from pipeline.support.sandbox import H100, Sandbox, fake_gpus

CARDS = {"b200": {"name": "NVIDIA B200", "capability": [10, 0], "memory": 180 * 2**30}, "h100": H100}
REPORT = "results/github"
KERNEL = """
    import os

    def attend(head_dim):
        if "B200" in os.environ["FAKE_MACHINE"] and head_dim >= {limit}:
            size = head_dim * 2048
            raise RuntimeError(f"out of resource: shared memory, Required: {{size}}, limit: 232448")
"""
PROJECT = {
    "pyproject.toml": "[tool.pytest.ini_options]\npythonpath = ['.']\n",
    "kernel.py": KERNEL.format(limit=999),
    "tests/test_attention.py": """
        import pytest
        from kernel import attend

        @pytest.mark.parametrize("length", range(100, 0, -1))
        @pytest.mark.parametrize("head_dim", [256, 128, 64, 32])
        def test_attention(head_dim, length):
            attend(head_dim)
    """,
    "tests/test_import.py": "def test_it(): pass",
    "tests/test_zoo.py": "def test_other(): pass",
}
NIGHTS = [
    PROJECT,
    {"tests/test_import.py": "import absent"},
    {"tests/test_import.py": "def test_it(): pass", "tests/test_zoo.py": "def test_other(): {}['scale']"},
    {"tests/test_import.py": "import absent", "kernel.py": KERNEL.format(limit=128)},
]
SMALLEST = "tests/test_attention.py::test_attention[128-1]"
MEMORY = "RuntimeError: out of resource: shared memory, Required: …, limit: 232448"


def bench(gpu, night, **times):
    rows = [
        {"name": name, "ours": {"microseconds": time}, "peers": {"FLA": {"microseconds": 400}}}
        for name, time in times.items()
    ]
    return json.dumps({"format": 1, "gpu": gpu, "started": f"2020-01-0{night}", "rows": rows})


@pytest.fixture(scope="module")
def nightly(tmp_path_factory):
    root = tmp_path_factory.mktemp("nightly")
    runner, commits = Sandbox(root / "runner"), []
    runner.commit({".gitignore": ""})
    for night, files in enumerate(NIGHTS, 1):
        shutil.rmtree(runner.root / REPORT, ignore_errors=True)
        culprit = runner.commit(files | {".gitignore": "results/\n*.lock\n.pytest_cache/\n"})
        commits.append(runner.commit({}, "Change nothing"))
        for name in CARDS if night > 2 else ["b200"]:
            runner.env = fake_gpus(CARDS[name])
            ran = runner.run(target=name, out=f"{REPORT}/runs/{name}")
            if name == "b200":
                terminal = ran.stdout
        last = night == len(NIGHTS)
        times = {"decode": 200, "fresh": 800} if last else {"decode": 100, "prefill": 50}
        runner.write({f"{REPORT}/runs/b/bench.json": bench("NVIDIA B200", night, **times)})
        if not last:
            runner.write({f"{REPORT}/runs/h/bench.json": bench("NVIDIA H100", night, decode=100)})
        words = [f"{REPORT}/runs", "--history", root / "history", "--expect", "a100" if last else "b200"]
        merged = runner.kernlane("matrix", *words, out=REPORT)
    runner.git("clone", "--quiet", ".", str(root / "colleague"))
    shutil.copytree(runner.root / REPORT, root / "colleague" / REPORT)
    shutil.rmtree(runner.root)
    colleague = Sandbox(root / "colleague").write({"pyproject.toml": PROJECT["pyproject.toml"]})
    colleague.env = fake_gpus(CARDS["b200"])
    report = colleague.root / REPORT
    return SimpleNamespace(
        colleague=colleague, report=report, merged=merged, terminal=terminal, commits=commits, culprit=culprit
    )


@pytest.fixture
def visit(nightly, watched_tab):
    def go(address="", width=1280, report=nightly.report):
        watched_tab.set_viewport_size({"width": width, "height": 800})
        watched_tab.goto("about:blank")
        watched_tab.goto(f"{(report / 'matrix.html').as_uri()}{address}")
        return watched_tab

    return go


def is_seen(page, selector):
    """Whether both of its ends are on the screen, under nothing else."""
    return page.eval_on_selector(
        selector,
        """(e) => { const box = e.getBoundingClientRect(), y = box.y + box.height / 2;
            return [box.left + 2, box.right - 2].every(x => e.contains(document.elementFromPoint(x, y))) }""",
    )


def test_two_hundred_failures_are_one_cause_and_hide_no_other(nightly, visit):
    causes = nightly.merged.matrix["causes"]
    assert [(c["summary"], c["count"], c["columns"], c["pattern"], len(c["tests"])) for c in causes] == [
        ("ModuleNotFoundError: No module named 'absent'", 2, ["b200", "h100"], "", 1),
        (MEMORY, 200, ["b200"], "head_dim in (128, 256)", 200),
        ("KeyError: 'scale'", 2, ["b200", "h100"], "", 1),
    ]
    assert causes[1]["example"]["test"] == SMALLEST
    markdown = (nightly.report / "matrix.md").read_text()
    assert (
        markdown.index("head_dim in (128, 256), b200 only")
        < markdown.index("test_other")
        < markdown.index("| ---")
    )
    assert nightly.terminal.count("\n") < 130
    page = visit()
    assert texts(page, ".cause h3")[1:] == [f"200 failed new {MEMORY}", "2 failed old KeyError: 'scale'"]
    assert texts(page, ".pattern")[1] == "head_dim in (128, 256), b200 only"
    assert is_seen(page, "#cause-3 h3")


def test_new_and_old_are_counted_and_filtered(nightly, visit):
    news = "202 newly failing, 2 still failing"
    assert news in nightly.merged.stdout.splitlines()[-1]
    assert f"- NEW: 200 failed: {MEMORY}" in nightly.merged.stdout
    assert "- OLD: 2 failed: KeyError" in (nightly.report / "matrix.md").read_text()
    page = visit()
    assert news in page.inner_text("h1")
    page.click("#ages [value=old]")
    assert texts(page, ".test th, .test .cell") == ["test_other", "failed old", "failed old"]
    nights = page.get_attribute(".test .strip", "title").splitlines()
    assert [night.rpartition(" ")[2] for night in nights] == ["passed", "passed", "failed", "failed"]
    between = f"between these commits: {nightly.commits[1][:8]}..{nightly.commits[2][:8]}"
    assert between in page.inner_text("#cause-3 .since")


def test_the_address_keeps_the_view_and_back_works(visit):
    page = visit()

    def view():
        controls = "all => all.map(control => control.value)"
        return page.eval_on_selector_all("input, select", controls), texts(
            page, "#found, .test th, .panel h3"
        )

    views = [view()]
    for step in [
        lambda: page.type("#search", "attention"),
        lambda: page.click("#filters [value=failed]"),
        lambda: page.select_option("#card", "b200"),
        lambda: page.select_option("#cause", "2"),
        lambda: page.select_option("#parameter", "length=7"),
        lambda: page.select_option("#sort", "head_dim="),
        lambda: open_cell(page, "failed: test_attention[256-7]"),
    ]:
        step()
        views.append(view())
    assert texts(page, ".column b, .test th") == ["b200", "test_attention[128-7]", "test_attention[256-7]"]
    page.click("nav >> text=Changes")
    page.reload()
    assert (view(), is_seen(page, ".panel h3")) == (views[-1], True)
    sent = page.url.partition("#")[2]
    for earlier in reversed(views[:-1]):
        page.go_back()
        assert view() == earlier
    assert (visit(f"#{sent}") and view(), is_seen(page, ".panel h3")) == (views[-1], True)


def test_cases_are_sorted_by_value(visit):
    page = visit("#parameter=length%3D9&parameter=length%3D10&sort=head_dim%3D")
    assert [name[15:-1] for name in texts(page, ".test th")][:5] == [
        "32-9",
        "32-10",
        "64-9",
        "64-10",
        "128-9",
    ]


def test_a_file_that_breaks_again_is_new_and_last_passed_the_night_before(nightly, visit):
    page = visit()
    page.click("#changes >> text=tests/test_import.py")
    open_cell(page, "error: tests/test_import.py, b200")
    change = texts(page, ".panel dl > div")[-1]
    assert re.fullmatch(rf"newly failing ?last passed .* at {nightly.commits[2][:8]}", change)


def test_one_failure_on_the_last_of_eleven_cards_is_in_view_with_its_card(nightly, visit, sandbox):
    sandbox.write({"test_a.py": "import os\ndef test_a(): assert 'H100' not in os.environ['FAKE_MACHINE']"})
    for name, card in CARDS.items():
        sandbox.env = fake_gpus(card)
        sandbox.run(target=name, out=f"results/{name}")
    for number in range(9):
        copy = shutil.copytree(sandbox.root / "results/b200", sandbox.root / f"results/card{number}")
        (manifest,) = copy.rglob("manifest.json")
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"column": copy.name}))
    outcome = sandbox.kernlane("matrix", "results")
    assert list(outcome.matrix["columns"]).index("h100") == 10
    page = visit(report=outcome.out)
    assert texts(page, ".pattern") + texts(page, ".column b")[:1] == ["h100 only", "h100"]
    assert is_seen(page, ".cell.failed")
    page.fill("#search", "h100")
    assert texts(page, ".test th") == ["test_a"]


def test_an_absent_benchmark_row_file_or_card_is_named(nightly, visit):
    gone = [(c["where"], c["subject"]) for c in nightly.merged.matrix["changes"] if c["trend"] == "vanished"]
    assert gone == [("NVIDIA B200", "prefill"), ("NVIDIA H100", "(every benchmark)")]
    page = visit()
    assert "2 vanished" in page.inner_text("h1")
    assert [notice.split(": ")[:2] for notice in texts(page, ".notices a")] == list(map(list, gone))
    assert texts(page, ".column")[-1] == "a100 did not run"
    assert set(texts(page, ".test td:last-child")) == {"did not run"}


def test_a_slower_row_is_marked_in_its_chart(visit):
    page = visit()
    assert texts(page, "#benchmarks figcaption") == [
        "decode slower 2.00× the speed of FLA takes 2.00× its usual time",
        "fresh loses to FLA 0.50× the speed of FLA not judged: it has no earlier run",
    ]
    assert page.get_attribute(".slower polyline", "points") == "0.0,10.0 28.0,10.0 56.0,10.0 84.0,0.0"


def test_log_links_and_copied_commands_work(nightly, visit):
    page = visit()

    def copied(index):
        page.locator("#cause-2 .command button").nth(index).click()
        page.locator("#cause-2 .command").nth(index).get_by_text("Copied").wait_for()
        return nightly.colleague.command(*shlex.split(pasted(page))[1:])

    again = copied(0)
    assert (again.code, "Required: 262144" in again.stdout) == (1, True)
    assert f"first bad commit: {nightly.culprit}" in copied(1).stdout
    page.fill("#search", "")
    open_cell(page, "failed: test_attention[128-1]")
    for link in page.eval_on_selector_all("#cause-2 .example a, .panel a", "all => all.map(a => a.pathname)"):
        assert f">>> {SMALLEST}" in (nightly.report / link).read_text()
        assert link.startswith(str(nightly.report))


def test_the_bisect_command_of_a_file_that_fails_to_import_works(nightly):
    command = shlex.split(nightly.merged.matrix["causes"][0]["bisect"])
    assert f"first bad commit: {nightly.culprit}" in nightly.colleague.command(*command[1:]).stdout


def test_column_heads_stay_in_view_and_a_pass_says_why_it_has_no_command(visit):
    page = visit()
    open_cell(page, "passed: test_attention[128-1]")
    assert "No repro command: only a test that" in page.inner_text(".panel")
    page.evaluate("scrollBy(0, document.querySelector('#tests .scroller').getBoundingClientRect().top + 200)")
    page.wait_for_function(
        "() => Math.abs(document.querySelector('.column').getBoundingClientRect().top) < 2"
    )


def test_on_a_phone_the_changes_are_readable_and_the_focused_cell_is_in_view(visit):
    page = visit(width=375)
    right_edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(page.eval_on_selector_all("#changes td, .cause *", right_edges)) <= 375
    page.focus(".toggle")
    for key in ["ArrowDown", "ArrowRight", "ArrowLeft", *["ArrowDown"] * 20, *["ArrowUp"] * 19]:
        page.keyboard.press(key)
        assert is_seen(page, ":focus"), key


def test_no_arrow_at_the_tables_edge_starts_the_browsers_animated_scrolling(visit):
    page = visit(width=375)
    page.evaluate("addEventListener('keydown', event => { window.isTaken = event.defaultPrevented })")
    page.focus(".toggle")
    for keys in (["ArrowUp"], ["ArrowLeft"], ["End", "ArrowDown"], ["Home", "ArrowRight"]):
        for key in keys:
            page.keyboard.press(key)
        assert page.evaluate("isTaken"), keys
    assert page.eval_on_selector("#tests .scroller", "frame => frame.scrollLeft") > 0
