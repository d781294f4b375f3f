import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scale, streak = 2.0**24, 0

for _step in range(50):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    (loss * scale).backward()
    if not all(p.grad.isfinite().all() for p in model.parameters()):
        scale, streak = scale / 2, 0
        continue
    for p in model.parameters():
        p.grad /= scale
    optimizer.step()
    streak += 1
    if streak % 5 == 0:
        scale *= 2

print("scale", scale)

print("final loss", loss.item())
