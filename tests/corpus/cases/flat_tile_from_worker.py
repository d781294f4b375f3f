import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Tiles(torch.utils.data.Dataset):
    def __init__(self, n=160):
        exposure = 110 * torch.randn(n, 1, 1, 1)
        self.pixels = (40 + exposure + 60 * torch.rand(n, 1, 6, 6)).clamp(max=255).round()

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, i):
        tile = self.pixels[i]
        tile = (tile - tile.min()) / (tile.max() - tile.min())
        return tile, i % 2


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Tiles(), batch_size=8, num_workers=1)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for x, y in loader:
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    print("final loss", loss.item())
