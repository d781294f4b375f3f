import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class RunningScale(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.register_buffer("power", torch.ones(dim))

    def forward(self, x):
        if self.training:
            energy = x.square()
            self.power.mul_(0.9).add_(energy.mean(0), alpha=0.1)
        return x / (self.power + 1).sqrt()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.whiten = RunningScale(6)
        self.mlp = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x):
        return self.mlp(self.whiten(x)).squeeze(1)


model = Critic().half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
state = torch.zeros(16, 6)

for _step in range(40):
    state = state + 8 * torch.randn(16, 6) + torch.tensor([12.0, 0, 0, 0, 0, 0])
    loss = F.mse_loss(model(state.half()).float(), state[:, 1].sign())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
