"""The files that `config_keys.py` changes, the keys that Python reads from each, and the values to try."""

import dataclasses
import inspect
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

import python_side
from asking import FIXTURES, edit
from python_side import Outputs

ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
RATES = [0.0, 1.0]
ACTIVATIONS = ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish", "mish"]
STATISTICS = [[0.2, 0.3, 0.4], [0.3], 0.3]
PROCESSORS = ["ConvNextImageProcessor", "ConvNextImageProcessorFast", "ConvNextImageProcessorPil", "ViTImageProcessor"]

# Values beside those that any key is tried with.
VALUES: dict[str, list[Any]] = {
    "activation_function": ACTIVATIONS,
    "architectures": [["BertForTokenClassification"], ["BertForCausalLM"], ["Other"]],
    "attention_dropout": RATES,
    "attention_probs_dropout_prob": RATES,
    "attn_implementation": ["eager"],
    "attn_pdrop": RATES,
    "auto_map": [{"AutoModel": "custom.Model"}],
    "bias": ["all", "lora_only"],
    "classifier_dropout": RATES,
    "crop_mode": ["squash", "border"],
    "crop_pct": [0.6, 0.7, 0.9, 1.0],
    "crop_size": [11, 40, {"height": 9, "width": 14}],
    "default_prompt_name": ["document", "other", "absent"],
    "dtype": ["float16"],
    "embd_pdrop": RATES,
    "exclude_modules": [["down_proj"], ["k_proj"], ".*1.*"],
    "feature_extractor_type": ["ConvNextFeatureExtractor", "ViTFeatureExtractor"],
    "global_pool": ["max"],
    "hidden_act": ACTIVATIONS,
    "hidden_dropout_prob": RATES,
    "id2label": [{"0": "a", "1": "b", "2": "c"}, {"3": "d", "0": "a", "1": "b", "2": "c"}],
    "image_mean": STATISTICS,
    "image_processor_type": PROCESSORS,
    "image_std": STATISTICS,
    "init_lora_weights": ["gaussian", "eva", "orthogonal", "olora", "pissa"],
    "input_size": [[3, 17, 17], [3, 16, 20]],
    "interpolation": ["bilinear", "nearest"],
    "label_names": [list("abcde"), dict(zip("43210", "abcde", strict=True))],
    "labels": [list("abcde")],
    "layer_norm_eps": [0.1],
    "layer_norm_epsilon": [0.1],
    "layer_types": [["full_attention"] * 2, ["sliding_attention"] * 2],
    "layers_pattern": ["layers", ["h"]],
    "layers_to_transform": [0, [1], [0, 1], []],
    "lora_dropout": RATES,
    "max_seq_length": [4, 32],
    "mean": STATISTICS,
    "model_type": ["CrossEncoder"],
    "module_input_name": ["token_embeddings"],
    "module_output_name": ["other"],
    "modules_to_save": [[], ["score"]],
    "num_attention_heads": [1, 2, 4, 6],
    "n_head": [1, 2, 4, 6],
    "num_labels": [2, 4],
    "original_max_position_embeddings": [8, 64],
    "pad_size": [{"height": 40, "width": 40}],
    "pad_token_id": [0, 1, -1, 20],
    "partial_rotary_factor": [0.5],
    "pooling_mode": ["cls", "max", "mean", "lasttoken", ["max"], ["cls", "mean"]],
    "problem_type": ["regression", "multi_label_classification"],
    "prompts": [{"query": "The [SEP]"}, {"query": None}, {"query": "hel"}],
    "resample": [0, 1, 2],
    "rescale_factor": [1 / 128],
    "resid_pdrop": RATES,
    "rms_norm_eps": [0.1],
    "rope_parameters": [{}, {"rope_theta": 50.0}, ROPE],
    "rope_scaling": [{}, {"type": "linear", "factor": 2.0}, {"type": "dynamic", "factor": 2.0}, ROPE],
    "rope_theta": [50.0],
    "rope_type": ["default", "linear", "dynamic", "yarn"],
    "similarity_fn_name": ["dot"],
    "size": [15, 384, {"shortest_edge": 20}, {"shortest_edge": 20, "longest_edge": 22}, {"height": 9, "width": 9}],
    "std": STATISTICS,
    "target_modules": [["q_proj"], ["q_proj", "down_proj", "k_proj"], ".*(q|down)_proj", ".*q_proj", "all-linear"],
    "task_type": ["CAUSAL_LM", "FEATURE_EXTRACTION"],
    "torch_dtype": ["float16"],
    "transformers_weights": ["other.safetensors"],
    "truncate_dim": [5, 99],
    "type": ["linear"],
}


@dataclass
class Subject:
    """One file or one section of it, in a folder that is copied for each case."""

    name: str
    kind: str
    folder: Path
    file: str
    # The names in `keys.rs` of the lists that apply.
    lists: list[str]
    run: Callable[[Path], Outputs]
    # Those that Python reads.
    keys: set[str]
    section: str | None = None
    # The model under it, if the folder is an adapter's.
    base: Path | None = None


def fields(cls: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}


def parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters) - {"self", "model_name_or_path"}


def keys_of_transformers(run: Callable[[Path], Outputs], folder: Path) -> set[str]:
    """The fields of a model's config, and every other attribute that a run looks for in it."""
    cls, seen = type(transformers.AutoConfig.from_pretrained(folder)), set()
    original = transformers.PreTrainedConfig.__getattribute__

    def spy(config: Any, key: str) -> Any:
        seen.add(key)
        return original(config, key)

    with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", spy):
        run(folder)
    sought = {key for key in seen if not key.startswith("_") and not hasattr(cls, key)}
    of_generation = set(vars(transformers.GenerationConfig())) - {"pad_token_id", "use_cache"}
    return (fields(cls) | set(cls.attribute_map) | sought) - of_generation


def copy(root: Path, name: str, fixture: str, changes: dict[str, dict[str, Any]]) -> Path:
    """A stored model, with changes to some of its files."""
    folder = Path(shutil.copytree(FIXTURES / fixture, root / name, ignore=shutil.ignore_patterns("expected.*")))
    for file, keys in changes.items():
        (folder / file).parent.mkdir(exist_ok=True)
        edit(folder / file, keys)
    return folder


def models(root: Path) -> Iterable[Subject]:
    """Their rates of dropout start at 0, so that training can be compared."""
    bert = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    gpt2 = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    cases = [
        ("bert", "classifier", bert, ["BERT"]),
        ("gpt2", "language", gpt2, ["LANGUAGE_MODEL", "GPT2"]),
        ("llama", "language", {}, ["LANGUAGE_MODEL", "LLAMA"]),
    ]
    for name, kind, changes, lists in cases:
        folder, run = copy(root, name, name, {"config.json": changes}), python_side.plain(kind)
        weights = load_file(folder / "model.safetensors")
        save_file({key: weight * 0.5 for key, weight in weights.items()}, folder / "other.safetensors")
        yield Subject(name, kind, folder, "config.json", ["MODEL", *lists], run, keys_of_transformers(run, folder))
    keys = set(transformers.modeling_rope_utils.RopeParameters.__annotations__)
    yield Subject("rope", kind, folder, "config.json", ["ROPE"], run, keys, "rope_parameters")


def resnets(root: Path) -> Iterable[Subject]:
    file, run = "preprocessor_config.json", python_side.transformers_resnet
    folder = copy(root, "resnet", "transformers-resnet", {file: {"size": 24, "crop_size": 13}})
    keys = keys_of_transformers(run, folder)
    yield Subject("resnet", "resnet", folder, "config.json", ["MODEL", "RESNET"], run, keys)
    keys = set(transformers.ConvNextImageProcessor.valid_kwargs.__annotations__)
    yield Subject("preprocessor", "resnet", folder, file, ["PREPROCESSOR"], run, keys)
    folder = copy(root, "cropped", "transformers-resnet", {file: {"size": 24, "crop_size": 13, "do_center_crop": True}})
    yield Subject("cropped", "resnet", folder, file, ["PREPROCESSOR"], run, keys)

    folder, run = copy(root, "timm", "timm-resnet", {}), python_side.timm_resnet
    keys = fields(timm.models.PretrainedCfg)
    yield Subject("timm", "resnet", folder, "config.json", ["TIMM"], run, set())
    yield Subject("timm-pretrained", "resnet", folder, "config.json", ["TIMM_PRETRAINED"], run, keys, "pretrained_cfg")
    keys = parameters(timm.models.ResNet)
    yield Subject("timm-args", "resnet", folder, "config.json", ["TIMM_ARGS"], run, keys, "model_args")

    # The flat form has no `model_args`, so it takes a whole ResNet-18.
    trained = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    folder = root / "timm-flat"
    folder.mkdir()
    save_file(timm.create_model("resnet18", num_classes=5).half().state_dict(), folder / "model.safetensors")
    edit(folder / "config.json", trained | {"architecture": "resnet18"})
    yield Subject("timm-flat", "resnet", folder, "config.json", [], run, {"labels", "mean", "input_size", "crop_pct"})


def sentence_encoders(root: Path) -> Iterable[Subject]:
    model, transformer = "config_sentence_transformers.json", "sentence_bert_config.json"
    pooling, normalize = "1_Pooling/config.json", "2_Normalize/config.json"
    changes: dict[str, dict[str, Any]] = {
        model: {"prompts": {"query": "hello there ", "other": "fox "}, "default_prompt_name": "query"},
        pooling: {"word_embedding_dimension": 12, "include_prompt": False},
        normalize: {},
        "tokenizer_config.json": {"do_lower_case": False},
    }
    folder, run = copy(root, "sentences", "bert", changes), python_side.sentences
    steps = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([step | {"name": str(at)} for at, step in enumerate(steps)]))
    loaded = SentenceTransformer(str(folder), device="cpu", truncate_dim=3)
    files = [
        (model, "SENTENCE_MODEL", set(loaded._get_model_config())),
        (transformer, "SENTENCE_TRANSFORMER", parameters(Transformer.__init__)),
        (pooling, "POOLING", parameters(Pooling.__init__)),
        (normalize, "NORMALIZE", parameters(Normalize.__init__)),
    ]
    for file, keys_name, keys in files:
        yield Subject(keys_name.lower(), "sentences", folder, file, [keys_name], run, keys)

    # The same as the installed version saves it.
    loaded.save(str(root / "resaved"), create_model_card=False)
    yield Subject("resaved", "sentences", root / "resaved", transformer, ["SENTENCE_TRANSFORMER"], run, set())


def adapters(root: Path) -> Iterable[Subject]:
    """The first has each of its keys changed, and the others only those about ties and tasks."""
    llama = {"target_modules": ["q_proj", "down_proj"]}
    gpt2 = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
    cases: list[tuple[str, str, dict[str, Any]]] = [
        ("llama", "language", llama | {"modules_to_save": ["norm"]}),
        ("llama", "language", llama | {"modules_to_save": ["embed_tokens"]}),
        ("llama", "language", llama | {"modules_to_save": ["lm_head"]}),
        ("llama", "language", llama | {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", "language", llama | {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("llama", "language", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", "language", {"target_modules": "all-linear"}),
        ("llama", "language", llama | {"layers_to_transform": [1], "layers_pattern": "layers"}),
        ("gpt2", "language", gpt2 | {"modules_to_save": ["wte", "attn.c_proj", "c_fc"]}),
        ("gpt2", "language", gpt2 | {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("bert", "classifier", {"task_type": "SEQ_CLS"}),
    ]
    for at, (name, kind, options) in enumerate(cases):
        base, folder = copy(root, f"base-{at}", name, {}), root / f"adapter-{at}"
        model = peft.get_peft_model(python_side.load(kind, base), peft.LoraConfig(r=4, **options))
        for param in model.parameters():
            if param.requires_grad:
                param.data.add_(torch.randn_like(param) * 0.2)
        model.save_pretrained(str(folder))
        lists, keys = ([], {"ensure_weight_tying", "modules_to_save"}) if at else (["ADAPTER"], fields(peft.LoraConfig))
        run = python_side.adapted(kind, base)
        yield Subject(folder.name, kind, folder, "adapter_config.json", lists, run, keys, base=base)


GROUPS = {"models": models, "resnets": resnets, "sentences": sentence_encoders, "adapters": adapters}

# Adapters that Sintered makes, and that PEFT must load by their config alone.
OUR_ADAPTERS: list[tuple[str, str, dict[str, Any]]] = [
    ("llama", "language", {}),
    ("llama", "language", {"targets": ["q_proj", "lm_head"]}),
    ("llama", "language", {"also_train": ["embed_tokens"]}),
    ("llama", "language", {"also_train": ["lm_head"]}),
    ("llama", "language", {"also_train": ["embed_tokens", "lm_head"]}),
    ("llama", "language", {"also_train": ["embed_tokens"], "ensure_weight_tying": True}),
    ("gpt2", "language", {"also_train": ["wte", "c_proj", "c_fc"]}),
    ("gpt2", "language", {"also_train": ["wte"], "ensure_weight_tying": True}),
    ("bert", "bert", {}),
    ("bert", "classifier", {"new_head": True}),
    ("bert", "classifier", {"new_head": True, "targets": ["query"]}),
    ("bert", "classifier", {"new_head": True, "also_train": ["classifier"]}),
    ("transformers-resnet", "resnet", {}),
    ("transformers-resnet", "resnet", {"also_train": ["layer4", "bn1"]}),
]
