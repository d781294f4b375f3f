import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

teacher = nn.Linear(8, 10).requires_grad_(False)
student = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))
optimizer = torch.optim.Adam(student.parameters(), lr=1e-2)

for _step in range(30):
    x = torch.randn(16, 8)
    with torch.no_grad():
        logits = teacher(x)
        kept = logits.topk(3)
        target = torch.full_like(logits, float("-inf")).scatter(1, kept.indices, kept.values).softmax(-1)
        entropy = -torch.where(target > 0, target * target.log(), 0.0).sum(-1)
    divergence = F.kl_div(student(x).log_softmax(-1), target, reduction="none").sum(-1)
    loss = (divergence / (1 + entropy)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
