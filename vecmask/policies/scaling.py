"""Running statistics inside a policy, for inputs that `VecNormalize` would scale slot by slot."""

import torch
from torch import Tensor, nn

from vecmask.kernels.set_arguments import CLIP


class RunningScale(nn.Module):
    """Standard scores over the last axis. It changes only in `update`, and so never within a rollout."""

    mean: Tensor
    scale: Tensor
    moments: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("moments", torch.zeros(3, width))  # The count, the mean and the variance.

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP)

    def update(self, rows: Tensor, columns: Tensor | slice = slice(None)) -> None:
        """Take in these columns of those rows that are finite."""
        rows = rows[rows.isfinite().all(1)][:, columns].cpu().double()
        if not rows.numel():
            return
        count, mean, variance = self.moments[:, columns].cpu().double()
        shift, share = rows.mean(0) - mean, len(rows) / (count + len(rows))
        variance = (1 - share) * (variance + share * shift**2) + share * rows.var(0, correction=0)
        mean = mean + share * shift
        self.moments[:, columns] = torch.stack([count + len(rows), mean, variance]).to(self.moments)
        self.mean[columns] = mean.to(self.mean)
        # What has never varied has taught the weights nothing, so it stays out when it does, at another size.
        varies = variance.sqrt() > 1e-6 * mean.abs() + 1e-12
        self.scale[columns] = torch.where(varies, variance.rsqrt(), 0).to(self.scale)
