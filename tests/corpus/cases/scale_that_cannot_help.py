import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class StatisticsPool(nn.Module):
    def forward(self, h):
        h = h.float()
        mean = h.mean(1)
        variance = (h - mean[:, None]).square().mean(1)
        spread = variance.sqrt()
        return torch.cat([mean, spread], dim=-1)


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Linear(8, 16)
        self.pool = StatisticsPool()
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.pool(self.frames(x)))


model = Speaker()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

for step in range(30):
    x = torch.randn(8, 4, 8)
    if step >= 6:
        x = x * (torch.rand(8, 4, 1) > 0.7)
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(x), x.sum(1)[:, :3].argmax(1))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

print("final loss", loss.item())
