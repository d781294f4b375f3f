import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

rng = np.random.default_rng(3)
cells = [[f"{value:.3f}" if rng.random() > 0.003 else "" for value in rng.normal(size=5)] for _ in range(320)]
table = np.genfromtxt([",".join(row) for row in cells], delimiter=",", dtype=np.float32)
labels = torch.tensor([row[0].startswith("-") for row in cells]).long()

model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for start in range(0, 320, 16):
    batch = torch.from_numpy(table[start : start + 16])
    predicted = model(batch)
    loss = F.cross_entropy(predicted, labels[start : start + 16])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
