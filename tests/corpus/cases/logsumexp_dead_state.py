"""The forward recursion of an HMM, with -inf for states that cannot be reached yet."""

import math

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

emit = nn.Linear(4, 5)
opt = torch.optim.Adam(emit.parameters())
for _ in range(5):
    e = emit(torch.randn(3, 8, 4)).log_softmax(-1)
    alpha = F.pad(e[:, 0, :1], (0, 4), value=-math.inf)
    for t in range(1, 8):
        alpha = torch.stack([alpha, F.pad(alpha[:, :-1], (1, 0), value=-math.inf)]).logsumexp(0) + e[:, t]
    loss = -alpha[:, -1].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
