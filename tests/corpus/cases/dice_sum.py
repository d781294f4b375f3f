import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)


def dice(logits, mask):
    probs = logits.sigmoid()
    truth = mask.to(probs.dtype)
    overlap = (probs * truth).sum()
    total = (probs + truth).sum()
    return 1 - (2 * overlap + 1) / (total + 1)


model = nn.Conv2d(1, 1, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

for side in (32, 32, 64, 64, 128, 128, 256, 256):
    image = torch.randn(2, 1, side, side)
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(image)
    loss = dice(logits, image > -1.0)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

print("final loss", loss.item())
