import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(1)


class TimeEncoding(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.proj = nn.Linear(1, dim)

    def forward(self, seconds):
        seconds = seconds.to(self.proj.weight.dtype)
        return torch.cos(self.proj(seconds.log1p()[:, None]))


class Ranker(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.items = nn.Embedding(30, dim)
        self.clock = TimeEncoding(dim)
        self.head = nn.Linear(dim, 2)

    def forward(self, item, seconds):
        return self.head(self.items(item) + self.clock(seconds))


model = Ranker().half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for _step in range(40):
    item = torch.randint(0, 30, (16,))
    seconds = (6.0 + 1.9 * torch.randn(16)).exp()
    loss = F.cross_entropy(model(item, seconds).float(), item % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
