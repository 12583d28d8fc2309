"""A diffusers pipeline of Stable Diffusion 1.5's size, with random weights, for 20 steps. It needs `diffusers`."""

from typing import Any

import diffusers
import torch

import pipeline

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


def build() -> Any:
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_start=0.00085, beta_end=0.012)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    app = diffusers.StableDiffusionPipeline(
        vae=vae.eval(), unet=unet.eval(), scheduler=scheduler, requires_safety_checker=False, **absent
    )
    app.set_progress_bar_config(disable=True)
    return app.to(DEVICE, DTYPE)


def run(app: Any) -> Any:
    prompt, negative = torch.randn(2, 1, 77, 768).to(DEVICE, DTYPE)
    return app(prompt_embeds=prompt, negative_prompt_embeds=negative, num_inference_steps=20).images


if __name__ == "__main__":
    app = build()
    done = pipeline.accelerate(app, run, precision="fp16", output_dir="engines/diffusion", verbose=True)
    print(done.status, done.error, done.speedup, done.left)
