"""Print a table of results and times on this machine's GPU. `./noxw -s engines` gets the sources."""

import argparse
import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch

from kernlane.testing.stopwatch import DeviceStopwatch

from .calls import CALLS, Call, Sizes
from .sources import import_kernels_from

SIZES = Sizes("cuda", torch.bfloat16, heads=32, head_size=128, prompts=(4096, 2500, 1500, 96), requests=64)
TITLES = {"vllm": "vLLM", "sglang": "SGLang"}


@torch.no_grad()
def table_row(call: Call) -> str:
    difference, stopwatch = call.compare(SIZES), DeviceStopwatch(rest=1, graph=True)
    times = [stopwatch.in_full(partial(function, **call.arguments(SIZES))) for function in call.functions()]
    ours, theirs = (median(t for sample in one.samples for t in sample.microseconds) for one in times)
    hosts = " | ".join(f"{one.host_microseconds:.0f}" for one in times)
    return (
        f"| {TITLES[call.engine]} | {call.label} | {difference:.0e} | {ours:.1f} | {theirs:.1f} "
        f"| {theirs / ours:.2f}× | {hosts} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("sources", type=Path, help="a folder that holds the unpacked wheels")
    sources = parser.parse_args().sources
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if missing := [engine for engine in TITLES if not (sources / engine).is_dir()]:
        parser.error(f"{sources} has no folder {missing[0]}")
    import_kernels_from(sources)
    print("| engine | call | difference | ours, µs | theirs, µs | speed-up | our host, µs | their host, µs |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for call in CALLS:
        print(table_row(call), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
