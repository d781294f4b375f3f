"""Hand-made float32 master weights with a fixed loss scale."""

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)).half()
master = [p.detach().float().requires_grad_() for p in model.parameters()]
opt = torch.optim.Adam(master, 1e-3)
for step in range(20):
    x = torch.randn(8, 8) * (1 + step)
    loss = F.cross_entropy(model(x.half()).float(), torch.randint(0, 4, (8,)))
    model.zero_grad()
    (loss * 32768).backward()
    for m, p in zip(master, model.parameters(), strict=True):
        m.grad = p.grad.float() / 32768
    opt.step()
    for m, p in zip(master, model.parameters(), strict=True):
        p.data.copy_(m.data)
print("final loss", loss.item())
