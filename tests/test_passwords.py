import json
import shlex

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vecmask
from tests.helpers import SMALL, command, record_of, run
from tests.toys import Dial
from tests.tuning.studies import conf
from vecmask.errors import one_line
from vecmask.redaction import is_secret, without_passwords

URL = "postgresql://u:my s3cret@localhost/x"
ENV = "tests.tuning.envs:connected"
SERVED = f"{__name__}:served"
TINY = {"n_envs": 1, "n_steps": 32, "batch_size": 32, "n_epochs": 1}

SECRET_KEYS = """
    password PASSWORD db_password PGPASSWORD passwd pwd passphrase db_pass token auth_token hf_token
    accessToken token2 secret client_secret secrets api_key apiKey APIKey apikey X-Api-Key api_keys
    API_KEY_PROD access_key aws_secret_access_key private_key Authorization auth credentials
    env_kwargs.password env_kwargs.credentials.user
""".split()
INNOCENT_KEYS = """
    n_tokens max_tokens tokens token_dim secret_number n_secrets pad_token eos_token cost_per_token key
    index_key mask_key password_length password_file tokenizer author allow_pass secretary env_kwargs.n_tokens
""".split()


class Served(gym.Wrapper):
    """Its metric has a secret's name, as a game's may."""

    def step(self, action):
        *step, info = super().step(action)
        return *step, info | {"token": 3}


def served(api_key, n_tokens=1, fails=None, **others):
    """Works only with the real key."""
    if "s3cret" not in api_key or fails == "at once":
        raise PermissionError(f"the server refuses {api_key}")
    env = Served(Dial(1))
    if fails == "later":
        steps = iter(range(300))

        def refuse_in_the_end(reward):
            if next(steps, None) is None:
                raise PermissionError(f"{api_key} has expired")
            return reward

        return gym.wrappers.TransformReward(env, refuse_in_the_end)
    return env


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("at pg://me:my s3cret word@h/db now", "at pg://me:***@h/db now"),
        ("pg://me:123 s3cret@h", "pg://me:***@h"),
        ("pg://me:s3 cr@et@h", "pg://me:***@h"),
        ("{'a': 'pg://h?password=my s3cret', 'b': 1}", "{'a': 'pg://h?password=***', 'b': 1}"),
        ("pg://h?sslpassword=s3'cret&user=me", "pg://h?sslpassword=***&user=me"),
        ("redis://h:6379 and pg://me:s3cret@h", "redis://h:6379 and pg://me:***@h"),
        ("mssql://h/db?PWD=s3cret", "mssql://h/db?PWD=***"),
        ("https://h/v1?token=s3cret&size=3", "https://h/v1?token=***&size=3"),
        ("https://h/v1?n_tokens=3&apiKey=s3,c(ret is down", "https://h/v1?n_tokens=3&apiKey=*** is down"),
        ("https://h/a?X-Amz-Signature=s3cret&b=1", "https://h/a?X-Amz-Signature=***&b=1"),
        ("kwargs ({'token': 1234, 'size': 3})", "kwargs ({'token': ***, 'size': 3})"),
        ("{'auth': ('me', 's3)cret'), 'size': 3}", "{'auth': ***, 'size': 3}"),
        (r'"{\"api_key\": \"s3 cret\"}"', r'"{\"api_key\": \"***\"}"'),
        ("Client(api_key=Key('s3cret'), size=3)", "Client(api_key=***, size=3)"),
        ("Client(size=3, password='s3&cret')", "Client(size=3, password=***')"),
        ("env_kwargs:{token:s3cret,size:3}", "env_kwargs:{token:***,size:3}"),
        ("Authorization: Bearer s3cret", "Authorization: ***"),
        ("guess_secret:Game", None),
        ("logs/guess_secret: is not a folder.", None),
        ("make(use_token=True, token=None, n_tokens=3)", None),
        ("if token == 3: token = board[0]", None),
        ("http://sim:8080/easy@v1", None),
        ("pg://me:***@h is down; ask a@b", None),
        ("pg://h?password=*** cannot be opened", None),
        ("http://h:80/docs is by a@b", None),
        ("http://[::1]:80 is by a@b", None),
    ],
)
def test_a_password_is_hidden_whole_and_nothing_else_is(text, hidden):
    assert without_passwords({"key": [text, 1]}) == {"key": [hidden or text, 1]}
    assert one_line(OSError(text)) == f"OSError: {hidden or text}"


def test_a_key_is_a_secrets_in_any_spelling_and_a_games_setting_is_not():
    assert [key for key in SECRET_KEYS if not is_secret(key)] == []
    assert [key for key in INNOCENT_KEYS if is_secret(key)] == []


def test_arguments_and_headers_in_lists_are_hidden_and_a_wrappers_arguments_are_not():
    data = {"args": ["--token", "abc", "--size", "3"], "headers": [("X-Api-Key", "abc")]}
    assert without_passwords(data) == {
        "args": ["--token", "***", "--size", "3"],
        "headers": [["X-Api-Key", "***"]],
    }
    innocent = {
        "env_wrapper": [{"games.AddToken": {"size": 3}}],
        "use_token": True,
        "pieces": ["token", "wall"],
    }
    assert without_passwords(innocent) == innocent


NOISE = st.text("ab1 '\"\\&,:=(){}[]#\n", max_size=6)
SECRETS = st.recursive(
    st.builds("{}s3cret{}".format, NOISE, NOISE),
    lambda inner: st.lists(inner, min_size=1, max_size=2) | st.fixed_dictionaries({"inner": inner}),
    max_leaves=3,
)


@given(st.sampled_from(SECRET_KEYS), SECRETS, st.sampled_from(INNOCENT_KEYS))
def test_any_secret_is_hidden_in_data_and_in_its_text_and_the_next_setting_stays(key, secret, innocent):
    data = {"outer": [{key: secret, innocent: 4711}]}
    assert without_passwords(data) == {"outer": [{key: "***", innocent: 4711}]}
    for text in (repr(data), json.dumps(data)):
        hidden = without_passwords(text)
        assert "s3cret" not in hidden
        assert "4711" in hidden
        assert without_passwords(hidden) == hidden


def files_with_the_password(folder):
    return {path.name for path in folder.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()}


@pytest.mark.slow
def test_only_the_files_that_make_the_env_again_keep_its_password(tmp_path, capsys, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    flags = [*conf(tmp_path, {}, ENV), "--json", "--track", "-tb", tmp_path / "tb"]
    tracked = run("train.py", flags, "--env-kwargs", [f"db:'{URL}'"])
    assert json.loads(tracked.stdout)["hyperparams"]["env_kwargs"] == {"db": "postgresql://u:***@localhost/x"}
    said = tracked.stdout + tracked.stderr
    said += command(capsys, "train", conf(tmp_path, {}, ENV, env_kwargs={"db": f"{URL}2"}))[1]
    outputs = "-o", tmp_path / "report.html", "--csv", tmp_path / "table.csv"
    said += command(capsys, "report", tmp_path / "logs", *outputs)[1]
    assert "u:***@localhost/x2" in (tmp_path / "table.csv").read_text()
    assert files_with_the_password(tmp_path) == {"tune.yml", "config.yml", "args.yml"}
    assert "s3cret" not in said


@pytest.mark.slow
def test_a_study_keeps_a_searched_password_only_where_trials_are_trained_from(tmp_path, capsys):
    ways = [{"db": URL}, {"db": URL, "fault": True}]
    flags = conf(tmp_path, {"env_kwargs": ways}, ENV, env_kwargs=ways[0])
    _, said = command(capsys, "train", flags, "-optimize --sampler random --seed 1 --n-trials 5")
    assert "nothing answers at postgresql://u:***@" in said
    assert "s3cret" not in said
    assert files_with_the_password(tmp_path) == {"tune.yml", "best.yml", "study.db"}


@pytest.mark.slow
def test_a_command_records_no_secret_and_its_run_still_plays(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    kwargs = [
        "api_key:s3cret one",
        "pin_password:90817263",
        "more:{'headers':{'Authorization':'s3cret2'}}",
        "n_tokens:7",
    ]
    which = f"--algo ppo_mask --env {SERVED} -f", tmp_path / "logs"
    flags = f"-n 64 --eval-freq 32 --json --track -params {SMALL} n_envs:1 metrics:token -tb", tmp_path / "tb"
    trained = run("train.py", *which, *flags, "--env-kwargs", kwargs)
    hidden = {
        "api_key": "***",
        "pin_password": "***",
        "more": {"headers": {"Authorization": "***"}},
        "n_tokens": 7,
    }
    assert json.loads(trained.stdout)["hyperparams"]["env_kwargs"] == hidden
    (recorded,) = tmp_path.rglob("command.txt")
    assert shlex.split(recorded.read_text())[-4:-2] == ["api_key:***", "pin_password:***"]
    assert SERVED in recorded.read_text()
    assert "s3cret" not in trained.stdout + trained.stderr
    assert files_with_the_password(tmp_path) == {"config.yml", "args.yml"}
    scored = run("-m vecmask evaluate", recorded.parents[1], "--n-episodes 2 --json")
    assert json.loads(scored.stdout)["players"][0]["metrics"] == {"token": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env-kwargs", "api_key:s3cret", "fails:at once"], "the server refuses ***"),
        (["--env-kwargs", "api_key:s3cret", "fails:later"], "*** has expired"),
        (
            ["--env-kwargs", "api_key=s3cret", "token:", "s3cret2", "a:dict(token=s3cret3)"],
            "Write api_key:***",
        ),
        (["--grid", "env_kwargs.api_key:[s3cret1,s3cret2]"], "Secrets are not compared"),
    ],
)
def test_a_refusal_or_a_failure_quotes_no_secret(words, message, tmp_path):
    flags = f"--algo ppo_mask --env {SERVED} -n 512 --eval-freq -1 --json -params {SMALL} n_envs:1 -f"
    failed = run("train.py", flags, tmp_path, words)
    assert message in failed.stderr
    assert "s3cret" not in failed.stdout + failed.stderr
    assert files_with_the_password(tmp_path) <= {"config.yml", "args.yml"}


@pytest.mark.slow
def test_a_rotated_key_is_the_same_experiment_also_for_a_record_that_has_the_old_one(tmp_path, capsys):
    def train(key, n_tokens=1, **flags):
        kwargs = {"api_key": key, "feed": f"https://feed.invalid/v1?token={key}", "n_tokens": n_tokens}
        return vecmask.train("ppo_mask", SERVED, env_kwargs=kwargs, params=TINY, log_folder=tmp_path, **flags)

    first = train("s3cret-1", seed=1, name="job", n_timesteps=32)
    record = first.path / "run.json"
    record.write_text(record.read_text().replace("***", "s3cret-1"))  # As it was once stored.
    train("s3cret-2", seed=2, name="job", n_timesteps=32)
    train("s3cret-3", seed=3, name="job", n_timesteps=32, n_tokens=2)
    outputs = [tmp_path / f"report.{kind}" for kind in ("html", "csv", "json")]
    for path in outputs:
        assert "s3cret" not in command(capsys, "report", tmp_path, "-o", path)[1] + path.read_text()
    groups = {row["group"]: row["runs"] for row in json.loads(outputs[-1].read_text())}
    assert groups == {"job, env_kwargs.n_tokens 1": 2, "job, env_kwargs.n_tokens 2": 1}
    extended = train("s3cret-4", seed=1, name="job", n_timesteps=64, resume=True)
    assert (extended.path, record_of(first)["num_timesteps"]) == (first.path, 64)
    assert files_with_the_password(tmp_path) == {"config.yml", "args.yml"}


@pytest.mark.slow
def test_a_study_goes_on_with_a_rotated_key_and_drops_one_that_it_had_stored(tmp_path):
    def tune(key):
        params = TINY | {"search": {"gamma": [0.9, 0.99], "others": "keep"}}
        flags = {"n_trials": 1, "study_name": "s", "no_optim_plots": True, "log_folder": tmp_path}
        return vecmask.tune(
            "ppo_mask", SERVED, params=params, n_timesteps=32, env_kwargs={"api_key": key}, **flags
        )

    study = tune("s3cret-1").optuna
    assert files_with_the_password(tmp_path) == {"best.yml"}
    study.set_user_attr("entry", study.user_attrs["entry"] | {"env_kwargs": {"api_key": "s3cret-1"}})
    study.set_user_attr("command", "train.py --env-kwargs api_key:s3cret-1")
    study = tune("s3cret-2").optuna
    assert len(study.trials) == 2
    assert "s3cret" not in str(study.user_attrs)
