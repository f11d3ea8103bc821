"""Record what each case of a compile check has compiled, under the card that `stand_in.py` plays."""

import functools
import hashlib
import re
import struct
import subprocess
import tempfile
from collections.abc import Generator
from typing import Any

import pytest

from kernlane.model.results import CompiledKernel
from kernlane.testing.recorder import COMPILED
from kernlane.testing.stand_in import launched


class CompileOnly:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        launched.clear()
        try:
            yield
        finally:
            item.stash[COMPILED] = list(map(_describe, launched.values()))
        if not launched:
            pytest.fail("the case launched no Triton kernel, so it checked nothing", pytrace=False)


@functools.cache
def _describe(kernel: Any) -> CompiledKernel:
    metadata, names = kernel.metadata, kernel.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items() if value is not None}
    setting = constants | {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
    asm = kernel.asm
    registers, spilled_bytes = _amd_usage(asm["amdgcn"]) if "amdgcn" in asm else _nvidia_usage(asm["cubin"])
    return CompiledKernel(
        name=kernel.name,
        setting=", ".join(f"{name}={value}" for name, value in setting.items()),
        shared_bytes=metadata.shared,
        registers=registers,
        spilled_bytes=spilled_bytes,
        code=_code_digest(asm["hsaco"] if "amdgcn" in asm else asm["cubin"]),
    )


def _code_digest(elf: bytes) -> str:
    """Of the instructions and constants alone. The other sections hold the source's path and line numbers."""
    table, size, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    sections = [struct.unpack_from("<I20xQQ", elf, table + index * size) for index in range(count)]
    names, digest = sections[names_index][1], hashlib.sha256()
    for name, start, length in sections:
        if elf.startswith((b".text", b".nv.constant", b".rodata"), names + name):
            digest.update(elf[start : start + length])
    return digest.hexdigest()[:16]


def _nvidia_usage(cubin: bytes) -> tuple[int, int]:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", report)}
    return usage["REG"], usage["STACK"] + usage["LOCAL"]


def _amd_usage(assembly: str) -> tuple[int, int]:
    usage = {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)$", assembly, re.MULTILINE)}
    return usage["vgpr_count"], usage["private_segment_fixed_size"]
