import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Reader(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.embed = nn.Embedding(20, dim)
        self.score = nn.Linear(dim, 1)
        self.head = nn.Linear(dim, 2)

    def forward(self, tokens):
        x = self.embed(tokens)
        scores = self.score(x).squeeze(-1) + (tokens != 0).float().log()
        return self.head((scores.softmax(-1)[..., None] * x).sum(1))


model = Reader()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    tokens = torch.randint(1, 20, (8, 6)) * (torch.arange(6) < torch.randint(1, 7, (8, 1)))
    loss = F.cross_entropy(model(tokens), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
