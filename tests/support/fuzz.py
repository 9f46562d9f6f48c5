"""Differential fuzzing against plain NumPy, with every tensor flush against a guard page.

    python tests/support/fuzz.py CASES [FIRST_SEED [ISA]]

A seed gives one case. Its types, layouts and epilogue come from one of a few hundred templates, so
cases share compiled kernels. Values are small whole numbers: results must then be exact. Each call
is made three times, to reach the fast path, with its small arguments changed in place in between.
"""

import mmap
import random
import sys
from functools import cache
from unittest import mock

import ml_dtypes  # noqa: F401  # which teaches NumPy the narrow floats' names
import numpy as np
from reference import attended, guard

import tilemul as tm
from tilemul.dispatch import metrics

TEMPLATES = 160
ARENA = 16 << 20
TYPES = [
    *[("float32", "float32")] * 4,
    *(
        (x, x)
        for x in ("float64", "float16", "bfloat16", "int8", "uint8", "int16", "int64", "complex64")
    ),
    *(("uint8", "int8"), ("int8", "uint8"), ("float32", "bfloat16"), ("float16", "int8")),
    *(
        ("float8_e4m3fn", "float32"),
        ("bool", "int8"),
        ("float32", "complex128"),
        ("int32", "uint8"),
    ),
]
ORDERS = ["C", "C", "C", "F", "padded", "stepped", "reversed", "permuted", "swapped"]
# Each way to give a number. The arrays can then be changed in place.
SCALARS = [
    lambda x, dtype: x,
    lambda x, dtype: np.dtype(dtype).type(x),
    lambda x, dtype: np.array(x, dtype),
    lambda x, dtype: np.array(x, np.result_type(type(x))),
]
EINSUMS = [
    "abcd,bedf->acef",
    "bqhd,bkhd->bhqk",
    "abc,cd->dba",
    "aab,bc->ca",
    "ab,cb->",
    "abc,bac->ba",
    "abc,dcb->ad",
    "abc,cab->b",
    "abcd,ab->dc",
    "abc,c->bac",
    "abcde,ebadc->",
]


@cache
def arena(_):
    memory = np.frombuffer(mmap.mmap(-1, ARENA + 2 * mmap.PAGESIZE), np.uint8)
    guard(memory, 0, ARENA + mmap.PAGESIZE)
    return memory[mmap.PAGESIZE : -mmap.PAGESIZE]


class Case:
    def __init__(self, seed, templates=TEMPLATES):
        self.kind, self.size = random.Random(seed % templates), random.Random(seed)
        self.values, self.fenced, self.small = np.random.default_rng(seed), [], []
        self.a_type, self.b_type = self.kind.choice(TYPES)

    def length(self, most=70):
        return self.size.choice(
            [1, 2, 3, 8, 16, 32, *(self.size.randint(0, most) for _ in range(9))]
        )

    def tensor(self, shape, dtype):
        """Full of NaN's bits between its elements, with its first or last byte beside a guard."""
        dtype, order = np.dtype(dtype), self.kind.choice(ORDERS)
        if order == "swapped" and dtype.isbuiltin == 1:
            dtype = dtype.newbyteorder()
        axes = list(range(len(shape)))
        step = dtype.itemsize * (1 + (order == "stepped"))
        strides = {}
        axes = axes[::-1] if order == "F" else axes[1:] + axes[:1] if order == "permuted" else axes
        for axis in reversed(axes):
            strides[axis] = step
            step *= max(1, shape[axis]) + 3 * (order == "padded" and axis == axes[-1])
        span = sum(max(0, n - 1) * strides[i] for i, n in enumerate(shape)) + dtype.itemsize
        memory = arena(len(self.fenced))
        memory = memory[-span:] if self.size.random() < 0.75 else memory[:span]
        assert len(memory) == span
        memory[:] = 255
        x = np.ndarray(shape, dtype, memory, 0, [strides[i] for i in range(len(shape))])
        x = np.flip(x)[...] if order == "reversed" and shape else x
        values = self.values.integers(0 if dtype.kind in "ub" else -2, 3, (2, *shape))
        x[...] = (
            values[0] + 1j * values[1]
            if dtype.kind == "c"
            else values[0] * (100 if dtype == "u1" else 1)
        )
        self.fenced.append((x, memory, memory.copy()))
        return x

    def run(self):
        operation = self.kind.choice(
            [self.matmul] * 4
            + [self.conv] * 3
            + [self.einsum, self.topk, self.attention, self.grouped]
        )
        tm.set_num_threads(self.size.choice([1, 2, 5]))
        operation()
        for x, memory, before in self.fenced:
            assert (memory == before).all(), f"memory beside or within {x.shape} changed"

    def scalar(self, value, dtype):
        given = self.kind.choice(SCALARS)(value, dtype)
        self.small += [given] if type(given) is np.ndarray else []
        return given

    def steps(self, shape, is_real, bias_shape):
        """The epilogue's options, and a function that applies them as they then are."""
        options, kind = {}, self.kind.choice(["float32", "float16", "int8"])
        if self.kind.random() < 0.3:
            options["scale"] = self.scalar(0.5, "float32")
        if self.kind.random() < 0.5:
            options["bias"] = self.tensor((bias_shape[0],) if bias_shape else (), kind)
            self.small.append(options["bias"])
        if self.kind.random() < 0.3:
            options["residual"] = self.tensor(shape, kind)
        if self.kind.random() < 0.3 and is_real:
            options["activation"] = "relu"
        if self.kind.random() < 0.2 and is_real:
            bound = self.scalar(-3, "int8")
            options["epilogue"] = lambda y: np.where(y < bound, 1, y)

        def apply(sums):
            sums = sums * exact(options.get("scale", 1))
            sums = sums + exact(options.get("bias", np.zeros(bias_shape))).reshape(bias_shape)
            sums = sums + exact(options.get("residual", 0))
            sums = np.maximum(sums, 0) if "activation" in options else sums
            return options["epilogue"](sums) if "epilogue" in options else sums

        return options, apply

    def turns(self):
        """Yields twice with the arguments as they were drawn, and once with others."""
        yield from range(2)
        for x in self.small:
            x += 1
        yield
        for x in self.small:
            x -= 1

    def check(self, call, sums, bias_shape, takes_store=False):
        """`sums` is a function, since zero points may change."""
        shape, is_real = sums().shape, sums().dtype.kind != "c"
        options, apply = self.steps(shape, is_real, bias_shape)
        dtype = (
            self.kind.choice(["float32", "float64", "float16", "int8"]) if is_real else "complex128"
        )
        if dtype == "int8":  # requantised
            options["out_zero_point"] = self.scalar(3, "int8")
        out = None if self.kind.random() < 0.5 else self.tensor(shape, dtype)
        options["out"], options["out_dtype"] = out, dtype
        if out is not None and takes_store and self.kind.random() < 0.3 and out.ndim > 1:
            spec = tm.OutputStoreSpec.view(0, 1, self.kind.choice([None, 2]))
            options["out"] = spec.wrap(np.moveaxis(out, (-2, -1), (0, 1)))
        # Bytes of 200 make sums that float32 steps round.
        tolerance = 1e-3 if "uint8" in (self.a_type, self.b_type) and dtype != "int8" else 0
        for _ in self.turns():
            before, result = np.copy(out), call(**options)
            if out is not None:
                result, out[...] = out.copy(), before
            expected = apply(sums())
            if dtype == "int8":
                expected = np.clip(np.rint(expected) + options["out_zero_point"], -128, 127)
            with np.errstate(over="ignore"):
                expected = exact(np.asarray(expected).astype(dtype))
            np.testing.assert_allclose(exact(result), expected, tolerance, 8e3 * tolerance)

    def weights(self, b, pack):
        """As they are or packed, and their values."""
        format = self.kind.choice(["plain"] * 3 + [None] * 2 + ["bfloat16", "codes"])
        if format == "plain" or (
            format and (b.dtype.kind != "f" or np.dtype(self.a_type).kind == "c")
        ):
            return b
        if format == "codes" and b.ndim == 2:
            return tm.Packed.from_codes(
                b.astype("i1"), self.kind.choice(["int4", "int8"]), 1.0, group=32
            )
        return pack(b, format if format == "bfloat16" else None)

    def zero_points(self, names):
        """The options, and their two values."""
        if not {self.a_type, self.b_type} <= {"int8", "uint8"} or self.kind.random() < 0.5:
            return {}, (0, 0)
        values = self.scalar(3, self.a_type), self.scalar(1, self.b_type)
        if self.kind.random() < 0.5:  # as packed weights' fast path has them
            return {names[0]: values[0]}, (values[0], 0)
        return dict(zip(names, values, strict=True)), values

    def matmul(self):
        sizes = [self.length() for _ in "mkn"]
        if self.size.random() < 0.2:
            sizes[self.size.randrange(3)] = self.size.randint(100, 2500)
        (m, k, n), batch = sizes, self.kind.choice([(), (), (2,), (2, 1)])
        shared = self.kind.random() < 0.7
        a = self.tensor((*batch, m, k), self.a_type)
        b = self.tensor((*batch * (not shared), k, n), self.b_type)
        right = self.weights(b, tm.pack) if b.ndim == 2 else b
        zeros, (a_zero, b_zero) = self.zero_points(["a_zero_point", "b_zero_point"])
        precision = self.kind.choice([None, "bfloat16"])
        self.check(
            lambda **x: tm.matmul(a, right, precision=precision, **zeros, **x),
            lambda: (exact(a) - a_zero) @ (exact(b) - b_zero),
            (n,),
            True,
        )

    def grouped(self):
        m, k, n = (
            self.size.choice([1, self.length(), self.length(700)]),
            self.length(),
            self.length(),
        )
        if self.size.random() < 0.2:
            m, k, n = min(m, 40), *self.size.sample([k, self.size.randint(100, 2500)], 2)
        count, shape = self.size.randint(1, 6), (m, *self.kind.choice([(), (1,), (3,)]))
        a = self.tensor((*shape[: self.kind.choice([1, 2])], k), self.a_type)
        b = self.tensor((count, k, n), self.b_type)
        which = self.tensor(shape, self.kind.choice(["int64", "int32", "uint8"]))
        drawn = self.values.integers(0, max(1, count - 1), shape)
        which[...] = drawn * (self.size.random() < 0.8)
        self.fenced[-1] = *self.fenced[-1][:2], self.fenced[-1][1].copy()
        self.small += [which] * (count > 1)
        right = self.weights(b, tm.pack)
        zeros, (a_zero, b_zero) = self.zero_points(["a_zero_point", "b_zero_point"])

        def sums():
            rows = (exact(a) - a_zero).reshape(*(*a.shape[:-1], 1)[: len(shape)], k)
            each = np.einsum("...k,ekn->...en", rows, exact(b) - b_zero, optimize=True)
            return np.take_along_axis(each, which.astype(int)[..., None, None], -2)[..., 0, :]

        self.check(lambda **x: tm.grouped_matmul(a, right, which, **zeros, **x), sums, (n,))

    def conv(self):
        layout, size = self.kind.choice(["NCHW", "NHWC", "NCHW_VECT_C"]), self.size
        groups, channels, filters = self.kind.choice(
            [(1, 0, 0)] * 3 + [(0, 1, 1)] * 2 + [(0, 2, 3), (2, 0, 0)]
        )
        groups, channels, filters = (
            x or size.choice([1, 3, 8, 13, 20]) for x in (groups, channels, filters)
        )
        if layout == "NCHW_VECT_C":
            groups, channels, filters = (
                (4 * groups, channels, filters)
                if groups > 2
                else (groups, 4 * channels, 4 * filters)
            )
        taps, stride, dilation = (
            [size.choice(x) for _ in "hw"]
            for x in ([1, 1, 2, 3, 3, 5], [1, 1, 1, 2, 3], [1, 1, 1, 2])
        )
        padding = [[size.choice([0, 0, 1, 2]) for _ in "01"] for _ in "hw"]
        sides = [
            max(1, (t - 1) * d + 1 - sum(p)) + size.randint(0, 12)
            for t, d, p in zip(taps, dilation, padding, strict=True)
        ]

        def stored(shape):
            images, count, *rest = shape
            return {"NCHW": shape, "NHWC": (images, *rest, count)}.get(
                layout, (images, count // 4, *rest, 4)
            )

        x = self.tensor(stored((size.randint(1, 2), groups * channels, *sides)), self.a_type)
        w = self.tensor((groups * filters, channels, *taps), self.b_type)
        zeros, (x_zero, w_zero) = self.zero_points(["x_zero_point", "w_zero_point"])
        right = self.weights(w, tm.pack_filter)
        image = (
            exact(x)
            if layout == "NCHW"
            else np.moveaxis(exact(x), -1, x.ndim - 3).reshape(len(x), -1, *sides)
        )
        spans = [(t - 1) * d + 1 for t, d in zip(taps, dilation, strict=True)]

        def sums():
            padded = np.pad(image - x_zero, [(0, 0), (0, 0), *padding])
            patches = np.lib.stride_tricks.sliding_window_view(
                padded.reshape(len(x), groups, channels, *padded.shape[2:]), spans, (3, 4)
            )
            patches = patches[:, :, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
            kernel = (exact(w) - w_zero).reshape(groups, filters, *w.shape[1:])
            y = np.einsum("ngcyxhw,gochw->ngoyx", patches, kernel, optimize=True)
            y = y.reshape(len(x), -1, *y.shape[3:])
            if layout == "NCHW_VECT_C":
                return np.moveaxis(y.reshape(len(x), -1, 4, *y.shape[2:]), 2, -1)
            return np.moveaxis(y, 1, -1) if layout == "NHWC" else y

        bias_shape = {"NCHW": (groups * filters, 1, 1), "NHWC": (groups * filters,)}.get(layout, ())
        options = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
            "layout": layout,
        }
        self.check(lambda **more: tm.conv2d(x, right, **options, **zeros, **more), sums, bias_shape)

    def einsum(self):
        subscripts = self.kind.choice(EINSUMS)
        sizes = {x: min(self.length(9), 16) for x in "abcdefhkq"}
        terms = subscripts.partition("->")[0].split(",")
        a, b = (
            self.tensor([sizes[x] for x in term], dtype)
            for term, dtype in zip(terms, (self.a_type, self.b_type), strict=True)
        )
        sums = np.einsum(subscripts, exact(a), exact(b), optimize=True)
        self.check(
            lambda **x: tm.einsum(subscripts, a, b, **x), lambda: np.asarray(sums), sums.shape[-1:]
        )

    def topk(self):
        if "complex" in self.a_type + self.b_type:
            return
        m, depth, n = self.length(30), self.length(), self.size.randint(1, 900)
        a = self.tensor((m, depth), self.a_type)
        b = self.tensor((depth, n), self.b_type)
        largest = self.kind.random() < 0.5
        (options, apply), right = self.steps((m, n), True, (n,)), self.weights(b, tm.pack)
        k = self.size.choice([1, self.size.randint(0, min(n, 20)), self.size.randint(0, n)])
        if is_l2 := self.kind.random() < 0.4:
            options.update(metric="l2", out_dtype="float64")
        if self.kind.random() < 0.3:
            options["where"] = self.tensor(self.kind.choice([(n,), (m, n)]), "bool")
        hidden = ~np.broadcast_to(options.get("where", True), (m, n))
        for _ in self.turns():
            with mock.patch.object(metrics, "_SIEVE_CYCLES", self.size.choice([np.inf, -np.inf])):
                values, indices = tm.topk(a, right, k, largest=largest, **options)
            x, y = exact(a), exact(b)
            scores = apply(((x[..., None] - y) ** 2).sum(1) if is_l2 else x @ y)
            order = np.lexsort((-scores if largest else scores, hidden))[:, :k]
            filled, best = (np.take_along_axis(z, order, -1) for z in (~hidden, scores))
            np.testing.assert_array_equal(indices, np.where(filled, order, -1))
            np.testing.assert_array_equal(values[filled], best[filled])

    def attention(self):
        kind, size = self.kind, self.size
        dtype = kind.choice(["float32", "float32", "float64", "bfloat16", "float16"])
        stored = kind.choice([dtype, dtype, "float16"])
        groups, group, m = (
            size.randint(1, 2),
            size.choice([1, 1, 2, 3]),
            size.choice([1, self.length(150)]),
        )
        n, depth, width = (
            size.choice([self.length(), self.length(300), self.length(1500)]),
            self.length(),
            self.length(),
        )
        q = self.tensor((2, groups * group, m, depth), dtype)
        k, v = (self.tensor((size.randint(1, 2), groups, n, x), stored) for x in (depth, width))
        options = {
            "scale": 0.25,
            "softcap": kind.choice([None, None, 3.0]),
            "causal": size.random() < 0.5,
        }
        options["window"] = (
            size.choice([None, size.randint(1, n + 9)]) if options["causal"] else None
        )
        if mask_type := kind.choice([None, "bool", "float32", "float64"]):
            shape = kind.choice([(n,), (2, 1, 1, n), (m, n), (groups * group, m, n), (m, 1)])
            options["mask"] = self.tensor(shape, mask_type)
            if mask_type != "bool":
                self.small.append(options["mask"])
        out = None if kind.random() < 0.5 else self.tensor((*q.shape[:-1], width), dtype)
        precision = kind.choice([None, None, "bfloat16"])
        is_rough = q.itemsize == 2 or (precision and dtype != "float64")
        for _ in self.turns():
            before, result = (
                np.copy(out),
                tm.attention(q, k, v, out=out, precision=precision, **options),
            )
            if out is not None:
                result, out[...] = out.copy(), before
            tolerance = 0.02 if is_rough else 1e-5 if dtype == "float32" else 1e-13
            np.testing.assert_allclose(exact(result), attended(q, k, v, **options), 0, tolerance)


def exact(x):
    return np.asarray(x).astype(complex if np.asarray(x).dtype.kind == "c" else float)


def fuzz(seeds, templates=TEMPLATES):
    for seed in seeds:
        try:
            Case(seed, templates).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


if __name__ == "__main__":
    import faulthandler

    from isas import runnable

    from tilemul.cpu import host
    from tilemul.cpu.runtime import kernels
    from tilemul.cpu.target import isa

    faulthandler.enable()
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    if sys.argv[3:]:
        (chosen,) = (runnable(x) for x in isa.ISAS if x.name == sys.argv[3])
        host.isa = lambda: chosen
    fuzz(range(first, first + count))
    print(f"{count} cases passed, on {kernels.address.cache_info().currsize} kernels")
