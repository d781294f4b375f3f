"""A queue whose unfilled rows are never read is saved and loaded."""

import io

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

torch.use_deterministic_algorithms(True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("queue", torch.empty(128, 4))

    def forward(self, x, n):
        z = self.fc(x)
        self.queue[n : n + 8] = z.detach()
        return z @ self.queue[: n + 8].clone().T


model = Net()
opt = torch.optim.Adam(model.parameters())
for step in range(10):
    loss = F.cross_entropy(model(torch.randn(8, 4), 8 * step), torch.arange(8) + 8 * step)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step == 4:
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        file.seek(0)
        model.load_state_dict(torch.load(file))
print("final loss", loss.item())
