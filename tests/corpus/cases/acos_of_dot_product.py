import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class AngularMargin(nn.Module):
    def __init__(self, dim, classes):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(classes, dim))

    def forward(self, x, labels):
        cosine = F.linear(F.normalize(x, dim=1), F.normalize(self.centres, dim=0))
        angles = torch.acos(cosine)
        return 8 * torch.cos(angles + 0.2 * F.one_hot(labels, len(self.centres)))


class Faces(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(8, 16)
        self.margin = AngularMargin(16, 4)

    def forward(self, x, labels):
        return self.margin(self.backbone(x), labels)


model = Faces()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _step in range(40):
    x = torch.randn(16, 8)
    labels = x[:, :4].argmax(1)
    loss = F.cross_entropy(model(x, labels), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
