import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vecmask import ConfigError
from vecmask.config import yaml_files
from vecmask.config.entries import find_entry
from vecmask.config.run_config import RunConfig

TEXT = """# réglages
base: &base
  n_timesteps: 1e6
  learning_rate: 3e-4
CartPole-v1:
  <<: *base
  n_steps: 1_024
  normalize_advantage: "False"
  policy:MlpPolicy
  target_kl: None
  env_kwargs: {noise: 1e-3}
"""
VALUES = {
    "n_timesteps": 1_000_000,
    "learning_rate": 0.0003,
    "n_steps": 1024,
    "normalize_advantage": False,
    "policy": "MlpPolicy",
    "target_kl": None,
    "env_kwargs": {"noise": 0.001},
}


def read(tmp_path, data):
    path = tmp_path / "mes réglages.yml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    entry = find_entry("ppo", ["CartPole-v1"], str(path))
    config = RunConfig(settings=entry.settings)
    if problems := entry.problems + config.invalid_settings:
        raise ConfigError(*problems)
    return config


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    config = read(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert config.hyperparams == VALUES
    assert type(config.n_timesteps) is int
    assert config.where("n_steps").endswith("mes réglages.yml:7")
    assert config.where("learning_rate").endswith(":4")


@pytest.mark.parametrize(
    ("lines", "line", "code", "cause"),
    [
        ("  gamma: 0.9\n  gamma: 0.8", 3, "given-twice", "gamma .*line 2"),
        ("  gamma: 0.9\nCartPole-v1:\n  gamma: 0.8", 3, "given-twice", "CartPole-v1"),
        ("\tgamma: 0.9", 2, "invalid-yaml", "tabs"),
        ("  gamma: 0,9", 2, "invalid-value", "comma"),
        ("  n_timesteps: 1,000,000", 2, "invalid-value", "comma"),
        ("  n_steps: 0128\n  n_envs: 010", 3, "ambiguous-value", "octal"),
        ("  n_timesteps: 1:30", 2, "ambiguous-value", "base 60"),
        ("  policy: \u201cMlpPolicy\u201d", 2, "invalid-value", "curly quote"),
        ("  gamma: 0.9\n  n_envs:\u00a04", 3, "invalid-yaml", "no-break"),
        ("  gamma: 0.9\nn_envs: 4", 3, "no-effect", "n_envs"),
        ("  policy_kwargs: {net_arch: [64\n  gamma: 1", 2, "invalid-yaml", "bracket"),
        ("  policy: 'MlpPolicy\n  gamma: 1", 2, "invalid-yaml", "the quote"),
        ("  gamma: 0.9\n---\nother: 1", 3, "invalid-yaml", "---"),
        ("  gamma: !!python/object/apply:os.getpid []", 2, "code-in-yaml", "os.getpid"),
        ("  gamma: !!float many", 2, "invalid-yaml", "many"),
        ("  env_kwargs: &a {x: *a}", 2, "invalid-yaml", "anchor"),
        ("  env_kwargs: " + "[" * 5000, 2, "too-large", "limit of 32"),
        ("  gamma: 1\n" + "#" * 300_000, None, "too-large", "256 KiB"),
        (
            "  a0: &a0 [1, 1]\n"
            + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            None,
            "too-large",
            "100,000",
        ),
        (
            "  a0: &a0 {x: 1}\n"
            + "".join(f"  a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(14)),
            None,
            "too-large",
            "100,000",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_with_its_line(tmp_path, lines, line, code, cause):
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, f"CartPole-v1:\n{lines}\n")
    problem = raised.value.problems[0]
    assert problem.code == code
    assert line is None or problem.where.endswith(f".yml:{line}")
    assert re.search(cause, f"{problem.what} {problem.fix}")


@given(st.text(":-[]{}&*!|>'\"%#, \n\t<a1e.", max_size=30))
def test_any_text_is_read_or_refused_with_its_place(tmp_path, text):
    try:
        read(tmp_path, f"CartPole-v1:\n  gamma: {text}")
    except ConfigError as error:
        problems = error.problems
    else:
        problems = ()
    assert all("réglages.yml" in problem.where for problem in problems)


words = st.text(st.characters(exclude_categories=["Cs"]), max_size=6) | st.sampled_from(
    ["1e3", "no", "~", "010"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(words, inner),
    max_leaves=8,
)


@given(values)
@pytest.mark.slow
def test_what_is_dumped_reads_back(tmp_path, value):
    path = tmp_path / "config.yml"
    path.write_text(yaml_files.dump({"key": [value]}), encoding="utf-8")
    assert yaml_files.plain(yaml_files.load_file(path)) == {"key": [value]}


@pytest.mark.slow
def test_a_dump_past_the_limits_is_still_a_config(tmp_path):
    """As a study's best.yml is."""
    entry = {"env_kwargs": {"distances": [[10] * 320] * 320}}
    assert read(tmp_path, yaml_files.dump({"CartPole-v1": entry})).hyperparams == entry
