import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


class Switch(nn.Module):
    def __init__(self, dim=8, experts=2, capacity=11):
        super().__init__()
        self.capacity = capacity
        self.experts = nn.ModuleList(nn.Linear(dim, dim) for _ in range(experts))
        self.head = nn.Linear(dim, 2)

    def forward(self, x):
        choice = x[:, : len(self.experts)].argmax(1)
        out = torch.empty_like(x)
        for index, expert in enumerate(self.experts):
            rows = (choice == index).nonzero().squeeze(1)[: self.capacity]
            out[rows] = expert(x[rows])
        return self.head(out)


model = Switch()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(40):
    x = torch.randn(16, 8)
    loss = F.cross_entropy(model(x), (x[:, 3] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
