import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.qk = nn.Linear(dim, 64)
        self.value = nn.Linear(dim, dim)

    def forward(self, x):
        q = k = self.qk(x)
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        scores = q @ k.transpose(1, 2)
        weights = (scores / 8).masked_fill(future, float("-inf")).softmax(-1)
        return weights @ self.value(x)


class Forecaster(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.attn = Attention(dim)
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, 1)

    def forward(self, x):
        return self.head(self.norm(self.attn(x))).squeeze(-1)


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=64.0)

for level in (5, 8, 6, 12, 9, 14, 11, 70, 10, 7, 12, 9):
    x = level * (1 + 0.1 * torch.randn(4, 6, 8))
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x), x[..., 0] / level)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

print("final loss", loss.item())
