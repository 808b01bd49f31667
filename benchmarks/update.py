"""Microseconds for one minibatch of PPO's update, beside its matrix products alone in NumPy's BLAS.

python -m benchmarks.update
"""

import timeit

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.learner import build
from benchmarks.report import print_table

CASES = ("CartPole-v1, masked", "Taxi-v4, masked", "net 256x256, minibatch 256")


def products(model):
    """y = x W', dW = dy' x and dx = dy W. A first layer has no dx, and a one-hot one no product."""
    triples, is_one_hot = [], not model.observation_space.shape
    for layer in (module for module in model.policy.modules() if isinstance(module, torch.nn.Linear)):
        w = layer.weight.detach().numpy()
        x, y = (np.ones((model.batch_size, size), np.float32) for size in w.shape[::-1])
        if w.shape[1] != model.policy.features_dim:
            triples.append((y, w, x.copy()))
        elif is_one_hot:
            continue
        triples += [(x, w.T.copy(), y.copy()), (y.T.copy(), x, w.copy())]
    with threadpool_limits(1):
        return min(timeit.repeat(lambda: [np.dot(*triple) for triple in triples], number=200)) / 200


def update(model, threads):
    model.update_threads = threads
    n_batches = model.n_epochs * model.n_steps * model.n_envs // model.batch_size
    return min(timeit.repeat(model.train, number=1, repeat=9)) / n_batches


if __name__ == "__main__":
    rows = []
    for case in CASES:
        model = build(case, "vecmask", "dummy", 1).learn(1)
        found = {"products alone": products(model), "one core": update(model, 1), "two": update(model, 2)}
        rows.append({"case": case} | {name: f"{seconds * 1e6:,.0f}" for name, seconds in found.items()})
    print_table(rows)
