"""Finding the GPUs, through NVIDIA's own bindings."""

from dataclasses import replace
from functools import cache, partial

from ..core import devices
from ..core.devices import TensorCore
from ..core.dldevice import CUDA, DLDevice
from . import driver


def gpus() -> list[TensorCore]:
    """In CUDA's order. Without the `cuda` extra or a driver, there are none."""
    return [gpu(index) for index in range(driver.count())]


@cache
def gpu(index: int) -> TensorCore:
    handle, attribute = driver.call("cuDeviceGet", index), partial(driver.attribute, index)

    def text(function: str) -> str:
        return str(driver.call(function, 256, handle).partition(b"\0")[0].decode())

    core = devices.gpu(
        text("cuDeviceGetName"),
        (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("CLOCK_RATE") / 1e3,
        2e-6 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
    )
    return replace(
        core,
        core_id=index + 1,
        device=DLDevice(CUDA, index),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        busy=partial(_busy, text("cuDeviceGetPCIBusId")),
    )


def _busy(bus_id: str) -> float:
    """By its place on the bus, since NVML numbers the cards in its own order."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        return float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
    except pynvml.NVMLError:  # a partition of a card has no figure of its own
        return 0.0
