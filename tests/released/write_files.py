"""Writes, with the installed ditfuse, the files that tests/accelerate/test_stored.py opens.

Run it once for each new format, beside the oldest PyTorch and diffusers that are supported:
python -m released.write_files tests/released/format_N
"""

import sys
from pathlib import Path

import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

import ditfuse
from support.small_models import randomize

folder = Path(sys.argv[1])
torch.manual_seed(0)
block = randomize(FluxSingleTransformerBlock(16, 2, 8, mlp_ratio=1.0)).eval()
tables = (torch.randn(7, 8), torch.randn(7, 8))
inputs = (torch.randn(2, 4, 16), torch.randn(2, 3, 16), torch.randn(2, 16), tables)
with torch.no_grad():
    torch.save({"inputs": inputs, "stock_results": block(*inputs)}, folder / "example.pt")
torch.save(ditfuse.accelerate(block), folder / "block.pt")
program = torch.export.export(block, inputs, strict=True)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # It would hold the paths of whoever runs this.
torch.export.save(program, folder / "block.pt2")
