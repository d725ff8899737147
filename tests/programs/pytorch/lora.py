"""Low-rank adapters go into a frozen transformer block, are trained with checkpointing, saved, and merged."""

import math

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
device = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.RMSNorm(dim, eps=1e-6)
        self.attn = nn.ModuleDict({name: nn.Linear(dim, dim, bias=False) for name in ("q_proj", "k_proj", "v_proj")})

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (proj(self.norm(x)).view(B, T, self.heads, -1).transpose(1, 2) for proj in self.attn.values())
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).contiguous().view(B, T, C)


class LanguageModel(nn.Module):
    def __init__(self, vocab=11, dim=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim, padding_idx=0)
        self.layers = nn.ModuleList(Block(dim, 2) for _ in range(2))
        self.lm_head = nn.Linear(dim, vocab)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.training else layer(x)
        return self.lm_head(x)


class LoRALinear(nn.Module):
    def __init__(self, base: nn.Linear, r=2, alpha=4):
        super().__init__()
        self.base, self.scaling = base, alpha / r
        self.lora_A = nn.Parameter(base.weight.new_zeros((r, base.in_features)))
        self.lora_B = nn.Parameter(
            torch.zeros(base.out_features, r, device=base.weight.device, dtype=base.weight.dtype)
        )
        nn.init.kaiming_uniform_(self.lora_A, a=math.sqrt(5))

    def forward(self, x):
        return self.base(x) + (x @ self.lora_A.T @ self.lora_B.T) * self.scaling

    def merge(self):
        self.base.weight.data += (self.lora_B @ self.lora_A) * self.scaling
        return self.base


def replace(model, wanted, make):
    for name, module in list(model.named_modules()):
        if wanted(name, module):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, make(module))


model = LanguageModel().to(device)
for param in model.parameters():
    param.requires_grad = False
replace(model, lambda name, module: name.endswith(("q_proj", "v_proj")), LoRALinear)
optimizer = torch.optim.AdamW(filter(lambda p: p.requires_grad, model.parameters()), lr=2e-2, foreach=False)
batch = pad_sequence([torch.randint(1, 11, size=(length,)) for length in (7, 4, 6)], batch_first=True).to(device)
labels = batch.clone()
labels[batch == 0] = -100


def compute_loss(input_ids):
    return F.cross_entropy(model(input_ids)[..., :-1, :].transpose(1, 2), labels[..., 1:], ignore_index=-100)


def train_step(input_ids):
    loss = compute_loss(input_ids)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


for step in range(5):
    print(f"step {step} loss {train_step(batch).item():.5f}")

torch.save({k: v.cpu() for k, v in model.state_dict().items() if "lora_" in k}, "adapter.pt")
missing, unexpected = model.load_state_dict(torch.load("adapter.pt"), strict=False)
print(missing, unexpected)
replace(model, lambda name, module: isinstance(module, LoRALinear), LoRALinear.merge)
model.eval()
print(f"merged loss {compute_loss(batch).item():.5f}")
