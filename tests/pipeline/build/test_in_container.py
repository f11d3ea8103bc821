"""A C++ extension in real Docker and Podman, from `init` to `bisect`. `.ci/containers` runs this."""

import subprocess
import sys

from pipeline.support import extension
from pipeline.support.containers import SMALL_STACK
from pipeline.support.extension import SUITE, TEST, returning

PYPROJECT = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
CONFINED = """
    import pytest
    def test_the_build_is_read_only():
        with pytest.raises(OSError, match="Read-only"): open("ext.cpp", "w")
"""


def test_an_extension_is_adopted_built_broken_replayed_and_bisected(contained, real_engine):
    project = contained
    project.commit({"pyproject.toml": PYPROJECT, "test_confined.py": CONFINED} | SUITE)
    project.commit(extension.SETUPTOOLS | returning(1) | {".gitignore": extension.IGNORED})
    assert (
        "setup.py builds an extension"
        in project.command("init", "--origin", "https://example.com/k.whl").stdout
    )
    settings = (project.root / "pyproject.toml").read_text()
    good = project.commit({"pyproject.toml": settings.replace("kernlane]\n", f"kernlane]\n{SMALL_STACK}")})
    green = project.run("--shards", 2, out="../good")
    image = green.matrix["columns"]["cpu"]["shards"][0]["image"]
    try:
        assert (green.code, len(green.states), green.stderr.count("kernlane: building with")) == (0, 2, 1)

        project.commit(returning("undeclared"), "does not compile")
        broken = project.run(out="../broken")
        assert (broken.code, broken.states) == (1, {"(build)": "error"})
        assert "ext.cpp:3:" in broken.cells["(build)"]["message"]

        project.commit(returning("0 + 1"), "compiles again")
        culprit = project.commit(returning(2), "wrong value")
        assert project.run(out="../bad").states[TEST] == "failed"
        project.commit(returning(1), "mended")

        again = project.command("repro", "../bad", TEST)
        assert (again.code, "this source was built before" in again.stderr) == (1, True)
        assert f"in {image}\nsource, stack, card and driver are as in the run" in again.stdout
        assert again.stdout.endswith(f"failed: {TEST} (in the run: failed)\n")
        found = project.command("bisect", "../bad", TEST, "--good", good)
        assert found.stdout.endswith(f"first bad commit: {culprit} wrong value\n")

        words = [sys.executable, "-m", "kernlane", "repro", "../bad", TEST, "--shell"]
        script = "cd /; python3 -c 'import ext; print(\"value\", ext.value())'"
        options = {"cwd": project.root, "env": project.environment(), "capture_output": True, "text": True}
        assert "value 2" in subprocess.run(words, input=script, **options).stdout
        assert project.git("status", "--porcelain", "--ignored") == ""
    finally:
        real_engine("rmi", "--no-prune", f"localhost/{image}")
