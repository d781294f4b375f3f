"""A gradient penalty, with the norm written as a root."""

import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)

critic = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
gen = nn.Linear(3, 4)
opt, opt_g = torch.optim.Adam(critic.parameters(), 1e-2), torch.optim.Adam(gen.parameters(), 1e-3)
for _ in range(80):
    real, fake = torch.randn(16, 4) + 1, gen(torch.randn(16, 3))
    mix = torch.lerp(real, fake.detach(), torch.rand(16, 1)).requires_grad_()
    (g,) = torch.autograd.grad(critic(mix).sum(), mix, create_graph=True)
    norm = g.pow(2).sum(1).sqrt()
    loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * (norm - 1).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    opt_g.zero_grad()
    (-critic(fake).mean()).backward()
    opt_g.step()
print("final loss", loss.item())
