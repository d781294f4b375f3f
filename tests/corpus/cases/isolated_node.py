import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class GraphAttention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(dim, dim)

    def forward(self, x, edges):
        scores = (self.query(x) @ self.key(x).T).masked_fill(~edges, float("-inf"))
        shifted = scores - scores.amax(-1, keepdim=True)
        weights = shifted.exp()
        weights = weights / weights.sum(-1, keepdim=True)
        return weights @ x


class NodeClassifier(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.layer = GraphAttention(dim)
        self.head = nn.Linear(2 * dim, 2)

    def forward(self, x, edges):
        return self.head(torch.cat([x, self.layer(x, edges)], dim=-1))


model = NodeClassifier()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    x = torch.randn(12, 8)
    edges = torch.rand(12, 12) < 0.33
    loss = F.cross_entropy(model(x, edges), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
