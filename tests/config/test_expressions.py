import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vecmask.config.expressions import Unreadable, evaluate_text, read_pairs
from vecmask.config.references import Ref

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
literals = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=12,
)


@given(literals)
@pytest.mark.slow
def test_any_literal_reads_back_from_its_repr(value):
    assert evaluate_text(repr(value)) == value


@given(st.text("dict()[]{},:=*+-/.'\"01e9 nxa_", max_size=24))
def test_any_text_gives_a_value_or_a_reason(text):
    with suppress(Unreadable):
        assert repr(evaluate_text(text)) == repr(evaluate_text(f" {text} "))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "dict(net_arch=[64] * 2, activation_fn=nn.ReLU)",
            {"net_arch": [64, 64], "activation_fn": Ref("torch.nn.ReLU")},
        ),
        ("th.optim.AdamW", Ref("torch.optim.AdamW")),
        ("int(1e6) + 2**11", 1_002_048),
        ("np.log(0.5) * np.pi", math.log(0.5) * math.pi),
        ("my_pkg.nets.Extractor", Ref("my_pkg.nets.Extractor")),
    ],
)
def test_what_users_write_is_read(text, value):
    assert evaluate_text(text) == value


@pytest.mark.parametrize(
    "text",
    [
        "open({path!r}, 'w')",
        "__import__('os').mkdir({path!r})",
        "[open({path!r}, 'w') for _ in [1]]",
        "().__class__",
    ],
)
def test_no_code_is_run(text, tmp_path):
    with pytest.raises(Unreadable):
        evaluate_text(text.format(path=str(tmp_path / "made")))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    ["9**9**9", "[0] * 10**9", "[[0] * 9999] * 9999", "'a' * 10**9", "-" * 5000 + "1", "[" * 99 + "]" * 99],
)
def test_text_that_would_exhaust_the_machine_is_refused(text):
    with pytest.raises(Unreadable, match=r"limit|too large|too deeply|needs numbers"):
        evaluate_text(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("MlpPolicy", "MlpPolicy"),
        ("'MlpPolicy'", "MlpPolicy"),
        ("lin_3e-4", "lin_3e-4"),
        ("info:action_mask", "info:action_mask"),
        ("rl_zoo3.wrappers.FrameSkip", "rl_zoo3.wrappers.FrameSkip"),
        (r"C:\data\my prices.csv", r"C:\data\my prices.csv"),
        ("data/prices.csv", "data/prices.csv"),
        ("4x4", "4x4"),
        ("1#2", "1#2"),
        ("false", False),
        ("1_000", 1000),
        ("[1,episode]", [1, "episode"]),
    ],
)
def test_a_value_on_the_command_line_needs_no_quotes(text, value):
    assert read_pairs([f"key:{text}"], "-params") == ({"key": value}, [])


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["n_envs=4"], "not-key-value", "n_envs:4"),
        (["n_envs:"], "not-key-value", "space"),
        (["a:1", "a:2"], "given-twice", "1 and 2"),
        (["start:2024-11-15"], "unreadable-value", "date"),
        (["n:1,000"], "unreadable-value", "comma"),
        (["policy_kwargs:dict(net_arch=[64,"], "unreadable-value", "never closed"),
    ],
)
def test_an_ambiguous_word_names_its_cause(words, code, cause):
    (problem,) = read_pairs(words, "-params")[1]
    assert (problem.where, problem.code) == ("-params", code)
    assert cause in str(problem)
