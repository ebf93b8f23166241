"""What Hugging Face's libraries give for a folder: the same outputs that `src/bin/probe.rs` writes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import sentence_transformers
import timm
import torch
import transformers
from PIL import Image

GREEDY_TOKENS = 6
# It has the tokens that the cases make the padding: 0, 1 and BERT's last.
IDS = torch.tensor([[2, 7, 0, 1, 9, 20, 11, 3], [2, 15, 5, 1, 8, 6, 13, 3]])
TEXTS = [" Hello World ", "the Lazy [SEP] dog jumps over the quick fox, and then some more words follow it", "dog"]
RANDOM = torch.Generator().manual_seed(0)
IMAGES = torch.randn(2, 3, 20, 37, generator=RANDOM)
# Rough enough to tell two filters apart. Its proportions leave an odd margin around most crops.
COARSE = Image.fromarray(torch.randint(40, 216, (11, 16, 3), dtype=torch.uint8, generator=RANDOM).numpy())
PICTURE = COARSE.resize((64, 43), Image.Resampling.BICUBIC)

CLASSES = {
    "language": transformers.AutoModelForCausalLM,
    "bert": transformers.AutoModel,
    "classifier": transformers.AutoModelForSequenceClassification,
}


@dataclass
class Outputs:
    tensors: dict[str, torch.Tensor]
    labels: list[str] | None = None
    # How far one level in 255 moves a prepared picture.
    level: float = 0.0


def load(kind: str, folder: Path) -> Any:
    return CLASSES[kind].from_pretrained(folder, dtype=torch.float32)


def labels_of(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def text_outputs(kind: str, model: Any) -> Outputs:
    def forward() -> torch.Tensor:
        return model(input_ids=IDS, return_dict=True)[0]

    model.eval()
    output = forward()
    tensors = {"output": output}
    table = model.get_input_embeddings().weight
    if table.requires_grad:
        tensors["gradient"] = torch.autograd.grad(output.sin().sum(), table)[0]
    if kind == "language":
        options = {"max_new_tokens": GREEDY_TOKENS, "do_sample": False, "eos_token_id": None}
        tokens = model.generate(input_ids=IDS[:1], attention_mask=torch.ones_like(IDS[:1]), **options)
        tensors["greedy"] = tokens[0, IDS.size(1) :]
    # Dropout can be compared where its rate is 0 or 1.
    model.train()
    training = forward()
    if training.equal(forward()):
        tensors["training"] = training
    return Outputs(tensors, labels_of(model.config) if kind == "classifier" else None)


def plain(kind: str) -> Callable[[Path], Outputs]:
    return lambda folder: text_outputs(kind, load(kind, folder))


def adapted(kind: str, base: Path) -> Callable[[Path], Outputs]:
    """Runs an adapter's folder on `base`."""

    def run(folder: Path) -> Outputs:
        model = peft.PeftModel.from_pretrained(load(kind, base), folder, is_trainable=True)
        return text_outputs(kind, model)

    return run


def automatic(kind: str, folder: Path) -> Outputs:
    """Runs an adapter on the model that its config names, as the class that its config names."""
    by_task = {
        "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
        "FEATURE_EXTRACTION": peft.AutoPeftModelForFeatureExtraction,
        "SEQ_CLS": peft.AutoPeftModelForSequenceClassification,
        None: peft.AutoPeftModel,
    }
    auto = by_task[peft.PeftConfig.from_pretrained(str(folder)).task_type]
    model = auto.from_pretrained(folder, dtype=torch.float32, is_trainable=True)
    return Outputs({"output": model.eval()(IMAGES).logits}) if kind == "resnet" else text_outputs(kind, model)


def sentences(folder: Path) -> Outputs:
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    return Outputs({"output": model.encode(TEXTS, convert_to_tensor=True)})


def level_of(prepare: Callable[[Image.Image], torch.Tensor]) -> float:
    white, black = (prepare(Image.new("RGB", PICTURE.size, colour)) for colour in ("white", "black"))
    return float((white - black).abs().max()) / 255


def transformers_resnet(folder: Path) -> Outputs:
    model = transformers.AutoModelForImageClassification.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)

    def prepare(picture: Image.Image) -> torch.Tensor:
        return processor(picture, return_tensors="pt").pixel_values[0]

    tensors = {"output": model(IMAGES, return_dict=True).logits, "picture": prepare(PICTURE)}
    return Outputs(tensors, labels_of(model.config), level_of(prepare))


def timm_resnet(folder: Path) -> Outputs:
    model: Any = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    names = model.pretrained_cfg.get("label_names")
    labels = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
    return Outputs({"output": model(IMAGES), "picture": prepare(PICTURE)}, labels, level_of(prepare))
