import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class TinyLM(nn.Module):
    def __init__(self, vocab=16, dim=16, width=9):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.head = nn.Linear(dim, vocab)
        self.register_buffer("causal", torch.full((width, width), float("-inf")).triu(1))

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / 4 + self.causal
        return self.head(x + scores.softmax(-1) @ v)


model = TinyLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(40):
    tokens = (torch.randint(0, 16, (8, 1)) + torch.arange(10)) % 16
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
