"""How a process is told which cards are its own."""

from collections.abc import Sequence

from kernlane.model.hardware import Gpu


def card_variables(gpus: Sequence[Gpu], *, alone: bool = False) -> dict[str, str]:
    """By number where there is one, since test helpers parse the list.

    `alone` says that the process is in a container with no other card.
    """
    if alone and all(gpu.index is not None or gpu.is_slice for gpu in gpus):
        by_bus = sorted(gpus, key=lambda gpu: gpu.index or 0)
        names = [str(by_bus.index(gpu)) for gpu in gpus]
    else:
        names = [gpu.uuid if gpu.index is None else str(gpu.index) for gpu in gpus]
    # Left to itself, CUDA puts the fastest card first, while NVML goes by the bus.
    return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
