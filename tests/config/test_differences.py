from collections import OrderedDict

import pytest

from vecmask.config.differences import differences, labels
from vecmask.config.references import Component, Ref


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ([{"gamma": 0.9, "n": 1e5}, {"gamma": 0.99, "n": 100_000}], ["gamma 0.9", "gamma 0.99"]),
        ([{"env_kwargs": {"size": 10}}, {}], ["env_kwargs.size 10", "env_kwargs.size default"]),
        ([{"env_kwargs": {}, "target_kl": None}, {}], ["", ""]),
        ([{"k": {"v": None}}, {"k": {"v": ""}}], ["k.v null", 'k.v ""']),
        ([{"cls": OrderedDict}, {"cls": "torch.nn.ReLU"}], ["cls OrderedDict", "cls ReLU"]),
        ([{"cls": "a.Net"}, {"cls": "b.Net"}], ["cls a.Net", "cls b.Net"]),
        ([{"file": "data/a.csv"}, {"file": "b.csv"}], ["file data/a.csv", "file b.csv"]),
        (
            [{"env_wrapper": [Component(Ref("pkg.Noisy"), {"scale": scale})]} for scale in (1, 2)],
            ["env_wrapper.Noisy.scale 1", "env_wrapper.Noisy.scale 2"],
        ),
        ([], []),
    ],
)
def test_a_label_has_just_what_differs(configs, expected):
    assert labels(configs) == expected


def test_long_values_are_cut_and_still_differ():
    configs = [{"distances": [0] * 50 + [middle] + [0] * 50} for middle in (1, 2)]
    first, second = labels(configs)
    assert first != second
    assert len(first) < 50
    assert differences(configs)[0]["distances"] == str(configs[0]["distances"])


def test_a_password_is_not_shown():
    assert "secret" not in str(differences([{"db": "postgresql://me:secret@host/a"}, {}]))


def test_a_function_or_an_object_is_labelled_by_its_name_and_the_start_of_its_hash():
    texts = (
        "<function f.<locals>.<lambda> #a65ab32b>",
        "<function decay #0123abcd>",
        "<__main__.Cb object #04036c78>",
    )
    assert labels([{"x": text} for text in texts]) == ["x lambda #a65a", "x decay #0123", "x Cb #0403"]
