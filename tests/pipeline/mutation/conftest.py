import json

import pytest


@pytest.fixture(scope="session")
def mutate():
    """Run the command in a sandbox, and give its outcome and its `mutants.json`."""
    pytest.importorskip("triton")

    def run(project, target, *words, report="mutants.json"):
        outcome = project.kernlane("mutate", target, "--engine", "host", "--workers", 1, *words)
        return outcome, json.loads((outcome.out / report).read_text())

    return run
