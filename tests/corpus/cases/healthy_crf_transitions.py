import torch
import torch.nn as nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Chain(nn.Module):
    def __init__(self, tags=3):
        super().__init__()
        self.emit = nn.Embedding(12, tags)
        self.transitions = nn.Parameter(torch.zeros(tags, tags))
        with torch.no_grad():
            self.transitions[0, 2] = float("-inf")

    def forward(self, tokens, tags):
        emitted = self.emit(tokens)
        alpha = emitted[:, 0]
        for t in range(1, tokens.size(1)):
            alpha = (alpha[:, :, None] + self.transitions).logsumexp(1) + emitted[:, t]
        gold = emitted.gather(2, tags[..., None]).sum((1, 2)) + self.transitions[tags[:, :-1], tags[:, 1:]].sum(1)
        return (alpha.logsumexp(1) - gold).mean()


model = Chain()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-2)

for _step in range(25):
    tokens = torch.randint(0, 12, (8, 5))
    tags = tokens % 3
    for t in range(1, 5):
        tags[:, t] -= ((tags[:, t - 1] == 0) & (tags[:, t] == 2)).long()
    loss = model(tokens, tags)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("final loss", loss.item())
