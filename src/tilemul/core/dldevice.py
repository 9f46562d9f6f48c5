"""Where a tensor lives."""

import re
from typing import Any, NamedTuple

_DEVICE_NAMES = {
    **{1: "cpu", 2: "cuda", 3: "cuda_host", 4: "opencl", 7: "vulkan", 8: "metal", 9: "vpi"},
    **{10: "rocm", 11: "rocm_host", 12: "external", 13: "cuda_managed", 14: "oneapi"},
    **{15: "webgpu", 16: "hexagon", 17: "maia", 18: "trainium"},
}


class DLDevice(NamedTuple):
    """Where a tensor lives, in DLPack's numbering: type 1 is the CPU and 2 is CUDA."""

    device_type: int
    device_id: int

    def __str__(self) -> str:
        name = _DEVICE_NAMES.get(self.device_type, f"device type {self.device_type}")
        return f"{name}:{self.device_id}"

    @property
    def is_host(self) -> bool:
        """Whether this is plain memory to the CPU, as CUDA's pinned memory also is."""
        return self.device_type in (1, 3)

    @property
    def is_cuda(self) -> bool:
        """Managed memory counts."""
        return self.device_type in (2, 13)

    @classmethod
    def named(cls, device: Any) -> "DLDevice":
        """From a pair, a `TensorCore`, or a name such as "cuda:0", as PyTorch's devices print."""
        place = getattr(device, "device", device)
        name = str(cls(*place) if isinstance(place, tuple) and len(place) == 2 else place)
        if not (found := re.fullmatch(r"cpu(:0)?|cuda(?::(\d{1,4}))?", name)):
            raise ValueError(f"device is {device!r}; use 'cpu', 'cuda' or one such as 'cuda:1'")
        return CPU if name.startswith("cpu") else cls(CUDA, int(found[2] or 0))


CPU = DLDevice(1, 0)
CUDA = 2  # its device type
LEGACY_STREAM = 1  # CUDA's default one, in DLPack and in the driver alike
