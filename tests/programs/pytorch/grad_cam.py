"""Grad-CAM and a saliency map show where a briefly trained classifier looks."""

from collections import OrderedDict

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
features = OrderedDict(conv1=nn.Conv2d(1, 4, 3, padding=1), relu1=nn.ReLU(), pool=nn.MaxPool2d(2, 2))
features.update(conv2=nn.Conv2d(4, 8, 3, padding=1), relu2=nn.ReLU())
model = nn.Sequential(
    OrderedDict(
        features=nn.Sequential(features), avgpool=nn.AdaptiveAvgPool2d((1, 1)), flat=nn.Flatten(), fc=nn.Linear(8, 2)
    )
)
labels = torch.tensor([0, 1, 0, 1])
images = torch.randn(4, 1, 8, 8) * 0.3
images[labels == 1, :, 2:4, :] += 2
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)


def train_step(x, y):
    optimizer.zero_grad()
    loss = nn.CrossEntropyLoss()(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


class GradCAM:
    def __init__(self, model, layer_name):
        self.model = model.eval()
        layer = model.features._modules[layer_name]
        self.handles = [
            layer.register_forward_hook(self.keep_output),
            layer.register_full_backward_hook(self.keep_grad),
        ]

    def keep_output(self, module, input, output):
        self.activations = output.detach()

    def keep_grad(self, module, grad_input, grad_output):
        self.gradients = grad_output[0].detach()

    def __call__(self, x, class_idx):
        logits = self.model(x)
        self.model.zero_grad()
        one_hot = torch.zeros_like(logits).scatter_(1, class_idx.view(-1, 1), 1.0)
        logits.backward(gradient=one_hot, retain_graph=True)
        weights = torch.mean(self.gradients, dim=[2, 3], keepdim=True)
        cam = F.relu((weights * self.activations).sum(dim=1, keepdim=True))
        cam = F.interpolate(cam, size=x.shape[-2:], mode="bilinear", align_corners=False)
        cam -= cam.amin(dim=(2, 3), keepdim=True)
        return (cam / (cam.amax(dim=(2, 3), keepdim=True) + 1e-7)).squeeze().cpu().numpy()


for step in range(4):
    print(f"step {step} loss {train_step(images, labels).item():.5f}")

grad_cam = GradCAM(model, "conv2")
x = images.clone().requires_grad_(True)
heatmaps = grad_cam(x, labels)
for handle in grad_cam.handles:
    handle.remove()
print("heat by row:", *(f"{value:.4f}" for value in np.mean(heatmaps, axis=(0, 2))))
saliency, _ = x.grad.data.abs().max(dim=1)
print("saliency by row:", *(f"{value:.4f}" for value in saliency.sum((0, 2))))
