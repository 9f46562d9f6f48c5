"""What a checkpoint's names and shapes tell of a matrix: whether a layer multiplies by it, and
which way round it lies."""

import re
from collections.abc import Collection, Mapping

# What PyTorch's, Flax's and Keras's layers call the matrix that they multiply by.
_WEIGHT = re.compile(r"(.*[./])?(weight|kernel(:0)?|\w+_proj_weight|weight_[ih][hr](_l\d\w*)?)")
# Words for what is added, looked up, or applied element by element.
_NO_PRODUCT = re.compile(
    r"(abs|rel)?pos(ition(s|al)?|emb[a-z]*|enc[a-z]*)?|w?pe|rel(ative)?|rope|rotary|(inv)?freqs?"
    r"|cos|sin|alibi|types?|segments?|tables?|codebooks?|centroids|cls|mask|latents|[a-z]*norm|ln"
    r"|[a-z]*(bias|biases|scales?)|zeros|gamma|beta|mean|var|conv|log|decay|lambda|lerp|first|faaaa"
)
_TABLE = re.compile(r"[a-z]*emb(d|eds?|eddings?)?|tokens?")
_OF_TOKENS = {"tok", "word", "words", "in", "input", "out", "output"}
_OF_A_STATE_SPACE = re.compile(r"(^|\.)([AD]|ssm_[ad])(\.weight)?$")


def multiplied(names: Collection[str]) -> set[str]:
    """Those that would be a layer's matrix. Where layers name their weights, any other name is a
    parameter that the model uses in its own way. A file without such names is a set of matrices."""
    weights = list(filter(_WEIGHT.fullmatch, names)) or names
    return {name for name in weights if not _has_another_use(name)}


def _has_another_use(name: str) -> bool:
    path = [x for x in re.split(r"[./]", name) if not (x.isdigit() or x in ("weight", "kernel"))]
    words = _words(path[-1] if path else "")
    if kind := set(filter(_TABLE.fullmatch, words)):
        # Only the table of tokens, which the output layer of many models multiplies by.
        if words - kind - _OF_TOKENS or any(word.startswith("pos") for word in kind):
            return True
        words = _words(" ".join(path))
    return any(map(_NO_PRODUCT.fullmatch, words)) or bool(_OF_A_STATE_SPACE.search(name))


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)}


class Orders:
    """Whether each matrix is (K, N), like GPT-2's and Flax's, or (N, K)."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes, self._shown = shapes, dict[str, bool]()
        for name, shape in shapes.items():
            bias = shapes.get(name.removesuffix("weight") + "bias")
            if name.endswith(".weight") and bias is not None and shape[1:] != shape[:1]:
                self._shown[name] = shape[1:] == bias

    def is_inputs_first(self, name: str) -> bool | None:
        """One whose bias does not show it goes with the others of its name. None where a guess
        could be wrong without a sign: a square matrix with no such others, among some (K, N)."""
        if re.search(r"(^|[./])kernel(:0)?$", name):
            return True
        if name in self._shown or not any(self._shown.values()):
            return self._shown.get(name, False)
        layer = _layer(name)
        orders = {order for other, order in self._shown.items() if _layer(other) == layer}
        if len(orders) == 1 and not layer.isdigit():
            return orders.pop()
        return None if len(set(self._shapes[name])) == 1 else False


def _layer(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]
