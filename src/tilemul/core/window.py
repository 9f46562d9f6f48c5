"""A convolution's geometry: which elements of an image make one row of `a`."""

from typing import NamedTuple


class Axis(NamedTuple):
    """Output `o` and tap `t` meet at `o * stride + t * dilation - before`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int  # padding
    outputs: int

    @property
    def is_plain(self) -> bool:
        """Whether each output reads just the element at its own place."""
        return (
            self.taps == 1
            and not self.before
            and self.outputs == self.size
            and (self.stride == 1 or self.size == 1)
        )


class Window(NamedTuple):
    """A problem with a window has tensors of (image, run of channels, row, column, channel).

    All channels are one run, except in NCHW_VECT_C. K counts (tap across, tap down, channel of the
    group), and the filter is a (K, filters) matrix.
    """

    height: Axis
    width: Axis
    groups: int
    channels: int  # of the image, in one group
    filters: int  # in one group
    run: int  # of the image's channels
    zero_point: bool = False  # whether the expression's first input is the padding's value
