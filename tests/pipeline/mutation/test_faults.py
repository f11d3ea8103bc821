"""The mutants that a piece of device code gives."""

import ast
import textwrap

import pytest

from kernlane.mutation.sites import KernelFile
from pipeline.support.sandbox import REPOSITORY

HEAD = "import triton\nimport triton.language as tl\n\n@triton.jit\ndef kernel(x):\n"


@pytest.fixture
def mutants_of(tmp_path):
    def read(body, head=HEAD, save=str.encode):
        (tmp_path / "k.py").write_bytes(save(head + textwrap.indent(body, "    ") + "\n"))
        return list(KernelFile.read(tmp_path, "k.py").mutants())

    return read


SUM = "s = tl.zeros([4], tl.float32)\nfor i in it:\n    s += v"


@pytest.mark.parametrize(
    ("body", "kind", "expected"),
    [
        ("v = tl.load(x, m, 0.0)", "dropped mask", ["v = tl.load(x)"]),
        ("v = tl.load(x, mask=m, other=0, volatile=True)", "dropped mask", ["v = tl.load(x, volatile=True)"]),
        ("v = tl.load(x, boundary_check=(0,))", "dropped mask", ["v = tl.load(x)"]),
        ("tl.atomic_add(x, v, m)", "dropped mask", ["tl.atomic_add(x, v)"]),
        ("tl.store(x, v, mask=None)", "dropped mask", []),
        ("m = a & b & c", "loosened mask", ["m = a & b", "m = a & c", "m = b & c"]),
        ("m = a & 15", "loosened mask", []),
        ("n = tl.minimum(a, b) * tl.max(c, 0)", "lost clamp", ["n = a * tl.max(c, 0)"]),
        ("m = a < b - 1", "off by one", ["m = a <= b - 1", "m = a < b"]),
        ("for i in range(a, b, c): pass", "off by one", ["for i in range(a, b - 1, c): pass"]),
        ("v = a * (b - c)", "flipped sign", ["v = a * (b + c)"]),
        ("v = tl.sum(-a, -1)", "flipped sign", ["v = tl.sum(a, -1)"]),
        ("v = tl.load(x + i)", "flipped sign", []),
        ("i = stride_a * stride_b", "swapped stride", ["i = stride_b * stride_b", "i = stride_a * stride_a"]),
        ("tl.store(x, v)\nv = v * 2\nw = v", "lost update", ["pass", "pass"]),
        ("i = (a + b).to(tl.int64) * c", "narrower index", ["i = (a + b) * c"]),
        ("i = tl.cast(a, tl.int64)", "narrower index", ["i = a"]),
        (SUM, "narrower accumulator", ["s = (s + v).to(tl.float16).to(tl.float32)"]),
        ("tl.debug_barrier()", "removed barrier", ["pass"]),
        ("tl.dot(a, b, allow_tf32=False)", "lower dot precision", ["tl.dot(a, b, allow_tf32=True)"]),
        ("tl.dot(a, b, input_precision='tf32')", "lower dot precision", []),
        ("tl.static_assert(a < b)\nassert a < b", "off by one", []),
        ("é = 'é'; m = a < b  # é", "off by one", ["é = 'é'; m = a <= b  # é"]),
    ],
)
def test_a_kind_of_fault(mutants_of, body, kind, expected):
    assert [mutant.after.strip() for mutant in mutants_of(body) if mutant.kind == kind] == expected


@pytest.mark.parametrize(
    ("head", "count"),
    [
        ("from triton import jit as device\n@device\ndef kernel(x):\n", 1),
        ("import triton as t\n@t.autotune([], [])\n@t.jit(debug=True)\ndef kernel(x):\n", 1),
        ("from numba import jit\n@jit\ndef kernel(x):\n", 0),
        ("import triton\ndef host(x):\n", 0),
    ],
)
def test_only_device_code_is_mutated(mutants_of, head, count):
    assert len(mutants_of("m = a < b", head)) == count


def test_a_file_from_windows_gives_the_same_mutants(mutants_of):
    def on_windows(text):
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    assert mutants_of(SUM, save=on_windows) == mutants_of(SUM) != []


def test_an_id_outlasts_edits_elsewhere_and_tells_like_lines_apart(mutants_of):
    before = [mutant.id for mutant in mutants_of("m = a < b\nm = a < b")]
    after = [mutant.id for mutant in mutants_of("# Why.\nn = 2\nm = (a  <  b)\nm = a < b")]
    assert before == after
    assert len(set(before)) == 2


def test_each_mutant_of_real_kernels_is_other_python_with_the_same_line_numbers():
    paths = (REPOSITORY / "kernels/kernlane_kernels").glob("[cv]*/_kernel.py")
    files = [KernelFile.read(REPOSITORY, str(path.relative_to(REPOSITORY))) for path in paths]
    assert files
    for file in files:
        original = ast.dump(ast.parse("\n".join(file.lines)))
        for mutant in file.mutants():
            lines = file.lines.copy()
            lines[mutant.lines.start - 1 : mutant.lines.stop - 1] = mutant.after.split("\n")
            assert len(lines) == len(file.lines)
            assert ast.dump(ast.parse("\n".join(lines))) != original
