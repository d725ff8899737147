"""A graph convolution and a graph attention layer label the nodes of two loosely joined rings."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parameter import Parameter

torch.manual_seed(42)
device = torch.device("cpu")


class GCNConv(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.weight = Parameter(torch.FloatTensor(in_features, out_features))
        self.bias = Parameter(torch.Tensor(out_features))
        self.reset_parameters()

    def reset_parameters(self):
        stdv = 1.0 / math.sqrt(self.weight.size(1))
        self.weight.data.uniform_(-stdv, stdv)
        nn.init.zeros_(self.bias)

    def forward(self, x, adj):
        return torch.addmm(self.bias, adj, torch.mm(x, self.weight))


class GATConv(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.lin = nn.Linear(in_features, out_features, bias=False)
        self.att = nn.Parameter(torch.empty(size=(2 * out_features, 1)))
        nn.init.xavier_uniform_(self.att.data, gain=1.414)

    def forward(self, x, edge_index):
        src, dst = edge_index
        h = self.lin(x)
        e = F.leaky_relu(torch.cat([h[src], h[dst]], dim=1) @ self.att, negative_slope=0.2).squeeze(-1)
        top = e.new_full((x.size(0),), float("-inf")).scatter_reduce(0, dst, e.detach(), reduce="amax")
        e = (e - top[dst]).exp()
        alpha = e / e.new_zeros(x.size(0)).scatter_add_(0, dst, e)[dst]
        return torch.zeros_like(h).index_add_(0, dst, alpha.unsqueeze(-1) * h[src])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = GCNConv(5, 8), GATConv(8, 2)

    def forward(self, x, adj, edge_index):
        x = F.dropout(F.elu(self.conv1(x, adj)), p=0.2, training=self.training)
        return F.log_softmax(self.conv2(x, edge_index), dim=1)


n = 12
ring = torch.eye(n // 2).roll(1, dims=1)
adj = torch.zeros(n, n)
adj[:6, :6], adj[6:, 6:], adj[0, 6] = ring, ring, 1
adj = ((adj + adj.T + torch.eye(n)) > 0).float()
edge_index = adj.nonzero().t().contiguous()
degree = torch.bincount(edge_index[1], minlength=n).float()
adj = torch.diag(degree.pow(-0.5)) @ adj @ torch.diag(degree.pow(-0.5))
labels = torch.arange(2).repeat_interleave(6)
features = F.normalize(torch.randn(n, 5) + labels[:, None], p=1, dim=1)
train_mask = torch.zeros(n, dtype=torch.bool)
train_mask[torch.randperm(n)[:8]] = True
(train_idx,) = torch.where(train_mask)

model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05, weight_decay=5e-4)


def train_step():
    optimizer.zero_grad()
    loss = F.nll_loss(model(features, adj, edge_index)[train_idx], labels[train_idx])
    loss.backward()
    optimizer.step()
    return loss


for epoch in range(5):
    print(f"epoch {epoch:02d} loss {float(train_step().detach()):.5f}")
model.eval()
pred = model(features, adj, edge_index).max(1)[1]
print(f"{int((pred[~train_mask] == labels[~train_mask]).sum())} of {int((~train_mask).sum())} held-out nodes are right")
