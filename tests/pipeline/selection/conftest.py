import pytest

from pipeline.support.sandbox import Sandbox
from pipeline.support.traced_project import FILES, SETTINGS


@pytest.fixture(scope="package")
def recorded(tmp_path_factory):
    """The project of `traced_project.py`, with a whole run in `out`. Tests edit only copies of it."""
    project = Sandbox(tmp_path_factory.mktemp("recorded")).configure(SETTINGS)
    project.commit(FILES)
    assert project.run().code == 0
    return project
