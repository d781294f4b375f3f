import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class MeanPool(nn.Module):
    def forward(self, x, real):
        summed = (x * real).sum(1)
        return summed / real.sum(1)


class Classifier(nn.Module):
    def __init__(self, vocab=30, dim=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.pool = MeanPool()
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, 2)

    def forward(self, tokens):
        return self.head(self.norm(self.pool(self.embed(tokens), (tokens != 0)[..., None])))


model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(40):
    tokens = torch.randint(1, 30, (8, 5)) * (torch.rand(8, 5) < 0.6)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(tokens), (tokens > 24).any(1).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
