import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from vecmask.masks.faults import InvalidMask
from vecmask.masks.formats import decode_flags, decode_indices, possible_formats
from vecmask.masks.layout import MaskLayout

rows_of_flags = st.lists(st.lists(st.booleans(), min_size=2, max_size=6), min_size=1, max_size=4)
containers = st.sampled_from([np.ndarray.tolist, np.copy, torch.from_numpy, lambda flags: flags[None]])


def layout_of(rows):
    sizes = [len(row) for row in rows]
    return MaskLayout(spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes))


@given(rows_of_flags, st.sampled_from([bool, np.int8, np.int64, np.float32, np.float64]), containers)
def test_flags_read_the_same_in_any_container_and_dtype(rows, dtype, container):
    flat = np.concatenate(rows)
    assert decode_flags(container(flat.astype(dtype)), layout_of(rows)) == flat.tobytes()


@given(rows_of_flags)
def test_one_row_for_each_dimension_reads_as_the_flat_mask(rows):
    assert decode_flags(tuple(map(np.array, rows)), layout_of(rows)) == np.concatenate(rows).tobytes()


@given(
    st.lists(st.booleans(), min_size=2, max_size=40),
    st.sampled_from([list, set, np.array, lambda x: x[::-1]]),
)
def test_legal_indices_give_their_flags(flags, container):
    assert decode_indices(container(np.flatnonzero(flags).tolist()), layout_of([flags])) == bytes(flags)


@given(st.lists(st.booleans(), min_size=2, max_size=6).filter(any))
def test_the_true_format_is_never_ruled_out(flags):
    layout = layout_of([flags])
    assert "flags" in possible_formats([int(flag) for flag in flags], layout)
    assert "indices" in possible_formats(np.flatnonzero(flags).tolist(), layout)


@given(rows_of_flags.filter(lambda rows: all(map(any, rows))), st.integers(0, 99))
def test_a_sampled_action_is_legal(rows, seed):
    layout, mask = layout_of(rows), np.concatenate(rows)
    action = layout.sample(mask, np.random.default_rng(seed))
    assert all(row[value] for row, value in zip(rows, np.ravel(action), strict=True))
    assert layout.allows(mask[None], action[None]).all()
    assert not layout.allows(~mask[None], action[None]).any()


@pytest.mark.parametrize(
    ("space", "value", "said"),
    [
        (spaces.Discrete(3), [1, 0], "expected 3 flags"),
        (spaces.Discrete(3), [0, 1, 2], "action_mask_format: indices"),
        (spaces.Discrete(3), [0.0, -np.inf, 0.0], "flags of 0 or 1"),
        (spaces.Discrete(3), None, "list, array or tensor"),
        (spaces.MultiDiscrete([3, 4]), np.ones((3, 4), bool), "action_mask_format: table"),
        (spaces.MultiDiscrete([3, 4]), np.ones(12, bool), "action_mask_format: table"),
        (spaces.MultiBinary(3), [True, False, True], "two for each bit"),
    ],
)
def test_a_misfit_says_what_was_expected(space, value, said):
    with pytest.raises(InvalidMask, match=said):
        decode_flags(value, MaskLayout(space))
