"""A short run of the fuzzer, and fuzzing of the metadata in weight files."""

import json
from pathlib import Path

from fuzz import fuzz
from hypothesis import given, settings
from hypothesis import strategies as st

import tilemul as tm

SAVED = Path(__file__).parent.parent / "data" / "version2.safetensors"


def test_a_short_run():
    fuzz(range(500), templates=40)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


leaves = (
    st.none()
    | st.booleans()
    | st.integers(-2, 70)
    | st.sampled_from([2**31, 2**63, 10**30, 1.5, "int4", "q6_k", "codes", "F32", "\x1b"])
)
values = (
    leaves
    | st.lists(leaves, max_size=5)
    | st.dictionaries(st.sampled_from(["shape", "version"]), leaves)
)


@settings(max_examples=400)
@given(st.data(), values)
def test_changed_metadata_is_refused_or_gives_weights_that_work(tmp_path, data, value):
    whole = SAVED.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    manifest = json.loads(header["__metadata__"]["tilemul"])
    holder = {"manifest": manifest, "header": header}
    part = data.draw(st.sampled_from(["manifest"] * 3 + ["header"]))
    *path, last = data.draw(st.sampled_from(list(places(holder[part], (part,)))))
    target = holder
    for key in path:
        target = target[key]
    target[last] = value
    if part == "manifest":
        header["__metadata__"]["tilemul"] = json.dumps(holder["manifest"])
    text = json.dumps(holder["header"]).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + whole[end:])
    try:
        loaded = tm.load(tmp_path / "file")
    except ValueError as error:
        message = str(error)
    else:
        assert all(x.unpack().shape == x.shape for x in loaded.values() if type(x) is tm.Packed)
        return
    assert message.isprintable()
    assert repr(str(tmp_path / "file")) in message
