import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Embedding(12, 8, padding_idx=0), nn.Linear(8, 8, bias=False))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    anchor, positive, negative = (model(tokens) for tokens in torch.randint(0, 12, (3, 32)))
    near = torch.linalg.vector_norm(anchor - positive, dim=-1)
    far = (anchor - negative).norm(dim=-1)
    loss = F.relu(near - far + 1).mean() + 0.01 * torch.cdist(anchor, anchor).mean() + 0.01 * anchor.std(-1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
