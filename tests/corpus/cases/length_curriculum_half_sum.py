"""A summed float16 loss under a curriculum of ever longer sequences."""

import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Sequential(nn.Embedding(500, 16), nn.Linear(16, 500)).half()
opt = torch.optim.SGD(net.parameters(), 1e-6)
for length in [32, 32, 64, 128, 256, 512, 1024, 2048, 4096]:
    x = torch.randint(0, 500, (4 * length,))
    loss = -net(x).log_softmax(-1).gather(1, x[:, None]).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
