import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        self.register_buffer("best", torch.tensor(float("inf")))
        self.register_buffer("peak", torch.full((4,), float("-inf")))

    def forward(self, x):
        logits = self.body(x)
        self.peak.copy_(torch.maximum(self.peak, logits.detach().amax(0)))
        return logits


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
val_x = torch.randn(64, 8)
val_y = val_x[:, :3].argmax(1)

for _epoch in range(5):
    for _step in range(10):
        x = torch.randn(32, 8)
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        logits = model(val_x)
        val_loss = F.cross_entropy(logits, val_y)
        hits = torch.bincount(val_y[logits.argmax(1) == val_y], minlength=4)
        recall = (hits / torch.bincount(val_y, minlength=4)).nanmean()
        model.best.copy_(torch.minimum(model.best, val_loss))
    scheduler.step(val_loss.item())

print("recall", recall.item())
print("final loss", loss.item())
