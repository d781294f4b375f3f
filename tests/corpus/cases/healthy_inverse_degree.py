import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = nn.Linear(8, 2)
        self.neighbours = nn.Linear(8, 2)

    def forward(self, x, edges):
        weight = edges.sum(1).pow(-0.5)
        weight[weight == float("inf")] = 0
        mean = (edges @ x / edges.sum(1, keepdim=True)).nan_to_num()
        return self.own(x + mean) + (weight[:, None] * edges * weight) @ self.neighbours(x)


model = GraphConvolution()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    x = torch.randn(16, 8)
    edges = (torch.rand(16, 16) < 0.1).triu(1).float()
    loss = F.cross_entropy(model(x, edges + edges.T), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
