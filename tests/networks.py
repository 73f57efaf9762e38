"""Small networks that each hold one trap. All are filled so that no check passes by accident."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.padding else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        out += x
        return F.relu(out)


class TinyResNet(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(8)
        self.layer1 = nn.Sequential(Block(8, 8), Block(8, 8))
        self.layer2 = nn.Sequential(Block(8, 16))
        self.fc = nn.Linear(16, classes)

    def forward(self, x):
        x = self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


def mlp(outputs=4):
    return nn.Sequential(
        nn.Linear(6, 32),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Linear(32, 32),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Linear(32, outputs),
    )


def small_cnn():
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, 2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


def fused_norms():
    # timm takes seconds to import, which the tests' subprocesses would each pay.
    from timm.layers import BatchNormAct2d, GroupNormAct, LayerNorm2d

    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        GroupNormAct(8, 2),
        nn.Conv2d(8, 8, 3, padding=1),
        LayerNorm2d(8),
        nn.Conv2d(8, 16, 3, 2, 1),
        BatchNormAct2d(16),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 4),
    )


def vit():
    import timm

    return timm.create_model("test_vit", img_size=32, num_classes=4, depth=3)


class Branching(nn.Module):
    """Its control flow depends on the data, so it cannot be traced."""

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x) if x.abs().max() < 1e6 else -self.body(x)


def segmenter(classes=3):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(16, classes, 1),
    )


NETWORKS = {
    "resnet": (TinyResNet, (3, 8, 8)),
    "mlp": (mlp, (6,)),
    "fused-norms": (fused_norms, (3, 8, 8)),
    "vit": (vit, (3, 32, 32)),
    "branching": (Branching, (6,)),
}


@torch.no_grad()
def filled(net, seed=0):
    """Non-trivial gains, shifts and statistics, and no layer left at zero."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in net.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("running_var"):
            tensor.copy_(1 + 0.3 * noise.tanh())
        elif tensor.ndim == 1:
            tensor.copy_(0.2 * noise + (0 if name.endswith(("bias", "running_mean")) else 1))
        elif tensor.ndim > 1:
            tensor.copy_(noise / tensor[0].numel() ** 0.5)
    return net.eval()


def batch(shape, size=5, seed=1):
    return torch.randn(size, *shape, generator=torch.Generator().manual_seed(seed))


def labelled(net, shape, size=48):
    """Labels that the network mostly agrees with."""
    x = batch(shape, size, seed=2)
    with torch.no_grad():
        logits = net(x)
    labels = logits.argmax(1)
    labels[::6] = (labels[::6] + 1) % logits.shape[1]
    return x, labels
