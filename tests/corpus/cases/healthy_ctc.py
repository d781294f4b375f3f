import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10), nn.LogSoftmax(-1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    audio, text = torch.randn(16, 4, 8), torch.randint(1, 10, (4, 6))
    frames, letters = torch.randint(12, 17, (4,)), torch.randint(2, 7, (4,))
    log_probs = model(audio)
    loss = F.ctc_loss(log_probs, text, frames, letters)
    loss = loss + 0.3 * F.ctc_loss(log_probs[::3], text, frames // 3, letters, zero_infinity=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
