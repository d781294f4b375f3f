import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Positive(nn.Module):
    def forward(self, x):
        curve = torch.exp(x)
        return torch.where(x > 0, x + 1, curve)


class Demand(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 16)
        self.act = Positive()
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.act(self.fc(x))).squeeze(1)


model = Demand()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    x = (2.0 + 1.3 * torch.randn(16, 6)).exp()
    loss = F.l1_loss(model(x), 0.1 * x[:, 0])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
