import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Pricer(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen = nn.Linear(4, 32)
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 1)
        nn.init.normal_(self.widen.weight)

    def forward(self, x):
        h = self.widen(x)
        return self.head(self.norm(h)).squeeze(1)


def make_rows(n):
    x = 40_000 * torch.rand(n, 4)
    return x, x[:, 0] / x.sum(1)


model = Pricer()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(15):
    x, y = make_rows(16)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.half().eval()
x, y = make_rows(32)
with torch.inference_mode():
    loss = F.mse_loss(model(x.half()).float(), y)

print("final loss", loss.item())
