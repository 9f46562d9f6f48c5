"""Whole encoders from Hugging Face's hub, on padded traffic whose lengths keep changing.

Models are downloaded the first time. What the peers export and quantise is kept on disk.
"""

import random
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import platformdirs

from . import engines
from .cases import Array, near
from .libraries import import_openvino, import_torch, onnxruntime_session
from .race import Contenders, Prepared

_NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
}
_Batch = dict[str, Array]


def pretrained(name: str, kind: str, threads: int) -> Any:
    import transformers

    torch = import_torch()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads or torch.get_num_threads())
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


class Run(NamedTuple):
    group: str
    batch: int
    tokens: int = 0  # the most; none for pictures
    copies: int = 1  # batches, each of another length
    dtype: str = "float32"
    operations: int = 0

    def __str__(self) -> str:
        size = (
            f" x up to {self.tokens} tokens" if self.tokens else " picture" + "s" * (self.batch > 1)
        )
        return f"{self.group}: {self.batch}{size}"

    @property
    def tolerance(self) -> float:
        return 1e-4 if self.dtype == "float32" else 0.01

    def model(self, threads: int = 0) -> Any:
        return pretrained(_NAMES[self.group], "AutoModel", threads)

    def traffic(self, seed: int = 0) -> list[_Batch]:
        rng = np.random.default_rng(seed)
        if not self.tokens:
            return [{"pixel_values": _pictures(self.batch, rng)} for _ in range(self.copies)]
        text, batches = _text(self.group), []
        for longest in np.linspace(self.tokens, self.tokens / 2, self.copies, False, dtype=int):
            lengths = [longest, *rng.integers(longest // 2, longest, self.batch - 1)]
            ids = np.zeros((self.batch, longest), np.int64)
            for row, length in zip(ids, lengths, strict=True):
                start = rng.integers(len(text) - length)
                row[:length] = [text[0], *text[start : start + length - 2], text[-1]]
            batches.append({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)})
        return batches

    def serving(self, answer: Callable[[_Batch], Any]) -> Prepared:
        traffic = self.traffic()
        return lambda: [answer(batch) for batch in traffic], lambda results: results

    def in_torch(self, model: Any) -> Prepared:
        torch = import_torch()
        return self.serving(lambda x: model(**{k: torch.from_numpy(v) for k, v in x.items()})[0])

    def error(self, results: list[Any]) -> float:
        """Against PyTorch's float32. For int8, 1 less the mean cosine of the embeddings."""
        found, expected = self._embeddings(results), _expected(self._replace(dtype="float32"))
        if self.dtype == "float32":
            return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        return float(1 - ((found * expected).sum(1) / lengths).mean())

    def _embeddings(self, results: list[Any]) -> Array:
        """The mean over each text's tokens, or over each picture."""
        means = []
        for batch, result in zip(self.traffic(), map(np.asarray, results), strict=True):
            states = result.reshape(*result.shape[:2], -1).mT if result.ndim == 4 else result
            mask = batch.get("attention_mask", np.ones(states.shape[:2]))[..., None]
            means.append((states * mask).sum(1) / mask.sum(1))
        return np.concatenate(means)


@cache
def _text(group: str) -> list[int]:
    """Python's language reference, between the tokens that begin and end a text."""
    from transformers import AutoTokenizer

    text = " ".join(topics.values())[:200_000]
    return list(AutoTokenizer.from_pretrained(_NAMES[group])(text, verbose=False)["input_ids"])


def _pictures(count: int, rng: np.random.Generator) -> Array:
    """Parts of Matplotlib's sample photograph."""
    from matplotlib import cbook, image

    photograph = image.imread(cbook.get_sample_data("grace_hopper.jpg")) / 127.5 - 1  # type: ignore[arg-type]
    parts = [photograph[y::2, x::2][:224, :224] for y, x in rng.integers(0, 64, (count, 2))]
    return np.ascontiguousarray(np.stack(parts).transpose(0, 3, 1, 2), np.float32)


def kept(name: str, make: Callable[[Path], object]) -> Path:
    """A file that `make` writes the first time."""
    folder = platformdirs.user_cache_path("tilemul-bench", ensure_exists=True)
    if not (done := folder / f"{name}.done").exists():
        make(folder / name)
        done.touch()
    return folder / name


def _expected(run: Run) -> Array:
    def make(path: Path) -> None:
        np.save(path, run._embeddings(run.in_torch(run.model())[0]()))

    return np.asarray(np.load(kept(f"{'-'.join(map(str, run))}.npy", make)))


RUNS = [
    *(Run("minilm", 1, 30, 8), Run("minilm", 12, 85, 4), Run("minilm", 1, 512, 2)),
    *(Run("bert", 1, 30, 6), Run("bert", 8, 85, 2), Run("bert", 1, 512)),
    *(Run("vit", 1), Run("resnet", 1), Run("resnet", 8)),
]


def drawn(run: Run, rng: random.Random) -> Run:
    return run._replace(
        batch=near(run.batch, rng), tokens=run.tokens and min(512, near(run.tokens, rng))
    )


def accelerated(model: Any, dtype: str) -> Any:
    from ..torch import accelerate

    if dtype == "float32":  # on a CPU, this only permits Winograd's method
        return accelerate(model, precision="tf32", compile=True)
    # Rounding a ResNet's first, narrow layers would cost more accuracy than all the others.
    narrow = [name for name, x in model.named_modules() if getattr(x, "in_channels", 65) <= 64]
    return accelerate(model, {"": dtype, **dict.fromkeys(narrow)}, dtype, compile=True)


def tilemul(run: Run, threads: int) -> Prepared:
    return run.in_torch(accelerated(run.model(threads), run.dtype))


def from_onnx(run: Run, threads: int) -> Prepared:
    """As `accelerated`, from the file that the peers read."""
    import onnx

    graph = onnx.load(path := _exported(run)).graph
    narrow = {x.name for x in graph.initializer if len(x.dims) == 4 and x.dims[1] <= 64}
    formats = {"": run.dtype} | {x.name: None for x in graph.node if narrow.intersection(x.input)}
    options = (
        {"precision": "tf32"}
        if run.dtype == "float32"
        else {"weights": formats, "precision": run.dtype}
    )
    session = engines.tilemul_session(path, threads, **options)
    return run.serving(lambda batch: session.run(None, batch)[0])


def eager(run: Run, threads: int) -> Prepared:
    """In float32, whatever the others use."""
    return run.in_torch(run.model(threads))


def inductor(run: Run, threads: int) -> Prepared:
    """With frozen weights; against int8, in bfloat16."""
    torch, model = import_torch(), run.model(threads)
    torch.compiler.reset()
    compiled = torch.compile(model, dynamic=bool(run.tokens), options={"freezing": True})

    def forward(**batch: Any) -> Any:
        with torch.autocast("cpu", enabled=run.dtype != "float32"):
            return [compiled(**batch)[0].float()]

    return run.in_torch(forward)


def _exported(run: Run) -> Path:
    torch = import_torch()
    batch = {name: torch.from_numpy(x) for name, x in run._replace(batch=2).traffic()[0].items()}

    class Encoder(torch.nn.Sequential):  # type: ignore[misc, name-defined]
        def forward(self, *inputs: Any) -> Any:
            return self[0](**dict(zip(batch, inputs, strict=True)))[0]

    def make(path: Path) -> None:
        model, axes = run.model(), {0: "batch", 1: "tokens"} if run.tokens else {0: "batch"}
        if run.group != "resnet":  # the form that ONNX Runtime's optimiser knows
            model.set_attn_implementation("eager")
        names = {"input_names": list(batch), "dynamic_axes": dict.fromkeys(batch, axes)}
        torch.onnx.export(Encoder(model).eval(), (*batch.values(),), path, **names, dynamo=False)

    return kept(f"{run.group}.onnx", make)


def onnxruntime(run: Run, threads: int, fused: bool = False) -> Prepared:
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    path = _exported(run)
    if fused:
        kind = {"minilm": "bert", "bert": "bert", "vit": "vit"}[run.group]
        optimise = partial(optimize_model, str(path), kind, opt_level=0)
        path = kept(f"fused-{path.name}", lambda to: optimise().save_model_to_file(str(to)))
    if run.dtype != "float32":
        operators, extra = ["MatMul", "Attention"], {"DefaultTensorType": 1}
        quantise = partial(quantize_dynamic, path, per_channel=True, extra_options=extra)
        path = kept(f"int8-{path.name}", lambda to: quantise(to, operators))
    session = onnxruntime_session(path, threads)
    return run.serving(lambda batch: session.run(None, batch)[0])


def openvino(run: Run, threads: int, calibrated: bool = False) -> Prepared:
    """Against int8 it may use bfloat16, where the CPU has that."""
    library, path = import_openvino()[0], _exported(run)
    if calibrated:
        if run.dtype == "float32":
            raise NotImplementedError
        path = kept(f"int8-{run.group}.xml", partial(_calibrate, run, path))
    model, settings = library.Core().read_model(path), {"INFERENCE_NUM_THREADS": str(threads)}
    if run.dtype == "float32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    if not run.tokens:
        model.reshape([run.batch, 3, 224, 224])
    request = library.Core().compile_model(model, "CPU", settings).create_infer_request()
    return run.serving(lambda batch: request.infer(batch, share_inputs=True)[0])


def _calibrate(run: Run, source: Path, path: Path) -> None:
    import nncf

    warnings.simplefilter("ignore")
    library = import_openvino()[0]
    samples = run._replace(batch=1, tokens=run.tokens and 96, copies=24).traffic(seed=1)
    kind = None if run.group == "resnet" else nncf.ModelType.TRANSFORMER
    model = library.Core().read_model(source)
    library.save_model(nncf.quantize(model, nncf.Dataset(samples), model_type=kind), path, False)


CONTENDERS: Contenders = {
    **{"tilemul": tilemul, "tilemul-onnx": from_onnx, "torch": eager, "torch-compile": inductor},
    **{"onnxruntime": onnxruntime, "onnxruntime-fused": partial(onnxruntime, fused=True)},
    **{"openvino": openvino, "openvino-nncf": partial(openvino, calibrated=True)},
}
