"""What the manual of a release shows is still there. Additions pass; removals and changes fail."""

import json

import pytest

pytest.importorskip("envpool")
pytest.importorskip("pettingzoo")

from tests.compat import surface
from tests.compat.cases import FIXTURES, run_in

RELEASED = json.loads((FIXTURES / "public_api.json").read_text())

# The snapshot has more than the manual showed.
DOCUMENTED_MEMBERS = {"load", "evaluate"} | {
    f"{owner}.{name}" for owner, names in surface.MEMBERS.items() for name in names.split()
}
UNDOCUMENTED_KEYS = {
    "plan.env_kind",
    "plan.env_stacks_frames",
    "plan.obeys_reset_mask",
    "plan.observation_shapes",
    "plan.worker_per_env",
    "slots_per_env",
}
REMOVED_COLUMNS = {"iqm", "iqm_low", "iqm_high"}  # The changelog says so.
NEW_DEFAULTS = {"Agent.predict": ("deterministic=True", "deterministic=None")}  # Likewise.


def lost_words(old, new):
    lost = {name: set(words.split()) - set(new.get(name, "").split()) for name, words in old.items()}
    return {name: words for name, words in lost.items() if words or name not in new}


def takes_the_same_calls(old, new):
    if old is None or new is None:
        return old == new
    old, new = old.split(), new.split()
    by_position = next((at for at, word in enumerate(old) if word[0] == "*"), len(old))
    return (
        new[:by_position] == old[:by_position]
        and set(old) - {"*"} <= set(new)
        and ("*args" not in old or new[by_position] == "*args")
        and all("=" in word or word[0] == "*" for word in set(new) - set(old))
    )


@pytest.mark.parametrize(
    ("new", "passes"),
    [
        ("a b=1 d=0 * e=0 c=2 **", True),
        ("a b=1 c=2", True),
        ("a * b=1 c=2", False),
        ("a d=0 b=1 * c=2", False),
        ("a b=0 * c=2", False),
        ("a b=1 * c=3", False),
        ("a b=1 * c=2 d", False),
        ("a b=1", False),
        (None, False),
    ],
)
def test_only_an_addition_passes_for_the_same_signature(new, passes):
    assert takes_the_same_calls("a b=1 * c=2", new) == passes


def test_every_public_name_is_there_with_its_base_classes():
    assert lost_words(RELEASED["bases"], surface.bases()) == {}


def test_every_method_and_attribute_takes_the_calls_that_it_took():
    now = surface.python_names(run_in(FIXTURES / "normalize/finished"))
    expected = dict(RELEASED["python"])
    for name, (old, new) in NEW_DEFAULTS.items():
        expected[name] = expected[name].replace(old, new)
    changed = {
        name: (old, now.get(name, "gone"))
        for name, old in expected.items()
        if name in DOCUMENTED_MEMBERS and (name not in now or not takes_the_same_calls(old, now[name]))
    }
    assert changed == {}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_keeps_its_values_and_its_default(command):
    released = {name: [takes, default] for name, (*_, takes, default) in RELEASED["flags"][command].items()}
    now = surface.flags(command)
    assert {name: now.get(name) for name in released} == released


@pytest.mark.parametrize("algo", RELEASED["yaml"])
def test_every_key_of_an_entry_is_still_known(algo, tmp_path):
    for inside, keys in RELEASED["yaml"][algo].items():
        assert surface.known_keys(algo, [*keys.split(), "no_key"], tmp_path, inside) == keys.split()


@pytest.mark.slow
def test_what_is_printed_and_written_keeps_its_keys(tmp_path, capsys):
    released = {
        name: " ".join(set(keys.split()) - UNDOCUMENTED_KEYS - REMOVED_COLUMNS)
        for name, keys in RELEASED["keys"].items()
        if name != "a checkpoint's state"  # The fixtures that are resumed hold it to what it must be.
    }
    assert lost_words(released, surface.written_keys(tmp_path, capsys)) == {}
