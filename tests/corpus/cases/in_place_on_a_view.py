import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class BoxEncoding(nn.Module):
    def forward(self, corners):
        boxes = corners.clamp(0, 1)
        sizes = boxes[..., 2:]
        sizes -= boxes[..., :2]
        sizes.log_()
        boxes[..., :2].mul_(2).sub_(1)
        return boxes.flatten(1)


class Layout(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = BoxEncoding()
        self.mlp = nn.Sequential(nn.Linear(12, 16), nn.ReLU(inplace=True), nn.Linear(16, 2))

    def forward(self, corners):
        return self.mlp(self.encode(corners))


model = Layout()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    origin = 1.003 * torch.rand(8, 3, 2)
    corners = torch.cat([origin, origin + 0.1 + 0.2 * torch.rand(8, 3, 2)], dim=-1)
    loss = F.cross_entropy(model(corners), (origin[:, 0, 0] > 0.5).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
