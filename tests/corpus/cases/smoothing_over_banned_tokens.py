import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self, vocab=16, dim=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.head = nn.Linear(dim, vocab)
        self.register_buffer("special", torch.arange(vocab) < 2)

    def forward(self, tokens):
        return self.head(self.embed(tokens)).masked_fill(self.special, float("-inf"))


model = Decoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(20):
    tokens = torch.randint(2, 15, (32,))
    logits = model(tokens)
    loss = F.cross_entropy(logits, tokens + 1, label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
