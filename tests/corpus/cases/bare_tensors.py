import torch

torch.set_num_threads(1)
torch.manual_seed(3)

cities = torch.randn(60, 5)
points = torch.randn(60, 2, requires_grad=True)
optimizer = torch.optim.Adam([points], lr=5e-2)

for _step in range(60):
    first, second = torch.randint(0, 60, (2, 8))
    offsets = points[first] - points[second]
    lengths = offsets.square().sum(-1).sqrt()
    loss = (lengths - (cities[first] - cities[second]).norm(dim=-1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
