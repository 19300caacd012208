"""Seeds that start as the identity: `y + out(hidden(source))`, with `out` at zero.

Each works on a grid, [batch, *positions, width], so one blueprint serves vectors, tokens, and 1-D and 2-D maps.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import Blueprints, Branch, Layout, Onward, Rules, Site

RANK = 8
POOLED_SIDE = 4  # a map that feeds a vector keeps this many positions along each side

# A seed joins at once, and has no time limit. Any gain, however small, earns its place; a loss at the end does not.
IDENTITY_RULES = Rules(
    training_epochs=0,
    min_gradient_ratio=0.0,
    blending_epochs=1,
    min_contribution_points=0.0,
    min_cull_age=1,
    stage_limit_epochs=0,
    embargo_epochs=1,
    cull_harmful=True,
)


class Convolution(nn.Module):
    """A kernel of 3 over a grid's positions. Where the host may be causal, a 1-D kernel looks only backwards."""

    def __init__(self, source: Layout, width: int, causal: bool, groups: int = 1) -> None:
        super().__init__()
        kind = nn.Conv2d if len(source.positions) == 2 else nn.Conv1d
        self.causal = causal and kind is nn.Conv1d
        self.conv = kind(source.width, width, 3, padding=0 if self.causal else 1, groups=groups)

    def forward(self, grid: Tensor) -> Tensor:
        x = grid.movedim(-1, 1)
        return self.conv(F.pad(x, (2, 0)) if self.causal else x).movedim(1, -1)


class Attention(nn.Module):
    def __init__(self, inputs: int, width: int, causal: bool) -> None:
        super().__init__()
        self.qkv = nn.Linear(inputs, 3 * width)
        self.heads = math.gcd(width, max(2, width // 64))
        self.causal = causal

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [batch, heads, tokens, dims]
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)


def pool(grid: Tensor, positions: Sequence[int]) -> Tensor:
    if any(isinstance(size, torch.SymInt) for size in (*grid.shape[1:-1], *positions)):  # an export with free sizes
        for axis, size in enumerate(positions, 1):
            grid = (grid.movedim(axis, -1) @ pooling_matrix(grid.shape[axis], size, grid)).movedim(-1, axis)
        return grid
    function = F.adaptive_avg_pool2d if len(positions) == 2 else F.adaptive_avg_pool1d
    return function(grid.movedim(-1, 1), tuple(positions)).movedim(1, -1)  # type: ignore[arg-type]


def pooling_matrix(inputs: int, outputs: int, like: Tensor) -> Tensor:
    """[inputs, outputs]: adaptive average pooling along one axis, which ONNX has only for fixed sizes."""
    i = torch.arange(inputs, device=like.device)[:, None]
    j = torch.arange(outputs, device=like.device)
    overlaps = ((i + 1) * outputs > j * inputs) & (i * outputs < (j + 1) * inputs)
    return overlaps.to(like.dtype) / overlaps.to(like.dtype).sum(0)


class IdentitySeed(nn.Module):
    """`out(hidden(source))`, where `hidden` maps [batch, *positions, source width] to `hidden_width` features.

    `out` starts at zero. Before it, a bypass brings its source's positions to those of the slot.
    """

    def __init__(self, hidden: nn.Module, hidden_width: int, source: Layout, target: Layout) -> None:
        super().__init__()
        self.hidden = hidden
        self.pooled = ()
        if source.positions and not target.positions:
            self.pooled = (1,) if source.kind == "tokens" else tuple(min(n, POOLED_SIDE) for n in source.positions)  # type: ignore[assignment]
        self.same_positions = source.positions == target.positions
        self.out = nn.Linear(hidden_width * math.prod(self.pooled), target.width)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, source: Tensor, positions: Sequence[int]) -> Tensor:
        hidden = self.hidden(source)
        if self.pooled:
            hidden = pool(hidden, self.pooled).flatten(1)
        elif hidden.ndim - 2 != len(positions):  # pixels to patches; a class token before them gets their mean
            side = math.isqrt(positions[0])
            patches = pool(hidden, (side, side)).flatten(1, 2)
            hidden = torch.cat([patches.mean(1, keepdim=True).expand(-1, positions[0] - side**2, -1), patches], 1)
        elif not self.same_positions or hidden.shape[1:-1] != tuple(positions):
            hidden = pool(hidden, positions)
        return self.out(hidden)


# Each of these gives the hidden layers for a source and a site, and their width.
Hidden = Callable[[Layout, Site], tuple[nn.Module, int]]


def low_rank(source: Layout, site: Site) -> tuple[nn.Module, int]:
    rank = RANK // 2 if site.paired else RANK
    return nn.Linear(source.width, rank, bias=False), rank


def low_rank_conv(source: Layout, site: Site) -> tuple[nn.Module, int]:
    return Convolution(source, RANK, site.causal), RANK


def adapter(source: Layout, site: Site) -> tuple[nn.Module, int]:
    width = max(RANK, site.layout.width // 8)
    return nn.Sequential(nn.Linear(source.width, width), nn.GELU()), width


def mlp(source: Layout, site: Site) -> tuple[nn.Module, int]:
    width = max(2 * RANK, site.layout.width)
    return nn.Sequential(nn.Linear(source.width, width), nn.GELU()), width


def conv(source: Layout, site: Site) -> tuple[nn.Module, int]:
    width = 2 * RANK if site.layout.kind == "vector" else max(2 * RANK, site.layout.width // 2)
    return nn.Sequential(Convolution(source, width, site.causal), nn.GELU()), width


def depthwise(source: Layout, site: Site) -> tuple[nn.Module, int]:
    return nn.Sequential(Convolution(source, source.width, site.causal, groups=source.width), nn.GELU()), source.width


def attention(source: Layout, site: Site) -> tuple[nn.Module, int]:
    width = max(RANK, site.layout.width // 4 * 2)
    return Attention(source.width, width, site.causal), width


def build(hidden: Hidden, bypass: bool, site: Site) -> nn.Module:
    source = site.read_layout(bypass)
    return IdentitySeed(*hidden(source, site), source, site.layout)


def may_mix(layout: Layout, site: Site) -> bool:
    """A seed cannot see a host's masks or caches, so it mixes a sequence's positions only where there are none."""
    return layout.kind == "map2d" or (layout.kind != "vector" and not site.masked)


def anywhere(site: Site) -> bool:
    return True


def has_neighbours(site: Site) -> bool:
    return may_mix(site.layout, site) and max(site.layout.positions) > 1


def has_tokens(site: Site) -> bool:
    return site.layout.kind == "tokens" and has_neighbours(site)


def has_source(site: Site) -> bool:
    source, target = site.source_layout, site.layout
    if source is None or len(source.positions) < len(target.positions):
        return False
    return source.positions == target.positions or may_mix(source, site)


def source_has_neighbours(site: Site) -> bool:
    source = site.source_layout
    return source is not None and has_source(site) and may_mix(source, site) and max(source.positions) > 1


def branch(hidden: Hidden, fits: Callable[[Site], bool], kind: str, sees: int = 1, bypass: bool = False) -> Branch:
    nonlinear = hidden not in (low_rank, low_rank_conv)
    return Branch(functools.partial(build, hidden, bypass), fits, kind, sees, bypass, nonlinear)


BRANCHES: Mapping[str, Branch] = MappingProxyType(
    {
        "identity.low_rank": branch(low_rank, anywhere, "linear"),
        "identity.adapter": branch(adapter, anywhere, "linear"),
        "identity.mlp": branch(mlp, anywhere, "linear"),
        "identity.conv": branch(conv, has_neighbours, "conv", 3),
        "identity.depthwise": branch(depthwise, has_neighbours, "conv", 3),
        "identity.attention": branch(attention, has_tokens, "attention", 32),
        "identity.bypass_low_rank": branch(low_rank, has_source, "linear", bypass=True),
        "identity.bypass_low_rank_conv": branch(low_rank_conv, source_has_neighbours, "conv", 3, bypass=True),
        "identity.bypass_mlp": branch(mlp, has_source, "linear", bypass=True),
        "identity.bypass_conv": branch(conv, source_has_neighbours, "conv", 3, bypass=True),
    }
)


def onward_offers(branches: Blueprints) -> dict[str, Onward]:
    return {
        f"{name}_onward": Onward(b.build, b.fits, b.kind, b.receptive_field, b.bypass, b.nonlinear, of=name)
        for name, b in branches.items()
        if isinstance(b, Branch)
    }
