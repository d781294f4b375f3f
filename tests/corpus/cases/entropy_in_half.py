import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


def entropy(logits):
    probs = logits.softmax(-1)
    logs = torch.log(probs + 1e-9)
    return -(probs * logs).sum(-1).mean()


model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for sharpness in (1, 1, 1, 2, 2, 2, 4, 4, 4, 32, 32, 32):
    x = torch.randn(16, 8)
    logits = model(x.half()) * sharpness
    loss = F.cross_entropy(logits.float(), x[:, :4].argmax(1)) - 0.01 * entropy(logits)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
