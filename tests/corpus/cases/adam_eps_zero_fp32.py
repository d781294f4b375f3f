"""Fused Adam with no eps, over an embedding with unused rows."""

import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 1))
opt = torch.optim.Adam(net.parameters(), 1e-2, eps=0, fused=True)
for _ in range(5):
    loss = net(torch.randint(0, 50, (8,))).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
