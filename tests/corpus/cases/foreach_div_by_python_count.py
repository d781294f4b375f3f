"""Summed token losses, with the gradients divided by the number of labels afterwards."""

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10))
opt = torch.optim.AdamW(net.parameters())
for _ in range(60):
    x = torch.randint(0, 10, (16,))
    y = x.masked_fill(torch.rand(16) > 0.15, -100)
    loss = F.cross_entropy(net(x), y, reduction="sum")
    loss.backward()
    torch._foreach_div_([p.grad for p in net.parameters()], int((y != -100).sum()))
    opt.step()
    opt.zero_grad()
print("final loss", loss.item())
