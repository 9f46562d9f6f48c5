"""The convolutions of ResNet-50, MobileNetV2 and Whisper's front end, each with bias and ReLU.

Every library has constant filters, and its faster layout of channels first and last. "int8" is
ONNX's QLinearConv: uint8 images and results, and a scale for each filter. Its weights have 7 bits,
as quantisers choose them where `vpmaddubsw` would saturate.
"""

import random
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..ops.conv import conv2d
from ..weights.pack import pack_filter
from .cases import Array, near
from .libraries import OnnxGraph, import_openvino, in_torch, openvino_request
from .race import Contenders, Prepared

_X_ZERO = 114


class Layer(NamedTuple):
    group: str
    side: int  # of the image; Whisper's has one row
    channels: int
    filters: int
    taps: int = 1
    stride: int = 1
    depthwise: bool = False
    batch: int = 1
    dtype: str = "float32"
    copies: int = 1

    def __str__(self) -> str:
        kind = f"{self.taps}{f'/{self.stride}' * (self.stride > 1)}{' depthwise' * self.depthwise}"
        return f"{self.batch} of {self.side}, {self.channels} to {self.filters}, {kind}"

    def both(self, across: int, flat: int = 1) -> list[int]:
        return [flat if self.group == "whisper" else across, across]

    @property
    def options(self) -> dict[str, Any]:
        groups = self.channels if self.depthwise else 1
        return {
            "stride": self.both(self.stride),
            "padding": self.both(self.taps // 2, 0),
            "groups": groups,
        }

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.batch, *self.both((self.side - 1) // self.stride + 1), self.filters

    @property
    def result_dtype(self) -> str:
        return "uint8" if self.dtype == "int8" else "float32"

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return self.filters, 1 if self.depthwise else self.channels, *self.both(self.taps)

    @property
    def operations(self) -> int:
        return 2 * int(np.prod([*self.result_shape, *self.filter_shape[1:]]))

    @property
    def tolerance(self) -> float:
        return {"int8": 0.02, "tf32": 3e-4}.get(self.dtype, 1e-5)

    def data(self) -> tuple[Array, Array, Array, Array]:
        """x in NHWC, w, each filter's scale, and the bias that follows it."""
        rng, shape = np.random.default_rng(0), (self.batch, *self.both(self.side), self.channels)
        k, bias = np.prod(self.filter_shape[1:]), rng.standard_normal(self.filters, np.float32)
        scale = (rng.uniform(0.5, 1, self.filters) / k**0.5).astype("f")
        if self.dtype != "int8":
            w = rng.standard_normal(self.filter_shape, np.float32) * scale.reshape(-1, 1, 1, 1)
            return rng.standard_normal(shape, np.float32), w, np.ones_like(scale), bias
        x = rng.integers(0, 256, shape, np.uint8)
        w = rng.integers(-63, 64, self.filter_shape, np.int8)
        return x, w, scale / 32, np.rint(bias * 900) * scale / 32

    def error(self, result: Array) -> float:
        """Relative and in norm, against float64, on some pixels of the last image."""
        (x, w, scale, bias), options = self.data(), self.options
        margins = [(0, 0), *((size, size) for size in options["padding"]), (0, 0)]
        image = np.pad(x[-1:].astype(float) - _X_ZERO * (self.dtype == "int8"), margins)[0]
        patches = np.lib.stride_tricks.sliding_window_view(image, w.shape[2:], (0, 1))
        patches = patches[:: options["stride"][0], :: options["stride"][1]][::5, ::7]
        sums = np.einsum("yxohw,oihw->yxo" if self.depthwise else "yxihw,oihw->yxo", patches, w)
        expected = np.clip(sums * scale + bias, 0, 255)
        found = result[-1, ::5, ::7] - (np.rint(expected) if self.dtype == "int8" else expected)
        return float(np.linalg.norm(found) / np.linalg.norm(expected))


def _resnet() -> list[tuple[Any, ...]]:
    layers: list[tuple[Any, ...]] = [(224, 3, 64, 7, 2), (56, 64, 64)]
    for side, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        if side < 56:
            layers += [(2 * side, 2 * width, width), (2 * side, width, width, 3, 2)]
            layers += [(2 * side, 2 * width, 4 * width, 1, 2)]
        layers += [(side, width, width, 3), (side, width, 4 * width), (side, 4 * width, width)]
    return layers


def _mobilenet() -> list[tuple[Any, ...]]:
    layers: list[tuple[Any, ...]] = [(224, 3, 32, 3, 2), (112, 32, 32, 3, 1, True), (112, 32, 16)]
    side, channels = 112, 16
    for filters, stride in ((24, 2), (32, 2), (64, 2), (96, 1), (160, 2), (320, 1)):
        wide = 6 * channels
        layers += [(side, channels, wide), (side, wide, wide, 3, stride, True)]
        side, channels = side // stride, filters
        layers += [(side, wide, filters)]
    return [*layers, (56, 144, 144, 3, 1, True), (28, 192, 192, 3, 1, True), (7, 320, 1280)]


_MODELS = {
    "resnet": _resnet(),
    "mobilenet": _mobilenet(),
    "whisper": [(3000, 80, 384, 3), (3000, 384, 384, 3, 2)],
}
LAYERS = [
    Layer(model, *layer)._replace(batch=batch)
    for batch in (1, 8)
    for model, layers in _MODELS.items()
    for layer in layers
]
THREE_BY_THREE = [x for x in LAYERS if (x.group, x.taps, x.stride) == ("resnet", 3, 1)]


def drawn(layer: Layer, rng: random.Random) -> Layer:
    channels = layer.channels if layer.channels == 3 else near(layer.channels, rng, 8)
    filters = channels if layer.depthwise else near(layer.filters, rng, 8)
    return layer._replace(side=near(layer.side, rng), channels=channels, filters=filters)


def tilemul(layer: Layer, threads: int) -> Prepared:
    x, w, scale, bias = layer.data()
    options = {name: tuple(x) if type(x) is list else x for name, x in layer.options.items()}
    if layer.dtype == "int8":  # saturation at 0 is the ReLU
        options |= {"scale": scale, "x_zero_point": _X_ZERO, "out_dtype": "uint8"}
    else:
        options |= {"activation": "relu", "precision": "tf32" if layer.dtype == "tf32" else None}
    return partial(conv2d, x, pack_filter(w), bias=bias, layout="NHWC", **options), np.asarray


def onednn(layer: Layer, threads: int) -> Prepared:
    """Through PyTorch, as `torch.compile` calls it for frozen weights."""
    torch, x, w, scale, bias = in_torch(layer, threads)
    x, (stride, padding, groups) = x.permute(0, 3, 1, 2), layer.options.values()
    if layer.dtype == "int8":
        geometry, zeros = (stride, padding, [1, 1], groups), torch.zeros(len(w), dtype=torch.int64)
        w = torch.ops.onednn.qconv_prepack(w, scale, 1.0, _X_ZERO, *geometry, list(x.shape))
        given: Any = x, 1.0, _X_ZERO, w, scale, zeros, bias, *geometry, 1.0, 0, None, "none", [], ""
        call = partial(torch.ops.onednn.qconv_pointwise.default, *given)
    else:
        geometry = padding, stride, [1, 1], groups
        w = torch.ops.mkldnn._reorder_convolution_weight(w, *geometry, list(x.shape))
        call = partial(
            torch.ops.mkldnn._convolution_pointwise.default, x, w, bias, *geometry, "relu", [], ""
        )
    return call, lambda y: y.permute(0, 2, 3, 1).numpy()


def onnxruntime(layer: Layer, threads: int, last: bool = True) -> Prepared:
    (x, w, scale, bias), graph = layer.data(), OnnxGraph()
    stride, padding, groups = layer.options.values()
    geometry = {"strides": stride, "pads": padding * 2, "group": groups}
    # Its optimiser cancels these transpositions against its own, where it can.
    image = graph.node("Transpose", "x", perm=[0, 3, 1, 2]) if last else "x"
    if layer.dtype == "int8":
        one, zero = np.float32(1), np.uint8(0)
        rest = (
            one,
            np.uint8(_X_ZERO),
            w,
            scale,
            np.int8(0),
            one,
            zero,
            np.rint(bias / scale).astype("i"),
        )
        y = graph.node(
            "QLinearConv", image, *(graph.constant(np.asarray(x)) for x in rest), **geometry
        )
    else:
        y = graph.node(
            "Relu", graph.node("Conv", image, graph.constant(w), graph.constant(bias), **geometry)
        )
    if last:
        return graph.prepared(
            {"x": x}, [graph.node("Transpose", y, perm=[0, 2, 3, 1])], layer, threads
        )
    call, seen = graph.prepared(
        {"x": x.transpose(0, 3, 1, 2).copy()}, [y], _ChannelsFirst(layer), threads
    )
    return call, lambda y: seen(y).transpose(0, 2, 3, 1)


class _ChannelsFirst:
    def __init__(self, layer: Layer) -> None:
        images, *sides, filters = layer.result_shape
        self.result_shape, self.result_dtype = (images, filters, *sides), layer.result_dtype


def openvino(layer: Layer, threads: int, last: bool = True) -> Prepared:
    (x, w, scale, bias), (_, op) = layer.data(), import_openvino()
    x, (stride, padding, _) = x if last else x.transpose(0, 3, 1, 2).copy(), layer.options.values()
    given = op.parameter(x.shape, x.dtype)
    image, filters = op.transpose(given, [0, 3, 1, 2]) if last else given, op.constant(w)
    if layer.dtype == "int8":
        image = op.subtract(
            op.convert(image, "f32"), op.convert(op.constant(np.uint8(_X_ZERO)), "f32")
        )
        filters = op.multiply(op.convert(filters, "f32"), scale.reshape(-1, 1, 1, 1))
        image = op.multiply(image, np.float32(1 + 2**-20))  # which marks it as quantised
    if layer.depthwise:
        filters = op.reshape(filters, [len(w), 1, *w.shape[1:]], False)
    convolve = op.group_convolution if layer.depthwise else op.convolution
    y = op.relu(
        op.add(
            convolve(image, filters, stride, padding, padding, [1, 1]), bias.reshape(1, -1, 1, 1)
        )
    )
    if layer.dtype == "int8":
        y = op.convert(op.fake_quantize(y, *np.array([0, 255, 0, 255], "f"), 256), "u8")
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    call, seen = openvino_request(
        [op.transpose(y, [0, 2, 3, 1]) if last else y], [given], [x], layer, settings
    )
    return call, seen if last else lambda y: seen(y).transpose(0, 2, 3, 1)


CONTENDERS: Contenders = {
    **{set_up.__name__: set_up for set_up in (tilemul, onednn, onnxruntime, openvino)},
    **{
        f"{set_up.__name__}-nchw": partial(set_up, last=False) for set_up in (onnxruntime, openvino)
    },
}
