"""On a full disk, a command leaves no older green behind, and loses no result."""

import contextlib
import subprocess

import pytest


@pytest.fixture(params=["no bytes", "no files"])
def disk(request, tmp_path, checkout):
    """A small disk that holds a green run and its joined report, and then is filled."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=100", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a disk")
    try:
        assert checkout.write({"test_a.py": "def test_a(): pass"}).run(out=folder / "cpu").code == 0
        assert checkout.kernlane("matrix", folder / "cpu", out=folder / "joined").code == 0
        with contextlib.suppress(OSError):
            for number in range(100):
                (folder / f"fill-{number}").write_bytes(bytes(2**21 if request.param == "no bytes" else 0))
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def test_no_older_green_is_left_and_the_older_results_can_still_be_resumed(checkout, disk):
    outcome = checkout.run(out=disk / "cpu")
    assert (outcome.code, outcome.matrix.get("verdict", "incomplete")) == (3, "incomplete")
    assert "No space left" in outcome.stderr
    elsewhere = checkout.kernlane("matrix", disk / "cpu", out="../elsewhere")
    assert (elsewhere.code, elsewhere.states) == (3, {})
    assert "No space left" in elsewhere.problems

    with contextlib.suppress(OSError):  # Removing the report made some room.
        for number in range(100):
            (disk / f"fill-more-{number}").write_bytes(bytes(2**21))
    joined = checkout.kernlane("matrix", disk / "cpu", out=disk / "joined")
    assert (joined.code, list((disk / "joined").iterdir())) == (3, [])

    for filler in disk.glob("fill-*"):
        filler.unlink()
    assert checkout.run("--resume", out=disk / "cpu").code == 0
    assert not (disk / "cpu" / "shard-1-of-1" / "attempt-2").exists()
