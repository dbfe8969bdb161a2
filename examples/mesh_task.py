"""A task of your own: a point-cloud autoencoder for meshes, with no distributed code.

Run it with: make STUDY=config/own_task.yaml
"""

import torch
from torch import Tensor, nn

from everyrank import Task


class Autoencoder(nn.Module):
    def __init__(self, points: int, width: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width))
        self.decode = nn.Sequential(nn.ReLU(), nn.Linear(width, points * 3))

    def forward(self, clouds: Tensor) -> Tensor:
        code = self.encode(clouds).amax(dim=1)
        return self.decode(code).view(clouds.shape)


class MeshTask(Task):
    @property
    def points(self) -> int:
        return self.settings.model.get("points", 64)

    def build_model(self) -> nn.Module:
        return Autoencoder(self.points, self.settings.model.get("width", 64))

    def make_batch(self, samples: list[dict], training: bool) -> Tensor:
        """Draw as many points from each mesh, from a random frame if it is animated."""
        clouds = []
        for sample in samples:
            vertices = torch.tensor(sample["vertices"])
            if vertices.ndim == 3:
                vertices = vertices[torch.randint(len(vertices), ())]
            cloud = vertices[torch.randint(len(vertices), (self.points,))]
            cloud = cloud - cloud.mean(dim=0)
            clouds.append(cloud / cloud.abs().max().clamp(min=1e-6))
        return torch.stack(clouds)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        """Chamfer distance, summed over the meshes of the batch."""
        distances = (model(batch)[:, :, None] - batch[:, None]).square().sum(dim=-1)
        return (distances.amin(dim=1).mean(dim=1) + distances.amin(dim=2).mean(dim=1)).sum()
