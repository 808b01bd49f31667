"""Train agents for games through the command line, and play them against reference opponents.

python -m benchmarks.games connect-four|hex|leduc|tag [--seeds 3] [--keep RUNS] [-- more flags for train.py]
python -m benchmarks.games search --keep RUNS
python -m benchmarks.games speed [--commit 3b39bf8]

The runs go side by side, each kept to one core. Runs that RUNS has already are not trained again.
Settings are chosen with `--instances 1`, and figures are reported with the default.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyspiel
from open_spiel.python import policy as policies
from open_spiel.python.algorithms import exploitability

import vecmask
from benchmarks.entries import spell
from benchmarks.report import ROOT, checked_out, output_of, print_table
from vecmask.backends.cores import take_share, usable_cores
from vecmask.envs.open_spiel import OpenSpielGame
from vecmask.play.verdicts import mean_of

JOBS = {
    "connect-four": "--algo ppo_mask --env classic/connect_four-v3",
    "hex": "--algo ppo_mask --env open_spiel/hex --env-kwargs board_size:7 -params policy:BoardPolicy",
    "leduc": "--algo ppo_mask --env open_spiel/leduc_poker",
    "tag": "--algo ppo --env mpe/simple_tag-v4",
}
OPPONENTS = {
    "connect-four": {"one_ahead": 400, "four_plies": 400, "mcts_100": 200, "mcts_1000": 100},
    "hex": {"two_plies": 200, "mcts_1000": 50},
}
"""With the games against each, for each seed."""
SEARCHED_GAMES = 30

MLP_AS_RELEASED = """\
default: {n_timesteps: 40_000, n_envs: 16, n_steps: 128, batch_size: 256, n_epochs: 4,
  policy_kwargs: "dict(net_arch=[128, 128], activation_fn=nn.ReLU)"}
"""


def trained(args, game, seed):
    logs = args.keep / game / str(seed)
    if not logs.exists():
        output_of("train.py", *JOBS[game].split(), "--seed", seed, "-f", logs, *args.more)
    return vecmask.Run(next(logs.glob("*/*")))


def evaluated(args, run, *flags):
    """The players of `vecmask evaluate`. Each seed meets instances of its own."""
    instances = 1000 * args.instances + run.record["seed"]
    players = json.loads(
        output_of("-m", "vecmask", "evaluate", run.path, *flags, "--seed", instances, "--json")
    )
    assert not any(player["illegal_actions"] for player in players["players"])
    return players["players"]


def against(args, run, opponent, n_games, *flags):
    flags = "--opponent", f"benchmarks.opponents.{opponent}", "--n-episodes", n_games, *flags
    return evaluated(args, run, *flags, "--n-envs", 1, "-params", "opening_moves:2")[0]


def row_of(game, runs):
    steps = np.mean([run.record["num_timesteps"] for run in runs])
    seconds = np.mean([run.record["seconds"] for run in runs])
    return {"game": game, "steps": f"{steps:,.0f}", "seconds on one core": f"{seconds:.0f}"}


def measure_board(args, runs, threads):
    scores = {
        opponent: [threads.submit(against, args, run, opponent, n_games) for run in runs]
        for opponent, n_games in OPPONENTS[args.what].items()
    }
    means = {opponent: [job.result()["mean_reward"] for job in jobs] for opponent, jobs in scores.items()}
    return [row_of(args.what, runs) | {opponent: spell(values, "+.2f") for opponent, values in means.items()}]


def measure_search(args, runs, threads):
    flags = SEARCHED_GAMES, "--search", "mcts:200"
    rows = []
    started = {
        opponent: [threads.submit(against, args, run, opponent, *flags) for run in runs]
        for opponent in ("mcts_100", "mcts_1000")
    }
    for opponent, jobs in started.items():
        players = [job.result() for job in jobs]
        episodes = [episode for player in players for episode in player["episodes"]]
        moves = np.mean([episode["length"] for episode in episodes])
        seconds = np.mean([player["seconds"] for player in players])
        rows.append(
            {
                "mcts:200 against": opponent,
                "score": spell([player["mean_reward"] for player in players], "+.2f"),
                "of all the games": str(mean_of([episode["reward"] for episode in episodes])),
                "CPU s for a move of each": f"{seconds / moves:.2f}",
            }
        )
    return rows


def exploitability_of(agent):
    """Exactly, by OpenSpiel's best response. It is 0 at a Nash equilibrium, and 2.37 for uniform play."""
    game, env = pyspiel.load_game("leduc_poker"), OpenSpielGame("leduc_poker")
    table = policies.TabularPolicy(game)
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        obs = env.observation_at(state, state.current_player())
        row[:] = agent.probabilities(obs, obs["action_mask"])
        row /= row.sum()
    return exploitability.exploitability(game, table)


def measure_leduc(args, runs, threads):
    values = [exploitability_of(run.load()) for run in runs]
    return [row_of("Leduc poker", runs) | {"exploitability": spell(values)}]


def measure_tag(args, runs, threads):
    results = list(threads.map(lambda run: evaluated(args, run, "random", "--n-episodes", 200), runs))
    rows = []
    for team in results[0][0]["by_team"]:
        returns = [[player["by_team"][team]["mean_reward"] for player in players] for players in results]
        leads = [
            ours["metrics"][team] - theirs["metrics"][team]
            for agent, random in results
            for ours, theirs in zip(agent["episodes"], random["episodes"], strict=True)
        ]
        trained_returns, random_returns = np.transpose(returns)
        row = {
            "trained": spell(trained_returns),
            "random": spell(random_returns),
            "lead": str(mean_of(leads)),
        }
        rows.append(row_of(f"simple_tag, {team}", runs) | row)
    return rows


def steps_a_second(tree, folder):
    """Of training alone, with `opponent: self` as each commit has it."""
    logs = tempfile.mkdtemp(dir=folder)
    flags = ["-conf", folder / "mlp.yml", "--eval-freq", "-1", "--seed", "0", "-f", logs]
    subprocess.run(
        [sys.executable, "train.py", *JOBS["connect-four"].split(), *flags],
        cwd=tree,
        capture_output=True,
        check=True,
    )
    record = json.loads(next(Path(logs).glob("*/*/run.json")).read_text())
    return record["num_timesteps"] / sum(record["time"][part] for part in ("env", "policy", "update"))


def measure_speed(args):
    (args.keep / "mlp.yml").write_text(MLP_AS_RELEASED)
    with checked_out(args.commit) as other:
        rounds = [[steps_a_second(tree, args.keep) for tree in (other, ROOT)] for _ in range(2)]
    theirs, ours = np.max(rounds, axis=0)
    return [{args.commit: f"{theirs:,.0f}", "now": f"{ours:,.0f}", "ratio": f"{ours / theirs:.1f}x"}]


def main():
    measures = {"connect-four": measure_board, "hex": measure_board, "search": measure_search}
    measures |= {"leduc": measure_leduc, "tag": measure_tag}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*measures, "speed"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--instances", type=int, default=0, help="which set of instances is played")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--commit", default="3b39bf8")
    parser.add_argument("more", nargs="*")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(usable_cores()) as threads:
        args.keep = (args.keep or Path(folder)).absolute()
        if args.what == "speed":
            print_table(measure_speed(args))
            return
        take_share(1)
        game = "connect-four" if args.what == "search" else args.what
        runs = list(threads.map(lambda seed: trained(args, game, seed), range(1, args.seeds + 1)))
        print_table(measures[args.what](args, runs, threads))


if __name__ == "__main__":
    main()
