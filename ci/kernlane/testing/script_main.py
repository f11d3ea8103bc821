"""Run a Python script as `python SCRIPT` would, under a test's conditions, and store its aftermath.

Usage: python -m kernlane.testing.script_main JOB_FILE AFTERMATH_FILE SCRIPT
"""

import faulthandler
import runpy
import sys
from dataclasses import replace
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.messages import Job
from kernlane.testing.after_test import take_aftermath
from kernlane.testing.bounds import check_bounds
from kernlane.testing.bounds.findings import take_findings
from kernlane.testing.build_locks import guard_extension_builds
from kernlane.testing.gpu import ran_out_of_memory
from kernlane.testing.seeding import conditions
from kernlane.testing.tracing.tracer import TEST, Tracer
from kernlane.util.stamped_files import read_record, write_record


def main(job_file: str, aftermath_file: str, script: str) -> None:
    job = read_record(Path(job_file), Job)
    path = Path(script).resolve()
    faulthandler.enable()
    guard_extension_builds()
    if job.check_bounds:
        check_bounds()
    sys.argv = [script]
    sys.path[0] = str(path.parent)
    tracer = Tracer(Path.cwd())
    if Path(job_file).with_name(layout.TRACES).exists():
        tracer.start()
    try:
        with tracer.serving(TEST), conditions(job.seed, script, nan_fill=job.nan_fill):
            runpy.run_path(str(path), run_name="__main__")
    finally:
        aftermath = take_aftermath(out_of_memory=ran_out_of_memory(sys.exception()))
        write_record(Path(aftermath_file), replace(aftermath, trace=tracer.take(script)))
        if findings := take_findings():  # The script may have caught the error.
            sys.exit("\n\n".join(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
