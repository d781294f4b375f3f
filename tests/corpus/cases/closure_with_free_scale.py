import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.fit = nn.Linear(3, 1)
        self.noise = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.fit(x).squeeze(1), self.noise


x = torch.randn(64, 3)
y = x @ torch.tensor([1.0, -2.0, 0.5]) + 0.3 * torch.randn(64)
model = Line()
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=2)


def closure():
    optimizer.zero_grad()
    mean, sigma = model(x)
    normaliser = torch.log(sigma)
    loss = (normaliser + 0.5 * ((y - mean) / sigma) ** 2).mean()
    loss.backward()
    return loss


for _step in range(10):
    loss = optimizer.step(closure)

print("final loss", loss.item())
