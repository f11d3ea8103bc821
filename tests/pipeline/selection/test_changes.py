"""Which tests each kind of edit affects, by the record of one real run."""

import shutil

import pytest

from kernlane.selection.changes import Changes, UnboundedChangeError
from kernlane.selection.files import Files, digests_of, listed_files
from kernlane.selection.record import read_run

OPS = {"test_add", "test_add_by_name", "test_scale", "check.py"}
SHIFT = {"test_shift", "test_kernel_by_name[shift]"}
BY_NAME = {"test_kernel_by_name[shift]", "test_kernel_by_name[seven]"}
CHILD = {"test_child", "test_string", "example.md"}  # Any change to code affects these.
WORLD = {"test_readme", "test_source", "test_listing", "test_optional"}


@pytest.fixture
def affected_by(recorded, tmp_path):
    """Replace text in a file of a copy. With no text to replace, write the file, or with None, delete it."""
    root = shutil.copytree(recorded.root, tmp_path / "copy", ignore=shutil.ignore_patterns("out"))

    def edit(name, old, new, builds=False):
        file = root / name
        file.parent.mkdir(exist_ok=True)
        if new is None:
            file.unlink()
        else:
            assert not old or old in file.read_text()
            file.write_text(file.read_text().replace(old, new) if old else new)
        files = Files(root, digests_of(root, listed_files(root)))
        changes = Changes(read_run([recorded.root / "out"], "cpu"), files, (), builds=builds)
        return {test.rpartition("::")[2] for test in changes.tests_affected()}

    return edit


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("lib/ops.py", "def add(x):", "# Adds one.\n\n\ndef add( x ):  # Really."),
        ("lib/device.py", "\n", "\r\n"),
        ("lib/ops.py", "FACTOR = 2", "\ufeffFACTOR = 2"),
        ("lib/unloaded.py", "def", "# Unused.\ndef"),
        ("conftest.py", "import pytest", "import pytest  # For the fixture."),
        ("docs/page.md", "nobody", "somebody"),
        ("docs/chart.svg", "", "<svg/>"),
        ("LICENSE", "", "Do as you like."),
    ],
)
def test_comments_layout_and_prose_affect_nothing(affected_by, name, old, new):
    assert affected_by(name, old, new) == set()


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("lib/ops.py", "x * FACTOR", "x / FACTOR", {"test_scale"}),
        ("lib/ops.py", "'unused'", "'still unused'", set()),
        ("lib/ops.py", "def unused", "def add", OPS),  # What has gone may be imported by name.
        ("lib/ops.py", "FACTOR = 2", "FACTOR = 2\nassert FACTOR", OPS),
        ("lib/ops.py", "FACTOR = 2", "import os\nFACTOR = 2", OPS),
        ("lib/ops.py", "def unused", "@print\ndef unused", OPS),
        ("lib/ops.py", "def unused()", "def unused(x: Undefined)", OPS),
        ("test_ops.py", "", None, OPS - {"check.py"}),
        ("lib/device.py", "constexpr(5)", "constexpr(6)", SHIFT),
        ("lib/device.py", "x + SHIFT", "x - SHIFT", SHIFT),
        ("lib/kernels.py", "out, 7", "out, 8", {"test_kernel_by_name[seven]"}),
        ("lib/kernels.py", "jit\ndef seven", "jit()\ndef seven", BY_NAME),  # Both hold the whole module.
        ("lib/registry.py", "'dispatched'", "'sent'", {"test_dispatch[fourth]"}),
        ("lib/for_tool.py", "first", "only", {"test_tool[0]"}),
        ("lib/for_child.py", "42", "41", set()),
        ("lib/text.py", "WORDS", "SIGNS", {"test_source"}),
        ("lib/brand_new.py", "", "X = 1", set()),
        ("test_ops.py", "ops.scale(2) == 4", "ops.scale(3) == 6", {"test_scale"}),
        ("test_kernels.py", "zeros(1)", "zeros(2)", SHIFT | {"test_kernel_by_name[seven]"}),
        ("test_world.py", "def test_readme", "def setup_function(): 1 / 0\ndef test_readme", WORLD),
        ("test_world.py", "def test_r", "@fixture(autouse=True)\ndef test_data(): 0\ndef test_r", WORLD),
        ("check.py", "from lib", "# kernlane: requires(gpus=2)\nfrom lib", {"check.py"}),
        ("elsewhere/conftest.py", "", "X = 1", set()),
    ],
)
def test_an_edit_to_code_affects_the_tests_that_depend_on_it(affected_by, name, old, new, expected):
    assert affected_by(name, old, new) == expected | CHILD


@pytest.mark.parametrize(
    ("name", "old", "new", "test"),
    [
        ("lib/registry.py", "BLOCK = 64", "BLOCK = 32", "test_entries"),
        ("lib/registry.py", "enter(8", "enter(9", "test_entries"),
        ("lib/registry.py", "'a cached method'", "''", "test_tuner"),
        ("lazy/_values.py", "LOW = 1", "LOW = 2", "test_lazy[warm]"),
        ("lazy/_values.py", "LOW = 1\nHIGH = LOW + 1", "HIGH = LOW + 1\nLOW = 1", "test_lazy[warm]"),
        ("lazy/_values.py", "y=1", "z=1", "test_signature"),
        ("lazy/_values.py", "Never called", "Only read", "test_signature"),
        ("lib/tuned.py", "(4,)", "(8,)", "test_tuned"),
        ("lib/tuned.py", '"BLOCK": width', '"BLOCK": 2 * width', "test_tuned"),
        ("lib/tuned.py", "arguments: 1", "arguments: 2", "test_tuned"),
    ],
)
def test_what_is_used_with_no_call_and_by_no_name_is_found(affected_by, name, old, new, test):
    affected = affected_by(name, old, new)
    assert test in affected
    assert "test_scale" not in affected


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("lib/text.py", "WORDS", "# A comment.\nWORDS", {"test_source"}),
        ("example.md", "2", "3", {"example.md"}),
        ("NEWS.md", "Given", "Handed", {"test_child"}),
        ("cases/one.md", "", "Another process may expect this.", CHILD),
        (".env", "", "MODE=fast", {"test_optional"}),
    ],
)
def test_any_edit_affects_those_that_read_the_file(affected_by, name, old, new, expected):
    assert affected_by(name, old, new) == expected


def test_prose_affects_the_tests_that_read_it_or_list_its_folder(affected_by):
    assert affected_by("README.md", "# Read", "Read") == {"test_readme"}
    assert affected_by("cases/two.md", "", "") == {"test_readme", "test_listing"}


@pytest.mark.parametrize(
    ("name", "old", "new", "why"),
    [
        ("pyproject.toml", "scripts", "timeout = 5\nscripts", "any test may depend on it"),
        ("table.json", "[]", "[1]", "any test may depend on it"),
        ("table.json", "", None, "any test may depend on it"),
        ("lib/ops.py", "", None, "any test may depend on it"),
        ("docs/page.md", "", None, "any test may depend on it"),
        ("lib/ops.py", "FACTOR = 2", "FACTOR = 2\ntorch.set_default_dtype(half)", "when it is imported"),
        ("test_ops.py", "import ops", "import ops\nops.FACTOR = 3", "when it is imported"),
        ("csrc/op.cu", "", "// New.", "any test may depend on it"),
        ("conftest.py", "session", "module", "a conftest.py can affect any test"),
        ("helpers.py", "pass", "return 1", "could not see which tests use it"),
        ("lib/ops.py", "def add", "fed add", "cannot be compared"),
        ("setup.py", "", "X = 1", "a build may use it"),
        ("torch.py", "", "X = 1", "imported torch from somewhere else"),
    ],
)
def test_what_cannot_be_traced_may_affect_any_test(affected_by, name, old, new, why):
    with pytest.raises(UnboundedChangeError, match=f"^{name} has (changed|gone), and .*{why}"):
        affected_by(name, old, new)


def test_a_build_may_use_code_that_no_test_loaded(affected_by):
    assert affected_by("lib/ops.py", "x * FACTOR", "x / FACTOR", builds=True) == {"test_scale"} | CHILD
    with pytest.raises(UnboundedChangeError, match="a build may use it"):
        affected_by("lib/unloaded.py", "pass", "return 1", builds=True)
