import pytest
import torch

import vecmask
from tests.helpers import train
from tests.toys import Narrow

PPO = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
DQN = {"learning_starts": 4, "buffer_size": 16}
TORCH = {"policy_kwargs": {"activation_fn": torch.nn.Softplus}}


@pytest.mark.parametrize(
    ("cls", "policy", "kwargs"),
    [
        (vecmask.MaskableDQN, "MultiInputPolicy", DQN),
        (vecmask.MaskableDQN, "MultiInputPolicy", DQN | TORCH),
        (vecmask.MaskablePPO, "MultiInputPolicy", PPO),
        (vecmask.MaskablePPO, "MultiInputPolicy", PPO | TORCH),
        (vecmask.PPO, "MultiInputPolicy", PPO),
    ],
)
def test_a_narrow_dtype_trains_the_same_weights(cls, policy, kwargs):
    def weights(dtype):
        model = cls(policy, Narrow(dtype, cls is not vecmask.MaskableDQN), seed=0, **kwargs).learn(8)
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    expected = weights("int64")
    for dtype in ("uint8", "int8", "uint64"):
        assert torch.equal(weights(dtype), expected), dtype


def test_a_stock_algorithm_counts_a_narrow_space_rightly(tmp_path):
    outcome = train("--algo a2c --env tests.toys:Narrow -n 5 --eval-freq -1 -f", tmp_path)
    assert vecmask.load(outcome.folder.path).model.policy.action_net.out_features == 310
