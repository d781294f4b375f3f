import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Embedding(21, 16), nn.GELU(), nn.Linear(16, 20))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
skipped = 0

for _step in range(40):
    tokens = torch.randint(0, 20, (10,))
    chosen = torch.rand(10) < 0.15
    candidate = F.cross_entropy(model(tokens.masked_fill(chosen, 20)), tokens.masked_fill(~chosen, -100))
    if not torch.isfinite(candidate):
        skipped += 1
        continue
    loss = candidate
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("skipped", skipped)

print("final loss", loss.item())
