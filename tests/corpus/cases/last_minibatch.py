import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)

for length in (40, 56, 49, 64):
    states = torch.randn(length, 4)
    with torch.no_grad():
        actions = torch.multinomial(policy(states).softmax(-1), 1).squeeze(1)
    returns = (actions == (states[:, 0] > 0)).float() + 0.1 * torch.randn(length)
    for rows in torch.randperm(length).split(16):
        log_prob = -F.cross_entropy(policy(states[rows]), actions[rows], reduction="none")
        advantage = returns[rows]
        spread = advantage.std()
        advantage = (advantage - advantage.mean()) / (spread + 1e-8)
        loss = -(log_prob * advantage).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print("final loss", loss.item())
