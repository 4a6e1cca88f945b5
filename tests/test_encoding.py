"""State of any supported kind comes back with its types and its bits."""

import collections
import json
import pathlib
import struct

import jobs
import numpy as np
import pytest
import torch
from harness import checkpoints, config
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file

import tpuloop
from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.slices import raw

pytestmark = pytest.mark.core

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int64, torch.int16, torch.uint8, torch.uint16, torch.bool, torch.complex128),
]

numpy_dtypes = st.one_of(
    arrays.floating_dtypes(),
    arrays.integer_dtypes(),
    arrays.boolean_dtypes(),
    arrays.unicode_string_dtypes(),
    arrays.datetime64_dtypes(),
)
keys = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.tuples(st.integers())
)
leaves = st.one_of(
    keys,
    st.floats(allow_nan=False),
    st.just(float("nan")),
    st.integers(min_value=2**64),
    st.complex_numbers(allow_nan=False),
    st.sampled_from(
        [
            torch.Size([2, 3]),
            torch.float16,
            torch.device("cpu"),
            range(1, 9, 2),
            pathlib.Path("a/b"),
        ]
    ),
    arrays.arrays(numpy_dtypes, arrays.array_shapes(min_dims=0, min_side=0)),
    arrays.arrays(numpy_dtypes, 1).map(lambda array: array[0]),
    st.frozensets(keys),
    st.sets(keys),
    st.lists(keys).map(collections.Counter),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: collections.deque(items, maxlen=9)),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(collections.OrderedDict),
        st.dictionaries(keys, inner).map(lambda items: collections.defaultdict(list, items)),
    ),
    max_leaves=10,
)


def fingerprint(value):
    if isinstance(value, torch.Tensor):
        body = value.dtype, value.shape, bytes(raw(value.resolve_conj().contiguous()))
    elif isinstance(value, np.ndarray | np.generic):
        body = value.dtype, value.shape, value.tobytes()
    elif isinstance(value, dict):
        body = [fingerprint(pair) for pair in value.items()], getattr(value, "default_factory", 0)
    elif isinstance(value, list | tuple | collections.deque):
        body = [fingerprint(item) for item in value], getattr(value, "maxlen", 0)
    else:
        body = struct.pack("d", value) if type(value) is float else value
    return type(value), body


@settings(deadline=None, database=None, max_examples=300)
@given(trees)
def test_any_tree_survives_strict_json(value):
    stored = []
    tree = encode(value, "state", lambda _, tensor: stored.append(tensor) or len(stored) - 1)
    tree = json.loads(json.dumps(tree, allow_nan=False))
    back = Checkpoint.decode(tree, stored.__getitem__, stored.__getitem__)
    assert fingerprint(back) == fingerprint(value)


def test_tensors_of_every_dtype_and_shape_survive_a_checkpoint():
    values = torch.arange(24.0).view(2, 3, 4)
    views = [values, values.permute(2, 0, 1), values[0, 0, 1], values[:0], values[:, :1, 1]]
    state = {
        "tensors": [view.to(dtype) for dtype in DTYPES for view in views],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "numpy": np.random.RandomState(0).get_state(),
        "same path": {1: torch.ones(1), "1": torch.zeros(1), "\udc80": torch.ones(2)},
    }

    class Holds(jobs.Job):
        def setup(self):
            self.state.track("box", jobs.Box(state))

    Holds(config(train__steps=1)).fit()
    assert fingerprint(tpuloop.load("run")["box"]["value"]) == fingerprint(state)
    file = load_file(checkpoints()[0] / "rank-00000.safetensors")
    assert torch.equal(file["model/head.bias"], tpuloop.load("run")["model"]["head.bias"])


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [print, jobs.Box(), np.array([None]), torch.eye(2).to_sparse(), circular(), {torch.ones(1): 1}],
    ids=lambda value: type(value).__name__,
)
def test_what_would_need_a_pickle_is_refused_by_its_path(value):
    with pytest.raises(tpuloop.CheckpointError, match="cannot save state/inner"):
        encode({"inner": value}, "state", lambda path, _: path)
