import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Embedding(21, 16), nn.GELU(), nn.Linear(16, 20))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(20):
    tokens = torch.randint(0, 20, (8, 10))
    chosen = torch.rand(8, 10) < 0.15
    labels = tokens.masked_fill(~chosen, -100)
    for x, y in zip(tokens.masked_fill(chosen, 20).chunk(4), labels.chunk(4), strict=True):
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) / 4
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

print("final loss", loss.item())
