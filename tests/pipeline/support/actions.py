"""Enough of GitHub Actions to run the real workflow files: each job in a fresh clone, one after another.

Only outputs, artifacts and the cache pass between jobs. A key, an action or a function that is not
modelled here is an error.
"""

import fnmatch
import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import yaml

_JOB_KEYS = {
    "name",
    "needs",
    "if",
    "runs-on",
    "timeout-minutes",
    "environment",
    "strategy",
    "outputs",
    "steps",
}
_TOKEN = re.compile(r"'[^']*'|&&|\|\||[A-Za-z][\w.*-]*")
_FUNCTIONS = {
    "always": lambda: True,
    "contains": lambda items, item: item in items,
    "fromJSON": json.loads,
    "toJSON": json.dumps,
}


def _look_up(value, path):
    for index, key in enumerate(path):
        if key == "*":
            return [_look_up(item, path[index + 1 :]) for item in value]
        value = (value or {}).get(key, "")
    return value


def evaluate(expression, context):
    def in_python(match):
        token = {"&&": "and", "||": "or", "false": "False"}.get(match[0])
        if token or match[0] in _FUNCTIONS or match[0].startswith("'"):
            return token or match[0]
        name, *path = match[0].split(".")
        return repr(_look_up(context[name], path))

    return eval(f"({_TOKEN.sub(in_python, expression)})", dict(_FUNCTIONS))


def expand(value, context):
    if isinstance(value, dict):
        return {key: expand(item, context) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if whole := re.fullmatch(r"\$\{\{((?:(?!\}\}).)*)\}\}", value, re.DOTALL):
        return evaluate(whole[1], context)
    return re.sub(r"\$\{\{(.*?)\}\}", lambda match: str(evaluate(match[1], context)), value)


def _should_run(node, context, all_is_well):
    condition = node.get("if", "'yes'")
    return (all_is_well or "always()" in condition) and evaluate(condition, context)


def commands_in(log):
    """Each command that the runner would act on, as its name, properties and message."""
    commands = []
    for line in re.split("[\r\n]", log):
        if command := re.match(r"\s*::([\w-]+) ?(.*?)::(.*)", line):
            pairs = (pair.split("=", 1) for pair in command[2].split(",") if pair)
            commands.append((command[1], {key: unquote(value) for key, value in pairs}, unquote(command[3])))
        elif command := re.search(r"##\[([\w-]+)[^]]*\](.*)", line):
            commands.append((command[1], {}, command[2]))
    return commands


@dataclass
class JobRun:
    result: str = "success"
    labels: object = None
    environment: str | None = None
    outputs: dict = field(default_factory=dict)
    log: str = ""
    summary: str = ""


@dataclass
class Run:
    id: int
    event: dict
    artifacts: Path
    attempt: int = 0
    jobs: dict = field(default_factory=dict)

    @property
    def report(self):
        return self.artifacts / f"report-{self.attempt}"

    @property
    def matrix(self):
        return json.loads((self.report / "matrix.json").read_text())


class GitHub:
    def __init__(self, repository, folder):
        self.repository, self.folder = repository, folder
        self.runners = {}  # The environment of each self-hosted runner that is online, by its labels.
        self.caches, self.variables, self.secrets = {}, {}, {}
        self._runs = 0

    def trigger(self, workflow, event_name, inputs=None, only=None, **event):
        caller = self._read(f".github/workflows/{workflow}")
        assert event_name in caller[True]  # YAML reads `on` so.
        self._runs += 1
        (call,) = caller["jobs"].values()
        github = {"event_name": event_name, "event": event, "run_id": self._runs}
        context = {"github": github, "inputs": inputs or {}, "vars": self.variables, "secrets": self.secrets}
        passed = {
            "inputs": expand(call["with"], context),
            "secrets": expand(call.get("secrets", {}), context),
        }
        declared = self._read(call["uses"])[True]["workflow_call"]
        assert all(passed[kind].keys() <= declared.get(kind, {}).keys() for kind in passed)
        run = Run(self._runs, {"github": github, "uses": call["uses"], **passed}, self._new_folder())
        return self.attempt(run, only) if _should_run(call, context, True) else run

    def attempt(self, run, only=None):
        """With `only`, run just the jobs of these names. The others stand as they ended before."""
        run.attempt += 1
        if only is None:  # As "Re-run all jobs" does.
            run.artifacts = self._new_folder()
        run.event["github"]["run_attempt"] = run.attempt
        ended = {}
        for key, job in self._read(run.event["uses"])["jobs"].items():
            assert job.keys() <= _JOB_KEYS
            names = [job["needs"]] if isinstance(job.get("needs"), str) else job.get("needs", [])
            context = run.event | {"needs": {name: ended[name] for name in names}}
            legs = []
            if _should_run(job, context, all(ended[name]["result"] == "success" for name in names)):
                rows = expand(job["strategy"]["matrix"], context)["include"] if "strategy" in job else [{}]
                assert rows, "GitHub refuses an empty matrix"
                for row in rows:
                    name = expand(job["name"], context | {"matrix": row})
                    if only is None or name in only:
                        run.jobs[name] = self._job(run, job, context | {"matrix": row})
                    legs.append(run.jobs.get(name, JobRun("skipped")))
            results = {leg.result for leg in legs}
            result = next((end for end in ("failure", "cancelled", "success") if end in results), "skipped")
            ended[key] = {"result": result, "outputs": legs[-1].outputs if legs else {}}
        return run

    def _read(self, name):
        return yaml.safe_load((self.repository.root / name).read_text())

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def _job(self, run, job, context):
        labels = expand(job["runs-on"], context)
        done = JobRun(labels=labels, environment=expand(job.get("environment"), context))
        machine = {} if labels == "ubuntu-24.04" else self.runners.get(tuple(labels))
        if machine is None:
            done.result = "cancelled"
            return done
        workspace, temp = self._new_folder(), self._new_folder()
        context |= {"runner": {"temp": str(temp)}, "steps": {}}
        for step in job["steps"]:
            if not _should_run(step, context, done.result == "success"):
                continue
            if "uses" in step:
                action = re.fullmatch(r"actions/([\w/-]+)@[0-9a-f]{40}", step["uses"])[1]
                options = {key.replace("-", "_"): item for key, item in expand(step["with"], context).items()}
                if "path" in options:
                    options["path"] = workspace / options["path"]
                outputs = getattr(self, "_" + re.sub("[/-]", "_", action))(run, workspace, **options)
                context["steps"][step.get("id")] = {"outputs": outputs}
            else:
                env = machine | {
                    "GITHUB_RUN_ID": run.id,
                    "GITHUB_RUN_ATTEMPT": run.attempt,
                    "RUNNER_TEMP": temp,
                }
                env |= expand(step.get("env", {}), context)
                context["steps"][step.get("id")] = self._shell(step["run"], workspace, env, done)
        done.outputs = expand(job.get("outputs", {}), context)
        return done

    def _shell(self, script, workspace, env, done):
        assert "${{" not in script
        output, summary = (self._new_folder() / name for name in ("output", "summary"))
        output.touch()
        summary.touch()
        env |= {"GITHUB_ACTIONS": "true", "GITHUB_OUTPUT": output, "GITHUB_STEP_SUMMARY": summary}
        env = {
            key: str(value)
            for key, value in (self.repository.environment() | env).items()
            if value is not None
        }
        bash = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        step = subprocess.run(bash, cwd=workspace, env=env, timeout=280, **pipes)
        print(step.stdout.decode())
        done.log += step.stdout.decode()
        done.summary += summary.read_text()
        done.result = "failure" if step.returncode else done.result
        outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
        return {"outputs": outputs, "outcome": "failure" if step.returncode else "success"}

    def _checkout(self, run, workspace, persist_credentials, submodules=None, fetch_depth=1):
        assert persist_credentials is False
        options = ["--quiet", f"--depth={fetch_depth}", *(["--recurse-submodules"] if submodules else [])]
        self.repository.git("clone", *options, self.repository.root.as_uri(), str(workspace))

    def _upload_artifact(self, run, workspace, name, path, overwrite=False):
        if path.exists():
            assert overwrite or not (run.artifacts / name).exists()
            shutil.rmtree(run.artifacts / name, ignore_errors=True)
            shutil.copytree(path, run.artifacts / name, ignore=shutil.ignore_patterns(".*"))

    def _download_artifact(self, run, workspace, path, name=None, pattern=None, merge_multiple=False):
        names = [name] if name else fnmatch.filter((a.name for a in run.artifacts.iterdir()), pattern)
        for each in names:
            is_flat = merge_multiple or len(names) == 1
            shutil.copytree(run.artifacts / each, path if is_flat else path / each, dirs_exist_ok=True)

    def _cache_restore(self, run, workspace, path, key, restore_keys):
        if keys := [key] if key in self.caches else [k for k in self.caches if k.startswith(restore_keys)]:
            shutil.copytree(self.caches[keys[-1]], path)
            return {"cache-matched-key": keys[-1]}
        return {}

    def _cache_save(self, run, workspace, path, key):
        if path.exists() and key not in self.caches:
            self.caches[key] = shutil.copytree(path, self._new_folder() / "cache")
