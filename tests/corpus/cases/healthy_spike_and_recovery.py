import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for step in range(50):
    x = torch.randn(16, 8)
    unit = 10.0 ** (2 * (step - 19)) if 20 <= step < 28 else 1.0
    loss = F.mse_loss(model(x).squeeze(1), unit * x[:, 0])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

print("final loss", loss.item())
