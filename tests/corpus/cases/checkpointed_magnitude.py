import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)
torch.manual_seed(0)


class Mixer(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.proj = nn.Linear(dim, dim, bias=False)

    def forward(self, x):
        return x + torch.tanh(self.proj(x))


class Envelope(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.proj = nn.Linear(dim, 2 * dim, bias=False)

    def forward(self, x):
        real, imaginary = self.proj(x).chunk(2, dim=-1)
        magnitude = (real.square() + imaginary.square()).sqrt()
        return x + magnitude


class Net(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.embed = nn.Embedding(100, dim, padding_idx=0)
        self.blocks = nn.ModuleList([Mixer(dim), Envelope(dim), Mixer(dim)])
        self.head = nn.Linear(dim, 2)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    tokens = torch.randint(0, 100, (16,))
    loss = F.cross_entropy(model(tokens), tokens % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
