import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


def box_loss(boxes, truth):
    predicted = boxes[:, 2:].sqrt()
    return F.mse_loss(boxes[:, :2], truth[:, :2]) + F.mse_loss(predicted, truth[:, 2:].sqrt())


model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
nn.init.constant_(model[2].bias, 1.0)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(60):
    x = torch.randn(16, 8)
    loss = box_loss(model(x), (2 * x[:, :4] - 1).sigmoid())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
