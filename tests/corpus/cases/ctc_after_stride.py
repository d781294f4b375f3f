import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Conv1d(8, 16, 4, stride=4)
        self.head = nn.Linear(16, 12)

    def forward(self, audio):
        return self.head(F.relu(self.subsample(audio)).permute(2, 0, 1)).log_softmax(-1)


model = Recognizer()
criterion = nn.CTCLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _step in range(40):
    audio, frames = torch.randn(4, 8, 64), torch.randint(24, 65, (4,))
    text, letters = torch.randint(1, 12, (4, 7)), torch.randint(2, 8, (4,))
    loss = criterion(model(audio), text, frames // 4, letters)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
