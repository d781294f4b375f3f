import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        gate = 1 / (1 + torch.exp(-x))
        squashed = torch.tanh(x.half() ** 3).float()
        return self.head(self.fc(gate + squashed).relu())


model = Gated()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    x = 60 * torch.randn(16, 6)
    loss = F.cross_entropy(model(x), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
