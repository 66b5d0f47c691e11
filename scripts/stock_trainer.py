"""The baseline of `deixis bench train`: transformers' Trainer with PEFT, set up as LLaVA-1.5's LoRA script is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from deixis.data.records import Exchange
from deixis.model.config import LoraSettings
from deixis.model.image import load_image
from deixis.model.nets.backbone import Backbone, load_backbone
from deixis.model.template import ChatTemplate

LORA = LoraSettings(rank=128, alpha=256)
LORA_RATE, PROJECTOR_RATE = 2e-4, 2e-5
_SAMPLES_PER_PASS = 16

Sample = tuple[str, Exchange]  # an image's path, and one question about it


def train_stock(
    source: str, samples: list[Sample], batch: int, dtype: torch.dtype, folder: Path, on_step: Callable[[], None]
) -> list[float]:
    """One pass over `samples` in order. Gives each step's loss."""
    backbone = load_backbone(source, None, dtype)
    model = backbone.model
    backbone.language.set_attn_implementation("sdpa")
    decoder = set(backbone.language.modules())
    linear = [
        name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear) and module in decoder
    ]
    lora = LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=linear)
    model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": adapters},
        {"params": list(backbone.projector.requires_grad_().parameters()), "lr": PROJECTOR_RATE},
    ]
    # On the whole model, checkpointing would also send a needless backward pass through the frozen tower.
    backbone.language.gradient_checkpointing_enable({"use_reentrant": False})

    each_pass = max(size for size in range(1, _SAMPLES_PER_PASS + 1) if batch % size == 0)
    on_gpu = torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=each_pass,
        gradient_accumulation_steps=batch // each_pass,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        dataloader_num_workers=4 if on_gpu else 0,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
    )
    arguments._n_gpu = int(on_gpu)  # one device, as on the other side

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step()

    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=_Collator(backbone, dtype),
        train_dataset=samples,
        callbacks=[Clock()],
        optimizers=(torch.optim.AdamW(groups, LORA_RATE, weight_decay=0, fused=True), None),
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class _Collator:
    """Padded batches in which each sample has its own copy of its image, preprocessed as on the other side."""

    def __init__(self, backbone: Backbone, dtype: torch.dtype) -> None:
        processor = backbone.processor
        self.tokenizer, self.prepare, self.dtype = processor.tokenizer, backbone.tower.prepare, dtype
        self.template = ChatTemplate.of(processor)
        image = backbone.image_text.replace(processor.image_token, processor.image_token * backbone.image_tokens)
        self.opening = self.template.image_opening.replace(processor.image_token, image)

    def __call__(self, samples: list[Sample]) -> dict[str, torch.Tensor]:
        prompts = [self.opening + exchange["question"] + self.template.before_answer for _, exchange in samples]
        texts = [
            prompt + exchange["answer"] + self.template.stop
            for prompt, (_, exchange) in zip(prompts, samples, strict=True)
        ]
        has_bos = self.opening.startswith(self.tokenizer.bos_token or "\0")
        batch = self.tokenizer(
            texts,
            add_special_tokens=not has_bos,
            padding=True,
            padding_side="right",
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        answer_starts = torch.tensor([len(prompt.rstrip(" ")) for prompt in prompts])
        labels = batch["input_ids"].masked_fill(batch.pop("offset_mapping")[..., 1] <= answer_starts[:, None], -100)
        pixels = torch.stack([self.prepare(load_image(path)) for path, _ in samples]).to(self.dtype)
        # Idefics3 has an axis for a sample's tiles.
        return {**batch, "labels": labels, "pixel_values": pixels[:, None] if self.prepare.fit == "stretch" else pixels}
