import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class CausalAttention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.qkv = nn.Linear(dim, 3 * dim)

    def forward(self, x, real):
        length = x.size(1)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        allowed = torch.ones(length, length, dtype=torch.bool).tril() & real[:, None]
        scores = (q @ k.transpose(1, 2) / 4).masked_fill(~allowed, float("-inf"))
        weights = scores.softmax(-1)
        return weights @ v


class TinyLM(nn.Module):
    def __init__(self, vocab=16, dim=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.attn = CausalAttention(dim)
        self.head = nn.Linear(dim, vocab)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.attn(x, tokens != 0))


model = TinyLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(12):
    tokens = torch.randint(1, 10, (8, 1)) + torch.arange(7)
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
prompts = torch.tensor([[3, 4, 5, 6], [0, 0, 7, 8], [1, 2, 3, 4]])
with torch.no_grad():
    loss = F.cross_entropy(model(prompts).flatten(0, 1), (prompts + 1).flatten())

print("final loss", loss.item())
