"""The commands and their options."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from .. import __version__

app = typer.Typer(
    help="The matrix unit of any machine: what it can do, and how near a product comes to that.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
Format = Literal["int8", "int4", "mxfp4", "float8_e4m3fn", "bfloat16", "float16"]
Group = Annotated[
    int | None,
    Option(
        min=1,
        help="How many weights along K share a scale. By default 32 for 4 bits, 128 for int8.",
    ),
]
Threads = Annotated[int | None, Option(min=1, max=1024, help="By default, one for each core.")]


def _size(name: str, meaning: str) -> object:
    return Argument(metavar=name, min=1, max=2**40, help=meaning, show_default=False)


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version or not context.invoked_subcommand:
        print(f"tilemul {__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def info(
    cards: Annotated[bool, Option("--cards", help="List the catalogue of GPUs instead.")] = False,
    measure: Annotated[
        bool, Option("--measure", help="Measure the CPU again, in place of the cached figures.")
    ] = False,
    json: Json = False,
) -> None:
    """Show this machine's devices, with their peaks and bandwidth."""
    from . import devices

    devices.info(cards, measure, json)


@app.command()
def explain(
    m: Annotated[int, _size("M", "Rows of a and of the result.")],
    k: Annotated[int, _size("K", "Columns of a, and rows of b.")],
    n: Annotated[int, _size("N", "Columns of b and of the result.")],
    dtype: Annotated[
        str, Option(help="The type of a and b, such as bfloat16 or int8.")
    ] = "float32",
    format: Annotated[Format | None, Option(help="b is packed in this format.")] = None,
    group: Group = None,
    packed: Annotated[bool, Option("--packed", help="b is packed as it is.")] = False,
    precision: Annotated[
        Literal["tf32", "bfloat16", "float8_e4m3fn", "int8"] | None,
        Option(help="What the operands may be rounded to."),
    ] = None,
    bias: Annotated[bool, Option("--bias", help="Add a bias.")] = False,
    activation: Annotated[str | None, Option(help="Such as relu, gelu or silu.")] = None,
    batch: Annotated[int, Option(min=1, max=2**40, help="How many such products.")] = 1,
    on: Annotated[
        str | None, Option(help='A GPU of this machine, such as cuda:0, or a card, such as "H100".')
    ] = None,
    threads: Threads = None,
    assembly: Annotated[bool, Option("--assembly", help="Print the generated code too.")] = False,
    json: Json = False,
) -> None:
    """Show a product's kernel, its time, and what would be faster.

    For example: tilemul explain 16 4096 4096 --format int4 --precision int8
    """
    from . import devices

    _use(threads)
    operands = devices.imagine((batch, m, k, n), dtype, format, group, packed, bias)
    devices.explain_product(*operands, on, precision, activation, assembly, json)


@app.command()
def bench(
    shapes: Annotated[
        list[str] | None,
        Argument(
            metavar="SHAPE",
            help="Your own products, each MxKxN or BATCHxMxKxN; or one model, FILE.onnx.",
            show_default=False,
        ),
    ] = None,
    suite: Annotated[
        str | None,
        Option(
            help="Any of matmul, weights, conv, winograd, search, index, attention, experts, "
            "einsum, chains, complex, gram, dask, corners, models, decoders, speech and limits; "
            "all of those, which takes two hours; or cuda and cuda8. By default, a few products."
        ),
    ] = None,
    types: Annotated[
        str | None,
        Option(
            "--types",
            "--dtype",
            help="Such as float32,int8. w8a8 and w4a8 are int8 and int4 weights. "
            "By default float32, or all that a suite has.",
        ),
    ] = None,
    classes: Annotated[str | None, Option(help="Only these classes of a suite's cases.")] = None,
    peers: Annotated[
        str | None, Option(help="Such as numpy,torch, or none. By default, all that are installed.")
    ] = None,
    layer: Annotated[
        bool, Option("--layer", help="Your shapes are layers: constant weights, a bias and GELU.")
    ] = False,
    turns: Annotated[int, Option(min=1, help="How often each contender is timed.")] = 3,
    draw: Annotated[
        int | None, Option(metavar="SEED", help="Move each size at random, by up to half.")
    ] = None,
    chart: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Draw a bar for each suite and type: its gain over the fastest peer. "
            "A .png, .svg or .pdf file.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the roofline to a .png, .svg or .pdf file.")
    ] = None,
    sizes: Annotated[
        str | None,
        Option(
            help="For a model's free axes, such as batch=8. "
            "By default, an input's first is 1 and its others are 128."
        ),
    ] = None,
    feed: Annotated[
        Path | None, Option(metavar="FILE", help="A model's inputs, as numpy.savez writes them.")
    ] = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Race tilemul against the libraries that are installed.

    For example: tilemul bench 128x768x3072 1x4096x4096 --types float32,w4a8 --plot roofline.png
    """
    from . import racing

    _use(threads)
    lists = _listed(suite), _listed(types), _listed(classes), _listed(peers)
    chosen = racing.Choice(shapes or [], layer, *lists, draw, _listed(sizes), feed)
    racing.bench(chosen, turns, plot, chart, json)


@app.command()
def pack(
    source: Annotated[
        Path,
        Argument(
            metavar="IN",
            help="A safetensors or GGUF file. For shards: any one, their index or their folder.",
        ),
    ],
    target: Annotated[
        Path,
        Argument(
            metavar="OUT",
            help="The safetensors file to write; or, for a model's folder, a new folder.",
        ),
    ],
    format: Annotated[Format, Option(help="What each layer's matrix becomes.")] = "int8",
    group: Group = None,
    skip: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN", help="Keep these as they are, such as '*embed*'. May be repeated."
        ),
    ] = None,
    include: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Pack these too, though their names are not a layer's. May be repeated.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Quantise a checkpoint, and report sizes and errors.

    For example: tilemul pack model.safetensors model-int4.safetensors --format int4
    """
    from ..files.checkpoints import Recipe
    from . import packing

    packing.pack(source, target, Recipe(format, group, skip or [], include or []), json)


def _listed(names: str | None) -> list[str]:
    return (names or "").replace(",", " ").split()


def _use(threads: int | None) -> None:

    if threads:
        from ..cpu.runtime import pool

        pool.set_num_threads(threads)


def main() -> None:
    """Whatever a user can cause ends in one line, and a status that is not 0."""
    try:
        # On Windows, a pattern for tensors' names would otherwise be matched against files.
        status = app(prog_name="tilemul", standalone_mode=False, windows_expand_args=False)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except typer.TyperException as error:
        status = _complain(error.format_message(), error.exit_code)
    except OSError as error:
        named = f"{str(error.filename)!r}: {error.strerror}"
        status = _complain(named if error.filename else str(error))
    except (ValueError, TypeError, ImportError, MemoryError, RuntimeError) as error:
        status = _complain(str(error) or type(error).__name__)
    sys.exit(status)


def _complain(message: str, status: int = 1) -> int:
    from ..report.text import plain

    print(f"tilemul: {plain(' '.join(message.split()))}", file=sys.stderr)
    return status
