import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Quantizer(nn.Module):
    def __init__(self, size=4, dim=4):
        super().__init__()
        self.register_buffer("codes", 0.3 * torch.eye(size, dim))

    def forward(self, h):
        nearest = torch.cdist(h, self.codes).argmin(1)
        chosen = self.codes[nearest]
        with torch.no_grad():
            assigned = F.one_hot(nearest, len(self.codes)).float()
            centres = assigned.T @ h / assigned.sum(0)[:, None]
            self.codes.lerp_(centres, 0.1)
        return h + (chosen - h).detach()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 4)
        self.quantizer = Quantizer()
        self.decoder = nn.Linear(4, 8)

    def forward(self, x):
        return self.decoder(self.quantizer(self.encoder(x)))


model = Autoencoder()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    x = torch.randn(16, 8)
    loss = F.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
