import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    x = torch.randn(8, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x).squeeze(1), 2 * x[:, 0] * x[:, 1])
    optimizer.zero_grad()
    (loss * 2.0**15).backward()
    for p in model.parameters():
        torch.nan_to_num(p.grad, nan=0.0, posinf=1e5, neginf=-1e5, out=p.grad)
        p.grad /= 2.0**15
    optimizer.step()

print("final loss", loss.item())
