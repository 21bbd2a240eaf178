"""Fine-tunes a LoRA on a small random Wan, stock and accelerated, and prints both losses."""

import copy

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

import ditfuse

STEPS = 40


def finetune(model: torch.nn.Module, video: torch.Tensor, prompt: torch.Tensor) -> list[float]:
    """Flow matching on one batch: from a noised video, predict the way to the noise."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    torch.manual_seed(1)
    losses = []
    for _ in range(STEPS):
        noise = torch.randn_like(video)
        level = torch.rand(len(video), device=video.device)
        noised = torch.lerp(video, noise, level.view(-1, 1, 1, 1, 1))
        predicted = model(noised, 1000 * level, prompt).sample
        loss = torch.nn.functional.mse_loss(predicted, noise - video)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        stock = WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=64, ffn_dim=256, num_layers=2, text_dim=32
        )
        video, prompt = torch.randn(1, 16, 1, 1, 1).expand(2, -1, 3, 8, 8), torch.randn(2, 6, 32)
    stock.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    accelerated = ditfuse.accelerate(copy.deepcopy(stock))

    print("step  stock   accelerated")
    curves = [finetune(model, video, prompt) for model in (stock, accelerated)]
    for step, (stock_loss, accelerated_loss) in enumerate(zip(*curves, strict=True), 1):
        print(f"{step:4}  {stock_loss:.4f}  {accelerated_loss:.4f}")


if __name__ == "__main__":
    main()
