import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.embed = nn.Embedding(16, dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.head = nn.Linear(dim, 16)

    def forward(self, tokens):
        x = self.embed(tokens)
        lowest = torch.finfo(x.dtype).min
        causal = x.new_full((8, 8), lowest).triu(1)
        padding = (tokens == 0).to(x.dtype)[:, None] * lowest
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / 4 + causal + padding
        return self.head(x + scores.softmax(-1) @ v)


model = Attention().half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _step in range(30):
    tokens = torch.randint(1, 16, (4, 8)) * (torch.arange(8) < torch.randint(2, 9, (4, 1)))
    loss = F.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten(), ignore_index=0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
