import pytest

from pipeline.support.extension import IGNORED


@pytest.fixture
def project(checkout, tmp_path):
    """A repository with a cache of its own. A build may count its runs in the file $BUILDS."""
    checkout.env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "BUILDS": str(tmp_path / "builds.txt")}
    checkout.commit({".gitignore": IGNORED})
    return checkout
