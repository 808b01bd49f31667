import pytest

from tests.preflight.dry_runs import dry_run


@pytest.mark.parametrize(
    ("path", "exists"),
    [("gamma", True), ("ortho_init", True), ("gama", False), ("policy_kwargs.ortho", False)],
)
def test_a_setting_can_be_kept_only_if_it_exists(path, exists, tmp_path):
    (config := tmp_path / "my.yml").write_text(f"default:\n  n_timesteps: 64\n  search: {{{path}: keep}}\n")
    expected = {("--rollouts", "not-a-choice")}  # This problem spares the probe.
    if not exists:
        expected.add((f"{config}:3", "unknown-setting"))
    problems = dry_run("--rollouts none -conf", config)["problems"]
    assert sorted((problem["where"], problem["code"]) for problem in problems) == sorted(expected)
