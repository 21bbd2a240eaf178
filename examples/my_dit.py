"""A DiT written by hand, with nothing in it for ditfuse. Run it to see what `accelerate` finds."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ditfuse


def normalize(x: Tensor) -> Tensor:
    wide = x.float()
    centered = wide - wide.mean(-1, keepdim=True)
    return (centered / (centered.square().mean(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = (nn.RMSNorm(width // heads, eps=1e-6) for _ in range(2))
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        parts = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = parts
        packed = self.qkv(normalize(x) * (1 + scale) + shift)
        q, k, v = packed.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + gate * self.out(attended)
        result: Tensor = x + mlp_gate * self.mlp(normalize(x) * (1 + mlp_scale) + mlp_shift)
        return result

    def mlp(self, x: Tensor) -> Tensor:
        a, b = self.up(x).chunk(2, -1)
        result: Tensor = self.down(F.silu(a) * b)
        return result


class MyDiT(nn.Module):
    def __init__(
        self, channels: int = 16, width: int = 256, heads: int = 4, depth: int = 4
    ) -> None:
        super().__init__()
        self.config = SimpleNamespace(channels=channels, head_size=width // heads, depth=depth)
        self.embed, self.embed_time = nn.Linear(channels, width), nn.Linear(1, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, channels)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        frequencies = torch.logspace(0, -4, self.config.head_size // 2, device=x.device)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        tables = angles.cos(), angles.sin()
        x, condition = self.embed(x), self.embed_time(t[:, None].to(x.dtype))
        for block in self.blocks:
            x = block(x, condition, *tables)
        result: Tensor = self.project(self.norm(x))
        return result


@torch.no_grad()
def main() -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, x, t = MyDiT().eval(), torch.randn(2, 256, 16), torch.rand(2)
    ditfuse.accelerate(model)(x, t)
    print(ditfuse.explain(model))
    print(ditfuse.compare(model, lambda: model(x, t)))


if __name__ == "__main__":
    main()
