import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Spectrogram(nn.Module):
    def forward(self, wave):
        power = torch.stft(wave, 32, window=torch.hann_window(32), center=False, return_complex=True).abs().square()
        levels = power.log()
        return levels.mean(-1)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = Spectrogram()
        self.norm = nn.LayerNorm(17)
        self.head = nn.Linear(17, 3)

    def forward(self, wave):
        return self.head(self.norm(self.front(wave)))


model = Keywords()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(30):
    labels = torch.randint(0, 3, (4,))
    clips = [torch.sin(0.5 * (k + 1) * torch.arange(int(torch.randint(100, 141, ())))) for k in labels]
    wave = nn.utils.rnn.pad_sequence([clip + 0.1 * torch.randn_like(clip) for clip in clips], batch_first=True)
    loss = F.cross_entropy(model(wave), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
