"""A float16 teacher meets a batch of large inputs."""

import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.b(self.a(x) ** 2)


student = Net()
teacher = copy.deepcopy(student).half().requires_grad_(False)
opt = torch.optim.Adam(student.parameters())
for step in range(10):
    x = torch.randn(8, 4) * (300 if step == 5 else 1)
    with torch.no_grad():
        target = teacher(x.half()).float().softmax(-1)
    loss = F.cross_entropy(student(x), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
