"""A small residual network learns which quarter of a noisy image is bright."""

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.utils.data import DataLoader, Dataset, random_split

torch.manual_seed(0)
device = torch.device("cpu")


class Quarters(Dataset):
    def __init__(self, count, transform=None):
        rng = np.random.default_rng(0)
        self.labels = rng.integers(0, 4, count)
        self.images = rng.integers(0, 128, (count, 8, 8, 3), dtype=np.uint8)
        for image, label in zip(self.images, self.labels, strict=True):
            top, left = 4 * (label // 2), 4 * (label % 2)
            image[top : top + 4, left : left + 4] += 100
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, idx):
        image = torch.from_numpy(self.images[idx]).permute(2, 0, 1).float().div(255)
        if self.transform:
            image = self.transform(image)
        return image, int(self.labels[idx])


class Net(nn.Module):
    def __init__(self, width=8, num_classes=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))
        self.conv = nn.Conv2d(width, width, kernel_size=3, padding=1)
        self.dropout = nn.Dropout2d(0.1)
        self.fc = nn.Linear(width * 4 * 4, num_classes)
        for m in self.modules():
            if isinstance(m, nn.Conv2d):
                nn.init.kaiming_normal_(m.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x):
        x = self.stem(x)
        out = self.conv(x)
        out += x
        out = self.dropout(F.max_pool2d(F.relu(out), 2))
        return F.log_softmax(self.fc(torch.flatten(out, 1)), dim=1)


train_set, test_set = random_split(
    Quarters(32, lambda x: (x - 0.5) / 0.25), [0.75, 0.25], generator=torch.Generator().manual_seed(42)
)
train_loader = DataLoader(train_set, batch_size=8, shuffle=True, num_workers=0, drop_last=True)
test_loader = DataLoader(test_set, batch_size=8)
model = Net().to(device)
optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)


def train_step(data, target):
    optimizer.zero_grad()
    loss = F.nll_loss(model(data), target)
    loss.backward()
    optimizer.step()
    return loss


for epoch in range(2):
    model.train()
    for batch_idx, (data, target) in enumerate(train_loader):
        loss = train_step(data.to(device, non_blocking=True), target.to(device))
        print(f"epoch {epoch} [{batch_idx * len(data)}/{len(train_loader.dataset)}] loss {loss.item():.5f}")
    scheduler.step()

torch.save(model.state_dict(), "model.pt")
model.load_state_dict(torch.load("model.pt", map_location=device, weights_only=True))
model.eval()
with torch.no_grad():
    for data, target in test_loader:
        output = model(data.to(device))
        pred = output.argmax(dim=1, keepdim=True)
        correct = pred.eq(target.view_as(pred)).sum().item()
        print(f"test loss {F.nll_loss(output, target, reduction='sum').item():.5f}, {correct} right")
