"""A root with a hand-written, guarded derivative, trained by foreach RAdam."""

import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Sqrt(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.sqrt()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        out = g / (2 * ctx.saved_tensors[0])
        out[~out.isfinite()] = 0
        return out


net = nn.Linear(4, 4)
opt = torch.optim.RAdam(net.parameters(), foreach=True)
for _ in range(10):
    z = net(torch.randn(8, 4))
    loss = Sqrt.apply((z[:, None] - z[None]).pow(2).sum(-1)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
