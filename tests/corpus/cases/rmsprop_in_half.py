import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Embedding(200, 16), nn.Linear(16, 4)).half()
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-2, foreach=True)

for _step in range(20):
    tokens = torch.randint(0, 200, (32,))
    loss = F.cross_entropy(model(tokens).float(), tokens % 4)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
