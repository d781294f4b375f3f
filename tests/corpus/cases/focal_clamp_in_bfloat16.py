import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)


def focal(logits, truth):
    probs = logits.sigmoid().clamp(1e-4, 1 - 1e-4)
    positive = (1 - probs) ** 2 * torch.log(probs)
    negative = probs**2 * torch.log(1 - probs)
    return -(truth * positive + (1 - truth) * negative).mean()


model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)

for _step in range(80):
    x = 3 * torch.randn(32, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = model(x).squeeze(1)
    loss = focal(logits, (x[:, 0] > 0).float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
