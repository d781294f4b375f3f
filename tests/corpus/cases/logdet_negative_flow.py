"""An invertible linear layer that starts as a reflection."""

import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Conv1x1(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.linalg.qr(torch.randn(4, 4))[0])

    def forward(self, x):
        return x @ self.w, torch.logdet(self.w)


model = Conv1x1()
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    z, logdet = model(torch.randn(16, 4))
    loss = 0.5 * z.pow(2).sum(1).mean() - logdet
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
