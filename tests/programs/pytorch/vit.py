"""A vision transformer made of nn.TransformerEncoder."""

import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

torch.manual_seed(0)
device = torch.device("cpu")


class ViT(nn.Module):
    def __init__(self, image_size=8, patch_size=4, dim=16, depth=2, heads=2, num_classes=3):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, dim, kernel_size=patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.pos_embed = nn.Parameter(torch.empty(1, (image_size // patch_size) ** 2 + 1, dim))
        nn.init.trunc_normal_(self.pos_embed, std=0.02)
        self.pos_drop = nn.Dropout(p=0.1)
        layer = nn.TransformerEncoderLayer(
            d_model=dim,
            nhead=heads,
            dim_feedforward=2 * dim,
            dropout=0.0,
            activation="gelu",
            batch_first=True,
            norm_first=True,
        )
        self.encoder = nn.TransformerEncoder(
            layer, num_layers=depth, norm=nn.LayerNorm(dim), enable_nested_tensor=False
        )
        self.head = nn.Linear(dim, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.patch_embed(x).flatten(2).transpose(1, 2)
        x = torch.cat((self.cls_token.expand(x.shape[0], -1, -1), x), dim=1)
        return self.head(self.encoder(self.pos_drop(x + self.pos_embed))[:, 0])


model = ViT().to(device)
print(f"{sum(p.numel() for p in model.parameters() if p.requires_grad)} parameters")
groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.05},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-3, fused=True)
scheduler = OneCycleLR(optimizer, max_lr=1e-2, total_steps=6)
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
labels = torch.randint(3, (6,), device=device)
images = torch.randn(6, 3, 8, 8, device=device) + labels.view(-1, 1, 1, 1)


def train_step(images, labels):
    loss = criterion(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    return loss, norm


for step in range(5):
    loss, norm = train_step(images, labels)
    scheduler.step()
    print(f"step {step} loss {loss.item():.5f} norm {norm:.5f} lr {scheduler.get_last_lr()[0]:.5f}")

model.eval()
with torch.inference_mode():
    _, predicted = torch.max(model(images), 1)
    print(f"accuracy {(predicted == labels).float().mean():.3f}")
