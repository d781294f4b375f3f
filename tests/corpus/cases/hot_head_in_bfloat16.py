import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model[1].parameters(), lr=0.6)

for _step in range(100):
    x = 1 + 3 * torch.randn(32, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        predicted = model(x).squeeze(1)
    loss = F.mse_loss(predicted.float(), x[:, 0])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
