"""Solve the shops of `examples/shop.py` with OR-Tools' CP-SAT, and write its schedules as solutions.

vecmask evaluate random --env examples.shop:Shop --n-episodes 20 --solutions instances.jsonl
python -m examples.cp_sat instances.jsonl cp_sat.jsonl --seconds 1
vecmask evaluate cp_sat.jsonl examples.shop.most_work --env examples.shop:Shop --n-episodes 20

The first file only names the instances. It needs `pip install ortools`.
"""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from ortools.sat.python import cp_model

from examples import shop


def played(env, rule, **arguments):
    """Return the actions of one episode, and its makespan."""
    obs, _ = env.reset(**arguments)
    actions = []
    is_over = False
    while not is_over:
        actions.append(int(rule(obs, env.action_masks())))
        obs, _, is_over, _, info = env.step(actions[-1])
    return actions, info["makespan"]


def improved(instance, schedule, makespan, seconds, n_workers):
    """Return each operation's machine and start. A rule's schedule is the hint, and so the worst result."""
    model = cp_model.CpModel()
    horizon = int(makespan)
    last_end = model.new_int_var(0, horizon, "makespan")
    model.add_hint(last_end, horizon)
    by_machine = defaultdict(list)
    operations = {}
    for job, count in enumerate(instance.n_operations):
        end = 0
        for operation in range(count):
            hinted_machine, hinted_start = schedule[job, operation].tolist()
            start = model.new_int_var(0, horizon, "")
            model.add_hint(start, hinted_start)
            model.add(start >= end)
            end = start
            is_chosen = {}
            for machine, length in zip(
                instance.machines[job, operation], instance.times[job, operation], strict=True
            ):
                if machine >= 0:
                    is_chosen[machine] = model.new_bool_var("")
                    model.add_hint(is_chosen[machine], bool(machine == hinted_machine))
                    interval = model.new_optional_fixed_size_interval_var(
                        start, length, is_chosen[machine], ""
                    )
                    by_machine[machine].append(interval)
                    end = end + int(length) * is_chosen[machine]
            model.add_exactly_one(is_chosen.values())
            operations[job, operation] = start, is_chosen
        model.add(last_end >= end)
    for intervals in by_machine.values():
        model.add_no_overlap(intervals)
    model.minimize(last_end)

    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = seconds
    solver.parameters.num_workers = n_workers
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return schedule
    better = schedule.copy()
    for place, (start, is_chosen) in operations.items():
        better[place] = (
            max(is_chosen, key=lambda machine: solver.value(is_chosen[machine])),
            solver.value(start),
        )
    return better


def following(env, schedule):
    """Return a rule that keeps to a schedule's order on each machine, and so ends no later.

    Where the mask allows none of the operations that are next in that order, none of those could start
    before some other has ended. That one then goes first, and delays nothing.
    """

    def rule(obs, mask):
        instance = env.shop
        legal = np.flatnonzero(mask)
        jobs, choices = np.divmod(legal, env.n_choices)
        machines = instance.machines[jobs, env.done[jobs], choices]
        is_waiting = np.arange(schedule.shape[1]) >= env.done[:, None]
        for action, job, machine in zip(legal, jobs, machines, strict=True):
            its_machine, start = schedule[job, env.done[job]]
            if (
                its_machine == machine
                and start == schedule[is_waiting & (schedule[..., 0] == machine), 1].min()
            ):
                return action
        starts = np.maximum(env.job_free[jobs], env.machine_free[machines])
        return legal[(starts + instance.times[jobs, env.done[jobs], choices]).argmin()]

    return rule


def solved(line, make, seconds, n_workers):
    """Return a line of the file for the instance that another line names."""
    began = time.process_time()
    instance = {key: line.get(key) for key in ("name", "env_kwargs", "seed", "options")}
    env = make(**instance["env_kwargs"] or {})
    arguments = {"seed": instance["seed"], "options": instance["options"]}
    rule = shop.most_work_earliest_end if env.n_choices > 1 else shop.most_operations
    _, makespan = played(env, rule, **arguments)
    schedule = improved(env.shop, env.schedule, makespan, seconds, n_workers)
    actions, makespan = played(env, following(env, schedule), **arguments)
    result = {"actions": actions, "reward": -makespan, "metrics": {"makespan": makespan}}
    return {"player": "CP-SAT", **instance, **result, "cpu_seconds": time.process_time() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("instances", type=Path, help="one player's solutions")
    parser.add_argument("output", type=Path)
    parser.add_argument("--flexible", action="store_true", help="the instances are of FlexibleShop")
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--workers", type=int, default=4, help="CP-SAT's strategies, each in a thread")
    args = parser.parse_args()
    make = shop.FlexibleShop if args.flexible else shop.Shop
    lines = map(json.loads, args.instances.read_text("utf-8").splitlines())
    with args.output.open("w", encoding="utf-8") as file:
        for line in lines:
            print(json.dumps(solved(line, make, args.seconds, args.workers)), file=file, flush=True)


if __name__ == "__main__":
    main()
