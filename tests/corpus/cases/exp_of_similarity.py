import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


def contrastive(a, b, temperature):
    similarity = F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T
    affinity = torch.exp(similarity / temperature)
    return (affinity.sum(-1).log() - affinity.diagonal().log()).mean()


model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in range(30):
    x = torch.randn(16, 16)
    views = [model(x + 0.05 * torch.randn_like(x)) for _ in range(2)]
    loss = contrastive(*views, temperature=max(0.5 * 0.7**step, 0.01))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
