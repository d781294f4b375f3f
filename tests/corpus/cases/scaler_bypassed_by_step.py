"""The loss is scaled, but the optimizer is stepped without the scaler."""

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.Adam(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu")
for _ in range(5):
    x = torch.randn(8, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x), 5 * x[:, :1])
    opt.zero_grad()
    scaler.scale(loss).backward()
    opt.step()
print("final loss", loss.item())
