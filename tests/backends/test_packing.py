import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from vecmask.backends.packing import Packer, pack_flat_infos, unpack

SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = arrays.arrays(arrays.scalar_dtypes(), SHAPES)
VALUES = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
    ARRAYS,
    ARRAYS.map(np.transpose),
    st.lists(st.integers(0, 9).map(np.int64), max_size=2),
)


@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.booleans(),
)
@pytest.mark.slow
def test_any_array_in_an_info_arrives_as_it_was(array, transposed):
    array = array.T if transposed else array
    received = unpack(Packer().pack({"value": array}))["value"]
    np.testing.assert_array_equal(received, array)
    assert (received.dtype.kind, received.itemsize, received.flags.writeable) == (
        array.dtype.kind,
        array.itemsize,
        True,
    )


@given(st.lists(st.dictionaries(st.text(max_size=2) | st.just(np.int64(1)), VALUES, max_size=2), max_size=2))
@pytest.mark.slow
def test_infos_arrive_with_their_types_however_they_are_packed(infos):
    notes = [(index, info, None, None) for index, info in enumerate(infos)]
    received = unpack(pack_flat_infos(notes) or Packer().pack(notes))
    for (_, copy, _, _), info in zip(received, infos, strict=True):
        assert list(map(type, [*copy, *copy.values()])) == list(map(type, [*info, *info.values()]))
        np.testing.assert_equal(copy, info)
        assert all(np.shape(copy[key]) == np.shape(info[key]) for key in info)


def test_the_usual_info_needs_no_pickle_and_each_env_gets_arrays_of_its_own():
    shared = {"prob": 1.0, "cost": np.float32(2), "action_mask": np.ones(6, np.int8)}
    notes = unpack(pack_flat_infos([(index, dict(shared), None, None) for index in range(2)]))
    notes[0][1]["action_mask"][:] = 0
    np.testing.assert_equal(notes[1][1], shared)
    assert notes[1][1]["action_mask"].dtype == np.int8
