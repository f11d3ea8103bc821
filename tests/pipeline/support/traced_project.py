"""A project in which each test reaches its code in another way, most of them past some cache."""

SETTINGS = """
    scripts = ["check.py"]
    pytest_args = ["--doctest-glob=example.md"]
"""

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
        import contextlib, os, pathlib, subprocess, sys

        def test_child():
            assert subprocess.run([sys.executable, "-c", "import lib.for_child", "NEWS.md"]).returncode == 0

        def test_string(): assert eval("1 + 1") == 2
        def test_optional():
            with contextlib.suppress(OSError):
                open(".env")

        def test_readme(): assert pathlib.Path("README.md").read_text().startswith("#")
        def test_source(): assert "WORDS" in pathlib.Path("lib/text.py").read_text()
        def test_listing(): assert os.listdir("cases")
    """,
    "tools/one.py": "from lib.for_tool import NAME\nassert NAME\n",
    "lib/for_tool.py": "NAME = 'first'\n",
    "tools/two.py": "assert 'the second tool'\n",
    "test_tools.py": """
        import pytest, runpy

        @pytest.mark.parametrize("number", [0, 1])
        def test_tool(number): runpy.run_path("tools/" + "one.py two.py".split()[number])
    """,
    "NEWS.md": "# Given to a process\n",
    "example.md": ">>> 1 + 1\n2\n",
    "lib/registry.py": """
        import functools

        ENTRIES, KEPT = {}, {}

        def enter(thing, name=None):
            return ENTRIES.setdefault(name or thing.__name__, thing)

        @enter
        class Backend:
            BLOCK = 64

        WIDTH = enter(8, "width")

        @enter
        def first(): return 'by setdefault'
        @enter
        def second(): return 'by a second name'
        @enter
        def third(): return 'called before'

        def by_default(name):
            return KEPT.get(name) or KEPT.setdefault(name, ENTRIES[name]())

        def by_alias(name):
            kept = KEPT
            if name not in kept:
                kept[name] = ENTRIES[name]()
            return kept[name]

        class Tuner:
            @staticmethod
            @functools.cache
            def best(): return 'a cached method'

        ENTRIES["tuner"] = Tuner

        def dispatch(name):
            function, calls = ENTRIES[name], []
            calls.append(name)
            return function()

        @enter
        def fourth(): return 'dispatched'
        @enter
        def fifth(): return 'also sent'
    """,
    "test_registry.py": """
        import pytest
        from lib import registry

        twice = pytest.mark.parametrize("turn", ["cold", "warm"])

        def test_entries(): assert registry.ENTRIES["Backend"].BLOCK + registry.ENTRIES["width"] == 72
        def test_named(): assert registry.Backend and registry.WIDTH
        @twice
        def test_default(turn): assert registry.by_default("first")
        @twice
        def test_alias(turn): assert registry.by_alias("second")
        @twice
        def test_before(turn):
            assert turn == "warm" or registry.ENTRIES["third"]()
            assert registry.by_alias("third")
        @pytest.mark.parametrize("name", ["fourth", "fifth"])
        def test_dispatch(name): assert registry.dispatch(name)
        def test_tuner(): assert registry.ENTRIES["tuner"].best()
    """,
    "lazy/__init__.py": """
        import importlib

        def __getattr__(name):
            globals()[name] = getattr(importlib.import_module("lazy." + "_values"), name)
            return globals()[name]
    """,
    "lazy/_values.py": """
        LOW = 1
        HIGH = LOW + 1

        def described(x, y=1):
            "Never called."
    """,
    "lib/loaded.py": "DEPTH = 2\n",
    "test_lazy.py": """
        import importlib, inspect, pytest
        import lib.loaded

        @pytest.mark.parametrize("turn", ["cold", "warm"])
        def test_lazy(turn):
            import lazy
            assert lazy.HIGH == 2
        def test_signature():
            import lazy
            assert "y" in inspect.signature(getattr(lazy, "described")).parameters
        def test_loaded(): assert importlib.import_module("lib." + "loaded").DEPTH == 2
    """,
    "lib/tuned.py": """
        import triton
        import triton.language as tl

        WIDTHS = (4,)

        def configs():
            return [triton.Config({"BLOCK": width}) for width in WIDTHS]

        @triton.autotune(configs=configs(), key=[])
        @triton.heuristics({"EXTRA": lambda arguments: 1})
        @triton.jit
        def width(out, BLOCK: tl.constexpr, EXTRA: tl.constexpr):
            tl.store(out, BLOCK + EXTRA)
    """,
    "test_tuned.py": """
        import torch
        from lib import tuned

        def test_tuned():
            getattr(tuned, "width")[(1,)](out := torch.zeros(1))
            assert out == 5
    """,
    "check.py": """
        from lib.ops import add

        assert add(1) == 2
    """,
}
