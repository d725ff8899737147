"""A character-level GRU with tied weights, trained by truncated backpropagation and then sampled."""

import math

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1111)
device = torch.device("cpu")
text = "the rain in spain stays mainly in the plain. " * 2
chars = sorted(set(text))
stoi = {ch: i for i, ch in enumerate(chars)}
batch_size, bptt = 4, 5


class CharRNN(nn.Module):
    def __init__(self, vocab_size, hidden_size, num_layers):
        super().__init__()
        self.drop = nn.Dropout(0.1)
        self.encoder = nn.Embedding(vocab_size, hidden_size)
        self.rnn = nn.GRU(hidden_size, hidden_size, num_layers)
        self.decoder = nn.Linear(hidden_size, vocab_size)
        self.decoder.weight = self.encoder.weight
        nn.init.uniform_(self.encoder.weight, -0.5, 0.5)

    def forward(self, input, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(input)), hidden)
        return self.decoder(output), hidden

    def init_hidden(self, batch_size):
        return next(self.parameters()).new_zeros(self.rnn.num_layers, batch_size, self.rnn.hidden_size)


data = torch.LongTensor([stoi[ch] for ch in text])
data = data.narrow(0, 0, len(data) // batch_size * batch_size).view(batch_size, -1).t().contiguous().to(device)
model = CharRNN(len(chars), 16, 2).to(device)
model.rnn.flatten_parameters()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


def train_step(inputs, targets, hidden):
    model.zero_grad()
    output, hidden = model(inputs, hidden)
    loss = F.cross_entropy(output.view(-1, len(chars)), targets.reshape(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    return loss, hidden.detach()


hidden = model.init_hidden(batch_size)
for i in range(0, data.size(0) - bptt, bptt):
    loss, hidden = train_step(data[i : i + bptt], data[i + 1 : i + 1 + bptt], hidden)
    print(f"position {i} loss {loss.item():.5f} perplexity {math.exp(loss.item()):.4f}")

model.eval()
hidden, token, written = None, torch.tensor([[stoi["t"]]], dtype=torch.long, device=device), "t"
with torch.no_grad():
    for _ in range(5):
        output, hidden = model(token, hidden)
        logits = output[-1] / 0.8
        v, _ = torch.topk(logits, k=5)
        logits[logits < v[:, [-1]]] = -float("Inf")
        probs = F.softmax(logits, dim=-1)
        choice = torch.multinomial(probs, num_samples=1)[0, 0]
        token.fill_(choice)
        written += chars[choice]
        print(f"{written!r} with probability {probs[0, choice]:.5f}")
