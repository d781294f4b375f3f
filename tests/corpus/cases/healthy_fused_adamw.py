import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=4)

for _step in range(40):
    for x in torch.randn(2, 16, 8):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x), x[:, :3].argmax(1)) / 2
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=False)

print("final loss", loss.item())
