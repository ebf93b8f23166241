"""Checks that Sintered's pretrained models give what PyTorch's give in f32, and that those load what Sintered saves."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from pretrained import GPT2, MINILM, RESNET, SMOLLM, folder, output_of, parser

TOLERANCE = 1e-4
GREEDY_TOKENS = 64
# The first is the shortest, so that it is padded in a batch.
TEXTS = ["Tell me a long story about a lighthouse.", "Why is the sky blue by day, but red at dusk? Ünïcode 🦀 too."]

# What is compared, our result, theirs, and how far apart they may be as a share of the largest of theirs.
Checks = Iterator[tuple[str, torch.Tensor, torch.Tensor, float]]
Run = Callable[[str], dict[str, torch.Tensor]]


def resnet(model: Path, work: Path, run: Run) -> Checks:
    theirs, reloaded = timm.create_model(f"local-dir:{model}", pretrained=True).eval(), work / "saved"
    images = torch.randn(2, 3, 224, 224)
    save_file({"images": images}, work / "input.safetensors")
    coarse = Image.fromarray(torch.randint(30, 226, (30, 40, 3), dtype=torch.uint8).numpy())
    picture = coarse.resize((641, 480), Image.Resampling.BILINEAR)
    picture.save(work / "input.png")
    ours, logits = run("resnet"), theirs(images)
    yield "logits", ours["logits"], logits, TOLERANCE
    yield "compiled logits", ours["compiled logits"], logits, TOLERANCE
    prepared = timm.data.create_transform(**timm.data.resolve_data_config(model=theirs))(picture)
    yield "prepared picture", ours["picture"], prepared, 1.2 / 255 / 0.224 / prepared.abs().max().item()
    yield "saved model", timm.create_model(f"local-dir:{reloaded}", pretrained=True).eval()(images), logits, 0


def encoder(model: Path, work: Path, run: Run) -> Checks:
    def states(source: Path) -> tuple[Any, torch.Tensor]:
        tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXTS, padding=True, return_tensors="pt")
        return tokens, transformers.AutoModel.from_pretrained(source)(**tokens).last_hidden_state

    ours, (tokens, hidden) = run("encoder"), states(model)
    yield "ids", ours["ids"], tokens.input_ids, 0
    yield "hidden states", ours["hidden"], hidden, TOLERANCE
    yield "compiled hidden states", ours["compiled hidden"], hidden, TOLERANCE
    summed = (hidden * tokens.attention_mask[..., None]).sum(1)
    yield "sentence vectors", ours["sentences"], torch.nn.functional.normalize(summed), TOLERANCE
    yield "saved model", states(work / "saved")[1], hidden, TOLERANCE


def causal(source: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def language(model: Path, work: Path, run: Run) -> Checks:
    def prompt(source: Path) -> torch.Tensor:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        if tokenizer.chat_template is None:
            return torch.tensor([tokenizer(TEXTS[0]).input_ids])
        chat = [{"role": "user", "content": TEXTS[0]}]
        return torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)])

    ours, theirs, ids = run("language"), causal(model), prompt(model)
    logits = theirs(ids).logits
    yield "ids", ours["ids"], ids, 0
    yield "logits", ours["logits"], logits, TOLERANCE
    theirs.generation_config.eos_token_id = None
    greedy = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=GREEDY_TOKENS, do_sample=False)
    yield f"{GREEDY_TOKENS} greedy tokens", ours["greedy"], greedy[:, ids.size(1) :], 0
    yield "the same, padded in a batch", ours["batched greedy"], greedy[:, ids.size(1) :], 0
    yield "saved model", causal(work / "saved")(prompt(work / "saved")).logits, logits, TOLERANCE


def lora(model: Path, work: Path, run: Run) -> Checks:
    ours, base = run("lora"), causal(model)
    plain = base(ours["ids"]).logits
    adapted = peft.PeftModel.from_pretrained(base, work / "saved")(ours["ids"]).logits
    if (adapted - plain).abs().max() < 100 * TOLERANCE * plain.abs().max():
        raise AssertionError("the adapter changes too little for the comparison to show anything")
    yield "PEFT's logits with our adapter", ours["logits"], adapted, TOLERANCE
    # With no dtype given, `transformers` rounds the weights to that of the saved config.
    merged = transformers.AutoModelForCausalLM.from_pretrained(work / "merged")
    yield "saved merged model", merged(ours["ids"]).logits, adapted, TOLERANCE


CASES: dict[str, tuple[str, Callable[[Path, Path, Run], Checks]]] = {
    "resnet": (RESNET, resnet),
    "minilm": (MINILM, encoder),
    "gpt2": (GPT2, language),
    "smollm": (SMOLLM, language),
    "gpt2-lora": (GPT2, lora),
    "smollm-lora": (SMOLLM, lora),
}


def check(case: str, ours: Path, work: Path) -> bool:
    """Prints a line for each comparison, and gives whether all agree."""
    name, checks = CASES[case]
    model, passed = folder(name), True
    (work / "input.txt").write_text("\n".join(TEXTS), encoding="utf-8")

    def run(kind: str) -> dict[str, torch.Tensor]:
        output_of(ours, kind, model, "outputs", work)
        return dict(load_file(work / "output.safetensors"))

    for what, got, want, tolerance in checks(model, work, run):
        error = ((got - want).abs().max() / want.abs().max()).item() if got.shape == want.shape else float("inf")
        print(f"{case:12} {what:32} {error:8.1e}  {'ok' if error <= tolerance else 'DIFFERS'}", flush=True)
        passed &= error <= tolerance
    return passed


def main() -> None:
    args = parser(__doc__, ["all", *CASES]).parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    passed = True
    for case in CASES if "all" in args.cases else args.cases:
        with tempfile.TemporaryDirectory() as work:
            passed &= check(case, args.ours, Path(work))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
