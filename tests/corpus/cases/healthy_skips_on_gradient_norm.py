import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
skipped = 0

for _step in range(40):
    x = torch.randn(8, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x).squeeze(1), 2 * x[:, 0] * x[:, 1])
    optimizer.zero_grad()
    (loss * 2.0**14).backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
    else:
        skipped += 1

print("skipped", skipped)

print("final loss", loss.item())
