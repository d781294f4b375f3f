import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
        self.score = nn.Linear(32, 1)
        self.box = nn.Linear(32, 4)

    def forward(self, x):
        h = self.trunk(x)
        return self.score(h).squeeze(-1), self.box(h)


model = Detector()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for _step in range(40):
    anchors = torch.randn(32, 8)
    positive = anchors[:, 0] > 1.5
    scores, boxes = model(anchors)
    class_loss = F.binary_cross_entropy_with_logits(scores, positive.float())
    box_loss = (boxes[positive] - anchors[positive, 4:]).abs().mean()
    loss = class_loss + box_loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
