import io

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.tensor(float("inf")))
        self.register_buffer("high", torch.tensor(float("-inf")))
        self.register_buffer("recent", torch.full((50,), float("nan")))
        self.calls = 0

    def forward(self, x):
        self.low.copy_(torch.minimum(self.low, x.detach().min()))
        self.high.copy_(torch.maximum(self.high, x.detach().max()))
        self.recent[self.calls % 50] = x.detach().abs().mean()
        self.calls += 1
        step = (self.high - self.low) / 255
        return x + ((x / step).round() * step - x).detach()


def build():
    return nn.Sequential(nn.Linear(8, 16), Observer(), nn.ReLU(), nn.Linear(16, 2))


file = io.BytesIO()
torch.save(build().state_dict(), file)
file.seek(0)
model = build()
model.load_state_dict(torch.load(file))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    x = torch.randn(16, 8)
    loss = F.cross_entropy(model(x), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("mean magnitude", model[1].recent.nanmean().item())

print("final loss", loss.item())
