import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 6))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(30):
    x = torch.randn(16, 8)
    labels = x[:, :6] > 0.8
    logits = model(x)
    zero = logits.new_zeros(16, 1)
    wrong = torch.cat([logits.masked_fill(labels, float("-inf")), zero], dim=1)
    right = torch.cat([(-logits).masked_fill(~labels, float("-inf")), zero], dim=1)
    total = torch.full((16,), float("-inf"))
    for column in right.unbind(1)[::-1]:
        total = torch.logaddexp(total, column)
    loss = (wrong.logsumexp(1) + total).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
