import torch

torch.set_num_threads(1)
torch.manual_seed(0)

x = 20 * torch.rand(64, 3)
y = x @ torch.tensor([0.5, -1.0, 2.0]) + 3
weight = torch.zeros(3, requires_grad=True)
bias = torch.zeros((), requires_grad=True)
rate = 1e-2

for _step in range(60):
    squared = ((x @ weight + bias - y) ** 2).mean()
    loss = squared + 1e-3 * weight.abs().sum()
    loss.backward()
    with torch.no_grad():
        for p in (weight, bias):
            p -= rate * p.grad
            p.grad.zero_()

print("final loss", loss.item())
