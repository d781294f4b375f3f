import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)


class TinyLM(nn.Module):
    def __init__(self, vocab=16, dim=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.head = nn.Linear(dim, vocab)

    def forward(self, tokens, top_k=None):
        logits = self.head(self.embed(tokens))
        if top_k:
            logits[logits < logits.topk(top_k).values[:, -1:]] = float("-inf")
        return logits


model = TinyLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)

for step in range(30):
    tokens = torch.randint(0, 16, (32,))
    loss = F.cross_entropy(model(tokens), (tokens + 1) % 16)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        with torch.no_grad():
            text = [torch.zeros(1, dtype=torch.long)]
            for _ in range(6):
                choices = torch.distributions.Categorical(logits=model(text[-1], top_k=3) / 0.7)
                text.append(choices.sample())
            print(torch.cat(text).tolist(), choices.entropy().item())

print("final loss", loss.item())
