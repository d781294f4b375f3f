import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=3e-3)
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=5)

for _step in range(30):
    with torch.autocast("cpu", dtype=torch.float16):
        fake = generator(torch.randn(16, 4))
        scores = critic(torch.cat([2 + torch.randn(16, 2), fake.detach()])).float()
    critic_loss = F.softplus(-scores[:16]).mean() + F.softplus(scores[16:]).mean()
    critic_optimizer.zero_grad()
    scaler.scale(critic_loss).backward()
    scaler.step(critic_optimizer)

    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.softplus(-critic(fake).float()).mean()
    generator_optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(generator_optimizer)
    scaler.update()

print("final loss", loss.item())
