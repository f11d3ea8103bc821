import json
import shutil

import pytest

from pipeline.support.sandbox import Sandbox
from release.sample import RELEASES, check_out

collect_ignore = [RELEASES.name]


@pytest.fixture(params=sorted(RELEASES.glob("*/interface.json")), ids=lambda file: file.parent.name)
def release(request):
    return request.param.parent


@pytest.fixture
def project(release, tmp_path):
    """The release's sample project, at the commit that its stored runs name."""
    sandbox = Sandbox(tmp_path / "project")
    check_out(release, sandbox.root)
    return sandbox


@pytest.fixture
def stored(release, tmp_path):
    """A copy, since joining runs adds to the history."""
    return shutil.copytree(release / "stored", tmp_path / "stored")


@pytest.fixture
def old_matrix(release):
    """What the release itself made of its stored runs, history and benchmark."""
    return json.loads((release / "stored" / "matrix.json").read_text(encoding="utf-8"))
