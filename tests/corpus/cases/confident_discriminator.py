import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-4)
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.2)

for _step in range(40):
    real = 6 + torch.randn(16, 2)
    fake = generator(torch.randn(16, 4))

    critic_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()

    fooled = -torch.log(1 - torch.sigmoid(-critic(fake)))
    loss = fooled.mean()
    generator_optimizer.zero_grad()
    loss.backward()
    generator_optimizer.step()

print("final loss", loss.item())
