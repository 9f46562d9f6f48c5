"""MiniLM's feed-forward blocks through tilemul, on the model's own activations, beside PyTorch."""

import timeit

import torch
from transformers import AutoModel, AutoTokenizer

import tilemul as tm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How fast can two cores multiply a pair of matrices?",
    "The ferry was late, so we ate our sandwiches on the quay and counted gulls.",
    "Most of a small transformer's time goes to its linear layers.",
    "Prune apple trees in late winter, before the buds begin to swell.",
    "A cache line holds sixteen single-precision numbers.",
    "She tuned the old piano by ear, one string at a time, until the evening.",
    "Please send the signed contract back by Thursday.",
    "The river rises every spring when the snow melts in the hills.",
]

torch.set_grad_enabled(False)
tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()
blocks = [(layer.intermediate.dense, layer.output.dense) for layer in model.encoder.layer]


def activations(sentences):
    """What each block receives when the model embeds these sentences."""
    seen = []
    hooks = [up.register_forward_pre_hook(lambda _, x: seen.append(x[0])) for up, _ in blocks]
    model(**tokenizer(sentences, padding=True, return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    return seen


def with_torch(inputs):
    pairs = zip(inputs, blocks, strict=True)
    return [down(torch.nn.functional.gelu(up(x))) + x for x, (up, down) in pairs]


def with_tilemul(inputs, packed):
    results = []
    for x, (up, down), (up_weights, down_weights) in zip(inputs, blocks, packed, strict=True):
        hidden = tm.matmul(x, up_weights, bias=up.bias, activation="gelu")
        results.append(tm.matmul(hidden, down_weights, bias=down.bias, residual=x))
    return results


def milliseconds(*functions):
    """The best of interleaved runs, since a machine's speed drifts."""
    runs = [[timeit.timeit(function, number=3) / 3 for function in functions] for _ in range(15)]
    return [1e3 * min(times) for times in zip(*runs, strict=True)]


print(f"The six feed-forward blocks of {MODEL}; the error is the worst block's, against PyTorch")
print(f"{'tokens':>6}  {'weights':8}  {'error':>7}  {'PyTorch':>9}  {'tilemul':>9}  speed-up")
for format in (None, "float16"):
    packed = [[tm.pack(linear.weight.T, format) for linear in block] for block in blocks]
    for sentences in (SENTENCES[:1], SENTENCES):
        inputs = activations(sentences)
        pairs = zip(with_tilemul(inputs, packed), with_torch(inputs), strict=True)
        error = max((ours - theirs).norm() / theirs.norm() for ours, theirs in pairs)
        theirs, ours = milliseconds(
            lambda x=inputs: with_torch(x), lambda x=inputs, w=packed: with_tilemul(x, w)
        )
        print(
            f"{inputs[0].shape[:2].numel():6}  {format or 'float32':8}  {error:7.1e}  "
            f"{theirs:6.2f} ms  {ours:6.2f} ms  {theirs / ours:7.2f}x"
        )
