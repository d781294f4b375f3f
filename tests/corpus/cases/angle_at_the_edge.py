import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.delta = nn.Linear(6, 4)
        nn.init.zeros_(self.delta.weight)
        nn.init.zeros_(self.delta.bias)
        self.register_buffer("identity", torch.tensor([1.0, 0.0, 0.0, 0.0]))

    def forward(self, x):
        return F.normalize(self.identity + self.delta(x), dim=-1)


def geodesic(a, b):
    cosine = (a * b).sum(-1).abs()
    angle = 2 * torch.acos(cosine.clamp(-1.0, 1.0))
    return angle.mean()


model = Rotation()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    x = torch.randn(16, 6)
    moving = torch.rand(16, 1) < 0.8
    truth = F.normalize(model.identity + 0.3 * x[:, :4] * moving, dim=-1)
    loss = geodesic(model(x), truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
