"""compute-sanitizer: how to start it, and how to read what it prints."""

import re

# The caching allocator hands out slices of large blocks, inside which an over-read is invisible.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

# pytest's banners can begin with the same nine signs, but they also end with one.
_LINE = re.compile(r"(?<!=)={9} (.*[^=\s])[ \t]*$", re.MULTILINE)
_SIGNALLED = "========= Error: process didn't terminate successfully"
_REMARKS = ("COMPUTE-SANITIZER", "Target application returned an error")
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")


def command(tool: str) -> tuple[str, ...]:
    """The words to put before a program. Findings go to its standard output."""
    options = {
        "--tool": tool,
        "--target-processes": "all",  # Scripts are child processes.
        "--require-cuda-init": "no",  # A process may get only tests that are skipped.
        "--launch-timeout": "0",  # Importing torch can outlast the default ten seconds.
        "--show-backtrace": "device",  # The host's frames are all the Python interpreter's.
        "--print-limit": "10",  # Safe, because a process ends after its first test with a finding.
    }
    if tool == "memcheck":
        # Libraries probe the API with calls that fail; and without padding, an over-read can land
        # in the next allocation.
        options |= {"--report-api-errors": "no", "--padding": "32"}
    return ("compute-sanitizer", *(word for option in options.items() for word in option))


def findings(output: str) -> str:
    """The sanitizer's reports in a piece of output, without its banner and closing remarks."""
    lines = _LINE.findall(output.partition(_SIGNALLED)[0])
    return "\n".join(line for line in lines if line not in _REMARKS and not _SUMMARY.match(line))


def exit_code(code: int, output: str) -> int:
    """The program's own code. For a signal the sanitizer exits with its bare number, and says so."""
    return -code if _SIGNALLED in output and 0 < code < 128 else code


def reported_count(output: str) -> int | None:
    """The count in the closing summary, or None if the sanitizer never got that far."""
    if summary := _SUMMARY.search(output):
        return int(summary[1])
    return 0 if "terminated before first instrumented API call" in output else None
