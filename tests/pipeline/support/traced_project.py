"""A project in which each test reaches its code in another way, most of them past some cache."""

SETTINGS = 'scripts = ["check.py"]'

FILES = {
    "lib/__init__.py": "",
    "lib/ops.py": """
        FACTOR = 2

        def add(x):
            return x + 1

        def scale(x):
            return x * FACTOR

        def unused():
            return 'unused'
    """,
    "lib/caches.py": """
        import functools

        MEMO, RECORDS, MAKERS = {}, {}, {}

        def maker(function):
            MAKERS[function.__name__] = function
            return function

        @maker
        def for_dict():
            return 'behind a dict'

        @maker
        def for_fixture():
            return 'in a fixture'

        def remembered(name):
            if name not in MEMO:
                MEMO[name] = MAKERS[name]()
            return MEMO[name]

        @functools.lru_cache
        def cached():
            return 'behind lru_cache'

        def replayable(operator):
            @functools.wraps(operator)
            def call():
                if operator not in RECORDS:
                    RECORDS[operator] = operator()
                return RECORDS[operator]
            return call

        @replayable
        def replayed():
            return 'replayed'

        @replayable
        def other():
            return 'other replay'
    """,
    "lib/table.py": "SIZE = 3\n",
    "lib/device.py": """
        import triton
        import triton.language as tl

        SHIFT = tl.constexpr(5)

        @triton.jit
        def shifted(x):
            return x + SHIFT
    """,
    "lib/kernels.py": """
        import triton
        import triton.language as tl

        from .device import shifted

        @triton.jit
        def shift(out):
            tl.store(out, shifted(tl.load(out)))

        @triton.jit
        def seven(out):
            tl.store(out, 7)
    """,
    "conftest.py": """
        import pytest
        from lib.caches import MAKERS

        pytest.register_assert_rewrite("helpers")
        import helpers

        @pytest.fixture(scope="session")
        def shared():
            return MAKERS["for_fixture"]()
    """,
    "test_ops.py": """
        from lib import ops

        def test_add(): assert ops.add(1) == 2
        def test_add_by_name(): assert getattr(ops, "add")(1) == 2
        def test_scale(): assert ops.scale(2) == 4
    """,
    "test_caches.py": """
        import importlib, pytest
        from lib import caches

        twice = pytest.mark.parametrize("turn", ["cold", "warm"])

        @twice
        def test_lru(turn): assert getattr(caches, "cached")() == "behind lru_cache"
        @twice
        def test_dict(turn): assert caches.remembered("for_dict") == "behind a dict"
        @twice
        def test_replay(turn): assert getattr(caches, "replayed")() == "replayed"
        def test_other_replay(): assert getattr(caches, "other")() == "other replay"
        @twice
        def test_shared(turn, shared): assert shared == "in a fixture"
        def test_asks_late(request): assert request.getfixturevalue("shared") == "in a fixture"
        @twice
        def test_imports_by_name(turn): assert importlib.import_module("lib." + "table").SIZE == 3
    """,
    "test_kernels.py": """
        import pytest, torch
        from lib import kernels

        def launched(kernel):
            kernel[(1,)](out := torch.zeros(1))
            return out.item()

        def test_shift(): assert launched(kernels.shift) == 5

        @pytest.mark.parametrize("name", ["shift", "seven"])
        def test_kernel_by_name(name): assert launched(getattr(kernels, name)) in (5, 7)
    """,
    "lib/unloaded.py": "def never(): pass\n",
    "lib/for_child.py": "ANSWER = 42\n",
    "lib/text.py": "WORDS = 1\n",
    "helpers.py": "def rewritten(): pass\n",
    "README.md": "# Read by a test\n",
    "docs/page.md": "# Read by nobody\n",
    "cases/one.md": "",
    "table.json": "[]",
    "test_world.py": """
        import os, pathlib, subprocess, sys

        def test_child():
            assert subprocess.run([sys.executable, "-c", "import lib.for_child"]).returncode == 0

        def test_readme(): assert pathlib.Path("README.md").read_text().startswith("#")
        def test_source(): assert "WORDS" in pathlib.Path("lib/text.py").read_text()
        def test_listing(): assert os.listdir("cases")
    """,
    "check.py": """
        from lib.ops import add

        assert add(1) == 2
    """,
}
