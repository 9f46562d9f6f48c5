"""A GPU on the host: CUDA's driver and CuPy's arrays as tilemul uses them.

Launches are decoded from their parameter table. Triton's interpreter runs Triton's kernels, with
every access checked against the allocations. wmma kernels are compiled for the host, with a model
of the instructions, and run on a Python thread for each of CUDA's.
"""

import contextlib
import ctypes
import itertools
import os
import re
import sys
import threading
import types
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from cuda.bindings import driver as bindings
from triton.runtime import interpreter

from tilemul.cuda import compiler, discovery, driver, launching, lookup, proof
from tilemul.cuda.memory import heap
from tilemul.dispatch.call import forget_plans
from tilemul.jit import compiler as llvm

NARROW = {
    tl.bfloat16: ml_dtypes.bfloat16,
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e5: ml_dtypes.float8_e5m2,
}
allocations = {}  # each one's end, by its start


def allocated(size):
    """Full of a pattern that no result should show."""
    memory = np.full(size + 512, 0xFB, np.uint8)
    block = memory[-memory.ctypes.data % 256 :][:size]
    allocations[block.ctypes.data] = block.ctypes.data + size
    weakref.finalize(memory, allocations.pop, block.ctypes.data)
    return block


class ndarray:
    """As much of CuPy's array as tilemul uses, over a NumPy array."""

    __module__ = "cupy"

    def __init__(self, host, index=0):
        self.host, self.shape, self.strides, self.dtype = host, host.shape, host.strides, host.dtype
        self.data = types.SimpleNamespace(ptr=host.ctypes.data)
        self.device = types.SimpleNamespace(id=index)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return ndarray(self.host[index])

    def transpose(self, order):
        return ndarray(self.host.transpose(order), self.device.id)

    def reshape(self, *shape):
        host = self.host.reshape(*shape)
        return ndarray(host) if np.shares_memory(host, self.host) else put(host)

    def copy(self):
        return put(self.host.copy(), self.device.id)

    T = property(lambda self: ndarray(self.host.T))


def put(array, index=0):
    """With the same strides, and the same offset from a multiple of 256."""
    array = np.asarray(array)
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    shift = (low - (array if array.base is None else array.base).ctypes.data) % 16
    memory = allocated(high - low + shift)
    memory[shift:] = np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
    offset = array.ctypes.data - low + shift
    return ndarray(np.ndarray(array.shape, array.dtype, memory, offset, array.strides), index)


class Driver:
    """Work runs at once, but counts as in flight until it is waited for. What a real driver would
    refuse or get wrong goes in `faults`, since a finaliser swallows exceptions."""

    def __init__(self, card, multiprocessors):
        self.card, self.multiprocessors, self.capturing = card, multiprocessors, None
        self.contexts, self.memory, self.kernels, self.log, self.stream = [], {}, [], [], 0
        self.version, self.has_pools, self.handles = 13_000, True, itertools.count(1000)
        self.mode, self.faults = bindings.CUstreamCaptureMode(0), []
        self.in_flight = {}  # each launch's parameters, by its number
        self.follows = defaultdict(set)  # the launches that a stream or an event comes after

    def __getattr__(self, name):
        found = getattr(bindings, name)
        if name.startswith("CU"):
            return found

        def function(*arguments):
            needs_context = not name.startswith(("cuInit", "cuDevice", "cuDriver", "cuCtxPush"))
            self.check(self.contexts or not needs_context, f"{name} outside a context")
            if self.capturing is not None:
                is_unsafe = name.startswith(("cuMemAlloc", "cuMemFree", "cuStreamSynchronize"))
                is_relaxed = self.mode.name.endswith("RELAXED")
                spoils = name == "cuCtxSynchronize" or (is_unsafe and not is_relaxed)
                self.check(not spoils, f"{name} during a capture")
            self.log.append((name, *arguments))
            result = vars(Driver).get(name[2:], lambda *_: None)(self, *arguments)
            if type(result) is bindings.CUresult:
                return (result,)
            return (bindings.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return function

    def check(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    def DriverGetVersion(self):
        return self.version

    def ThreadExchangeStreamCaptureMode(self, mode):
        before, self.mode = self.mode, mode
        return before

    def DeviceGetAttribute(self, attribute, _):
        major, minor = self.card.capability
        return {
            **{"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor},
            **{"MULTIPROCESSOR_COUNT": self.multiprocessors, "CLOCK_RATE": 1_500_000},
            **{"MEMORY_CLOCK_RATE": 1_250_000, "GLOBAL_MEMORY_BUS_WIDTH": 4096},
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.card.shared_memory,
            "MEMORY_POOLS_SUPPORTED": self.has_pools,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def StreamIsCapturing(self, stream):
        return int(stream == self.capturing)

    def DeviceGetCount(self):
        return 2

    def DeviceGetName(self, *_):
        return f"NVIDIA {self.card.name}\0\0".encode()

    DeviceGetPCIBusId = DeviceGetName

    def DeviceGet(self, handle, *_):
        return handle

    DevicePrimaryCtxRetain = ModuleLoadData = ModuleGetFunction = DeviceGet

    def EventCreate(self, _):
        return next(self.handles)

    StreamCreate = EventCreate

    def EventRecord(self, event, stream):
        self.follows[event] = None if stream == self.capturing else set(self.follows[stream or 1])

    def StreamWaitEvent(self, stream, event, _):
        self.check(self.follows[event] is not None, f"stream {stream} joins a capture")
        self.follows[stream or 1] |= self.follows[event] or set()

    def StreamSynchronize(self, stream):
        for launch in self.follows.pop(stream or 1, ()):
            self.in_flight.pop(launch, None)

    def CtxSynchronize(self):
        self.in_flight.clear()

    def CtxPushCurrent(self, context):
        self.contexts.append(context)

    def CtxPopCurrent(self):
        self.contexts.pop()

    def MemAlloc(self, size, _stream=None):
        block = allocated(size)
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    def MemFree(self, address, stream=None):
        end = address + self.memory.pop(address).nbytes
        for launch in self.in_flight.keys() - self.follows[stream]:
            is_read = any(address <= value < end for value in self.in_flight[launch])
            self.check(not is_read, "memory is freed while a kernel may read it")

    MemAllocAsync, MemFreeAsync = MemAlloc, MemFree

    def MemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)

    MemcpyDtoH = MemcpyHtoD

    def MemsetD32Async(self, address, value, count, _):
        ctypes.memset(address, value, 4 * count)

    def compiled(self, kernel, *card):
        if os.environ.get("COMPILE_EMULATED_KERNELS"):  # which takes too long for every run
            compiler.compiled(kernel, *card)
        self.kernels.append(kernel)
        scratch, hidden = 256 * ("descriptor" in kernel.source), 2 * (kernel.family == "triton")
        return compiler.Compiled("", b"%d" % (len(self.kernels) - 1), (12, 8), 0, scratch, hidden)

    def LaunchKernel(self, function, grid, _y, _z, threads, _ty, _tz, _shared, stream, table, _):
        kernel = self.kernels[int(function)]
        places = (ctypes.c_size_t * len(kernel.parameters)).from_address(table)
        values = [
            (ctypes.c_int32 if x.type == "i32" else ctypes.c_int64).from_address(place).value
            for x, place in zip(kernel.parameters, places, strict=True)
        ]
        assert not any(
            x.divisible and v % 16 for x, v in zip(kernel.parameters, values, strict=True)
        )
        launch = next(self.handles)
        self.in_flight[launch] = values
        self.follows[stream or 1].add(launch)  # 0 and 1 both name the default stream
        (interpret if kernel.family == "triton" else run_wmma)(kernel, values, grid, threads)


def interpret(kernel, values, grid, _):
    def argument(parameter, value):
        type = tl.str_to_ty(parameter.type, None)
        stored = {"i32": np.int32, "i64": np.int64}.get(parameter.type, np.uint64)
        return tl.tensor(interpreter.TensorHandle(np.array([value], stored), type), type)

    function = interpreter.InterpretedFunction(compiler.as_function(kernel.source))
    with np.errstate(all="ignore"), contextlib.ExitStack() as stack:
        stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)  # for Triton's own functions
        function.run(*map(argument, kernel.parameters, values), grid=(grid,), warmup=False)


def mend_interpreter(patch):
    """It gets bfloat16 and float8 wrong, and checks no address."""
    builder = interpreter.InterpreterBuilder

    def values(x):
        return (
            x.data.view(NARROW[x.dtype.scalar]).astype("f") if x.dtype.scalar in NARROW else x.data
        )

    def cast(self, x, type, *_):
        stored = interpreter._get_np_dtype(type)
        converted = values(x).astype(NARROW.get(type.scalar, stored)).view(stored)
        return interpreter.TensorHandle(converted, type.scalar)

    def dot(self, a, b, sums, *_):
        a, b = (values(x).astype(sums.data.dtype) for x in (a, b))
        return interpreter.TensorHandle(a @ b + sums.data, sums.dtype.scalar)

    def checking(access, mask_at):
        def checked(self, pointers, *rest, **options):
            used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
            if used.size:
                first, last = int(used.min()), int(used.max())
                assert any(x <= first and last < end for x, end in list(allocations.items())), (
                    "out of bounds"
                )
            return access(self, pointers, *rest, **options)

        return checked

    def called(self, *arguments, **options):
        return interpreter.InterpretedFunction(self.fn).rewrite()(*arguments, **options)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)  # Triton 3.6 calls int() on an array, which NumPy 2.4 refuses
        scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    patch.setattr(builder, "cast_impl", cast)
    patch.setattr(builder, "create_fp_to_fp", cast)
    patch.setattr(builder, "create_dot", dot)
    patch.setattr(builder, "create_masked_load", checking(builder.create_masked_load, 0))
    patch.setattr(builder, "create_masked_store", checking(builder.create_masked_store, 1))
    patch.setattr(triton.JITFunction, "__call__", called)
    for name in ("sum", "max", "min"):  # which tensors have as methods, bound at import
        patch.setattr(tl.tensor, name, lambda *x, name=name, **y: getattr(tl, name)(*x, **y))


# A fragment of a or b is its address; a lane sums eight neighbouring elements of the 16 x 16.
MODEL = """
define {several} @load(ptr %p, i32 %pitch) {{
  %word = ptrtoint ptr %p to i64
  %pair = bitcast i64 %word to <2 x i32>
  %e0 = extractelement <2 x i32> %pair, i32 0
  %e1 = extractelement <2 x i32> %pair, i32 1
  %low = bitcast i32 %e0 to {register}
  %high = bitcast i32 %e1 to {register}
  %first = insertvalue {several} zeroinitializer, {register} %low, 0
  %both = insertvalue {several} %first, {register} %high, 1
  ret {several} %both
}}
define {sums} @mma({parameters}) {{
  %room = alloca {sums}
  {stores}
  %a_low = bitcast {register} %a0 to i32
  %a_high = bitcast {register} %a1 to i32
  %b_low = bitcast {register} %b0 to i32
  %b_high = bitcast {register} %b1 to i32
  call void inttoptr (i64 {multiply} to ptr)(
    i32 %a_low, i32 %a_high, i32 %b_low, i32 %b_high, ptr %room)
  %result = load {sums}, ptr %room
  ret {sums} %result
}}
define void @store(ptr %p, {sum_parameters}, i32 %pitch) {{
  %room = alloca {sums}
  {stores}
  call void inttoptr (i64 {keep} to ptr)(ptr %p, ptr %room, i32 %pitch)
  ret void
}}
"""


def run_wmma(kernel, values, grid, threads):
    kind = re.search(r"stride\.(f16|s8|u8)", kernel.source)[1]
    element, total = {"f16": ("e", "f"), "s8": ("i1", "i4"), "u8": ("u1", "i4")}[kind]
    place, barrier, word = (
        threading.local(),
        threading.Barrier(threads, timeout=60),
        ctypes.c_uint32,
    )

    def at(address, dtype, *shape):
        size = np.dtype(dtype).itemsize * np.prod(shape)
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)

    def fragment(low, high):
        if low == high == 0x40404040:
            return np.full((16, 16), 64, total)
        assert low % 32 == 0 or (kind != "f16" and low % 16 == 0)
        return at(low | high << 32, element, 16, 48)[:, :16].astype(total)

    @ctypes.CFUNCTYPE(None, word, word, word, word, ctypes.c_size_t)
    def multiply(*arguments):
        sums = fragment(*arguments[:2]) @ fragment(*arguments[2:4]).T
        at(arguments[4], total, 8)[:] += sums.reshape(32, 8)[place.thread % 32]

    @ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t, word)
    def keep(address, room, pitch):
        lane = place.thread % 32
        ctypes.memmove(address + 4 * (lane // 2 * pitch + lane % 2 * 8), room, 32)

    callbacks = {
        "read.ptx.sreg.tid.x": ctypes.CFUNCTYPE(word)(lambda: place.thread),
        "read.ptx.sreg.ctaid.x": ctypes.CFUNCTYPE(word)(lambda: place.block),
        "barrier.cta.sync.aligned.all": ctypes.CFUNCTYPE(word, word)(lambda _: barrier.wait()),
    }
    register, count, sum = ("<2 x half>", 8, "float") if kind == "f16" else ("i32", 2, "i32")
    sums, sum_parameters = (
        f"{{{', '.join([sum] * 8)}}}",
        ", ".join(f"{sum} %c{i}" for i in range(8)),
    )
    text = re.sub(r"declare .*nvvm.*|ptx_kernel| addrspace\(3\)(?= global)", "", kernel.source)
    text = text.replace("addrspacecast (ptr addrspace(3) @tiles to ptr)", "@tiles")
    text = re.sub(r"@llvm\.nvvm\.wmma\.m16n16k16\.(\w+)[\w.]*", r"@\1", text).replace(
        "x i8] undef", "x i8] zeroinitializer"
    )
    for name, callback in callbacks.items():
        text = text.replace(f"@llvm.nvvm.{name}", f"inttoptr (i64 {address_of(callback)} to ptr)")
    text += MODEL.format(
        **{"register": register, "several": f"{{{', '.join([register] * count)}}}", "sums": sums},
        parameters=", ".join(
            [*(f"{register} %{x}{i}" for x in "ab" for i in range(count)), sum_parameters]
        ),
        sum_parameters=sum_parameters,
        stores="\n".join(
            f"%s{i} = getelementptr {sum}, ptr %room, i32 {i}\nstore {sum} %c{i}, ptr %s{i}"
            for i in range(8)
        ),
        **{"multiply": address_of(multiply), "keep": address_of(keep)},
    )
    (address,) = llvm.load(text, (), lambda: text, "kernel")
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(values))(address)

    def run(thread):
        for place.block in range(grid):
            place.thread = thread
            function(*values)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, range(threads)))


def address_of(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


@contextlib.contextmanager
def emulating(patch, card, multiprocessors=2):
    """Few multiprocessors, so that small products get large tiles. Gives the driver."""
    fake = Driver(card, multiprocessors)
    cupy = types.SimpleNamespace(
        empty=lambda shape, dtype: ndarray(
            allocated(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
        ),
        ones=lambda shape, dtype: put(np.ones(shape, dtype)),
        broadcast_to=lambda x, shape: ndarray(np.broadcast_to(x.host, shape)),
        cuda=types.SimpleNamespace(
            Device=lambda _: contextlib.nullcontext(),
            get_current_stream=lambda _: types.SimpleNamespace(ptr=fake.stream),
        ),
    )
    patch.setitem(sys.modules, "cupy", cupy)
    patch.setattr(driver, "api", lambda: fake)
    patch.setattr(launching, "compiled", fake.compiled)
    mend_interpreter(patch)

    def forget():
        for cached in (discovery.gpu, driver.context, driver.function, heap, lookup.loaded):
            cached.cache_clear()
        proof.proved.clear()
        forget_plans()

    forget()
    yield fake
    forget()
    assert not fake.faults
