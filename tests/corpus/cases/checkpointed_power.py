import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)
torch.manual_seed(0)


class ToneMap(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(3, 1, 1))

    def forward(self, raw):
        linear = raw * self.gain.exp()
        curved = linear ** (1 / 2.2)
        return 2 * curved - 1


class Camera(nn.Module):
    def __init__(self):
        super().__init__()
        self.tone = ToneMap()
        self.refine = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, raw):
        image = checkpoint(self.tone, raw, use_reentrant=False)
        return checkpoint(self.refine, image, use_reentrant=False)


model = Camera()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    raw = torch.randint(0, 4096, (2, 3, 8, 8)) / 4095
    loss = F.l1_loss(model(raw), raw)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
