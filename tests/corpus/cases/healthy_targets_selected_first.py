import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

features = torch.randn(480, 8)
targets = (features @ torch.randn(8, 3)).numpy()
targets[np.random.default_rng(0).random(targets.shape) < 0.2] = np.nan
targets = torch.from_numpy(targets)
targets = targets - targets.nanmean(0)

model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, targets), batch_size=16):
    measured = ~y.isnan()
    predicted = model(x)
    loss = F.mse_loss(predicted[measured], y[measured])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    error = (predicted.detach() - y).abs().nanmean()

print("error", error.item())

print("final loss", loss.item())
