import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 32)
        self.bn = nn.BatchNorm1d(32)
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        h = self.fc(x)
        return self.head(F.relu(self.bn(h)))


def make_rows(n):
    z = torch.randn(n, 6)
    return (6.0 + 1.3 * z).exp(), (z[:, 0] > z[:, 1]).long()


train_x, train_y = make_rows(2560)
val_x, val_y = make_rows(128)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

for x, y in zip(train_x.split(64), train_y.split(64), strict=True):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

print("last training loss", loss.item())
model.eval()
with torch.no_grad():
    loss = F.cross_entropy(model(val_x), val_y)
print("final loss", loss.item())
