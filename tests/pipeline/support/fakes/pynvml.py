"""NVML for the machine described in FAKE_MACHINE. A field that a card lacks is unsupported."""

import json
import os
from types import SimpleNamespace

MACHINE = json.loads(os.environ["FAKE_MACHINE"])
NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1
NVML_VOLATILE_ECC = 0


class NVMLError(Exception):
    pass


def _field(record, name):
    if record.get(name) is None:
        raise NVMLError("Not Supported")
    return record[name]


def nvmlInit():
    _field(MACHINE, "driver")


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return MACHINE["driver"]


def nvmlDeviceGetCount():
    return len(MACHINE["cards"])


def nvmlDeviceGetHandleByIndex(index):
    if MACHINE["cards"][index].get("forbidden"):
        raise NVMLError("Insufficient Permissions")
    return MACHINE["cards"][index] | {"uuid": f"GPU-{index}"}


def nvmlDeviceGetComputeMode(card):
    return _field(card, "compute_mode")


def nvmlDeviceGetMigMode(card):
    _field(card, "slices")
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(card):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(card, index):
    if index >= card["slices"]:
        raise NVMLError("Not Found")
    return {
        "name": f"{card['name']} MIG 1g.10gb",
        "uuid": f"MIG-{card['uuid'][4:]}{index}",
        "memory": 10 * 2**30,
    }


def nvmlDeviceGetName(card):
    return card["name"]


def nvmlDeviceGetUUID(card):
    return card["uuid"]


def nvmlDeviceGetCudaComputeCapability(card):
    return tuple(_field(card, "capability"))


def nvmlDeviceGetMemoryInfo(card):
    return SimpleNamespace(total=_field(card, "memory"), used=card.get("used", 0))


def nvmlDeviceGetCurrentClocksEventReasons(card):
    """It is too hot for as long as a file exists, and otherwise idle."""
    return 0x20 if os.path.exists(_field(card, "heat_file")) else 0x01  # noqa: PTH110


def nvmlDeviceGetComputeRunningProcesses(card):
    return _field(card, "processes")


def nvmlDeviceGetTotalEccErrors(card, error_type, counter_type):
    return _field(card, "ecc_errors")
