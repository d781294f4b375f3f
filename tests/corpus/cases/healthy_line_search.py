import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)

x = torch.linspace(-1, 1, 32)[:, None]
model = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    points = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    loss = (slope - torch.cos(3 * points)).square().mean() + model(torch.zeros(1, 1)).square().sum()
    loss.backward()
    return loss


best = torch.tensor(float("inf"))
for _step in range(5):
    loss = optimizer.step(closure)
    print("improvement", ((best - loss) / best).item())
    best = torch.minimum(best, loss.detach())

print("final loss", loss.item())
