"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence
from typing import Any

from ..graph.compose import Windows
from ..graph.nodes import Shape, Size
from .rules import check


def for_each(axes: int, given: Sequence[int] | None, name: str, least: int) -> tuple[int, ...]:
    """An attribute, whose least value is also its default."""
    found = tuple(given or [least] * axes)
    is_sound = len(found) == axes and all(least <= x < 1 << 31 for x in found)
    check(is_sound, f"{name} needs {axes} numbers of at least {least}")
    return found


def shared_out(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """Padding before and after."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def windows(
    sides: Shape,
    kernel_shape: Any,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Windows:
    axes, counts, padding = len(sides), [], []
    check(axes, "the input has no axes of pixels")
    check(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad is unknown")
    taps, pads = for_each(axes, kernel_shape, "the kernel", 1), for_each(2 * axes, pads, "pads", 0)
    strides = for_each(axes, strides, "strides", 1)
    dilations = for_each(axes, dilations, "dilations", 1)
    for i, (size, stride) in enumerate(zip(sides, strides, strict=True)):
        span = (taps[i] - 1) * dilations[i] + 1
        before, after = (0, 0) if auto_pad == "VALID" else pads[i::axes]
        if auto_pad.startswith("SAME"):
            reach = (size - 1) // stride * stride + span
            before, after = shared_out(max(reach - size, 0), auto_pad)
        room = before + size + after - span
        count = (room + (stride - 1) * bool(ceil_mode)) // stride + 1
        if ceil_mode and (count - 1) * stride >= before + size:  # it would hold only padding
            count -= 1
        check(count > 0 and size > 0, "the input is smaller than a window")
        counts.append(count)
        padding.append((before, after))
    return Windows(tuple(counts), taps, strides, tuple(padding), dilations)
