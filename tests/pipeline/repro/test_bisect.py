"""`kernlane bisect` on the host engine. test_containers.py has it in an image."""

TEST = "test_a.py::test_a"
SUITE = {
    "test_a.py": "import os, limit\ndef test_a(): assert limit.VALUE < 3 and 'BROKEN' not in os.environ",
    "limit.py": "VALUE = 0",
}


def test_the_first_bad_commit_is_found_past_one_that_cannot_run(checkout):
    checkout.commit(SUITE)
    checkout.run(out="../good")
    values = ["1", "(", "2", "3", "4"]
    commits = {value: checkout.commit({"limit.py": f"VALUE = {value}"}, f"try {value}") for value in values}
    checkout.run("--seed", 1, out="../bad")
    checkout.env = {"GIT_DIR": str(checkout.root / ".git"), "GIT_WORK_TREE": str(checkout.root)}  # In a hook.
    history = checkout.git("reflog")
    found = checkout.command("bisect", "../bad", TEST, "--good", "../good")
    assert found.code == 0
    assert found.stdout.endswith(f"first bad commit: {commits['3']} try 3\n")
    assert found.stdout.startswith("source changed: was ")
    assert "stack did not change\nmachine did not change\nsettings changed: seed was 0, is 1" in found.stdout
    assert checkout.git("status", "--porcelain", "--branch").count("\n") == 0
    assert (checkout.git("rev-parse", "HEAD"), checkout.git("reflog")) == (commits["4"], history)


def test_a_commit_that_cannot_run_beside_the_bad_one_is_named_with_it(checkout):
    good = checkout.commit(SUITE)
    broken, bad = (checkout.commit({"limit.py": f"VALUE = {value}"}) for value in "(3")
    checkout.run(out="../bad")
    found = checkout.command("bisect", "../bad", TEST, "--good", good)
    assert found.code == 3
    assert f"is one of {bad[:7]}, {broken[:7]};" in found.stderr


def test_uncommitted_changes_are_blamed_before_any_commit(checkout):
    checkout.commit(SUITE)
    checkout.write({"limit.py": "VALUE = 9"}).run(out="../bad")
    assert (
        "the uncommitted changes are to blame"
        in checkout.command("bisect", "../bad", TEST, "--good", "HEAD").stdout
    )


def test_nothing_is_blamed_where_the_commit_cannot_run_or_the_history_is_cut(checkout, tmp_path):
    good = checkout.commit({"limit.py": "VALUE = 0"})
    checkout.commit({"limit.py": "VALUE = 9"})
    checkout.write({"test_a.py": SUITE["test_a.py"], ".env": ""}).run(out="../bad")
    found = checkout.command("bisect", "../bad", TEST, "--good", good)
    assert (found.code, "to blame" in found.stdout) == (3, False)
    assert "the test does not run without the uncommitted changes" in found.stderr
    assert "did not record these new or changed files: .env\n" in found.stdout

    checkout.git("clone", "--quiet", "--depth=1", checkout.root.as_uri(), tmp_path / "shallow")
    checkout.root = tmp_path / "shallow"
    checkout.git("fetch", "--quiet", "--depth=1", "origin", good)
    assert "`git fetch --unshallow`" in checkout.command("bisect", "../bad", TEST, "--good", good).stderr


def test_no_commit_is_blamed_for_a_fault_of_the_machine(checkout):
    good = checkout.commit(SUITE)
    checkout.commit({})
    checkout.run(out="../good")
    checkout.env["BROKEN"] = "1"
    checkout.run(out="../bad")

    def bisect(good):
        return checkout.command("bisect", "../bad", TEST, "--good", good)

    assert bisect("../good").stdout.endswith(
        "the source is the same in both runs, so no commit is to blame\n"
    )
    assert "is bad too, so look to the stack or the machine" in bisect(good).stderr
    assert "neither a commit here nor a run folder" in bisect("typo").stderr
    assert "is no ancestor" in bisect(checkout.commit({})).stderr
    del checkout.env["BROKEN"]
    assert "the test is not bad here" in bisect(good).stderr
