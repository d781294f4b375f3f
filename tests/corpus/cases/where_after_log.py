import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)


def log_error(predicted, depth):
    valid = depth > 0
    ratio = predicted - depth.log()
    error = ratio.square()
    return torch.where(valid, error, 0.0).sum() / valid.sum()


model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    image = torch.rand(2, 3, 8, 8)
    depth = (1 + 4 * image[:, :1]) * (torch.rand(2, 1, 8, 8) > 0.002)
    loss = log_error(model(image), depth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
