"""Changes each key that `transformers` reads from a tokenizer's files, one at a time, for each class of tokenizer.

Sintered must give Python's ids and text, also from what it saves, or refuse a key that is listed as not implemented.
With `--hub`, some real tokenizers are downloaded and compared too.
"""

import inspect
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from asking import Score, ask, edit, is_refusal, parser

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
Changes = dict[str, dict[str, Any]]

CORPUS = ["Hello world, it's the café . I do n't know ? We 've 12 ' a ' \uff26 日本 !", "the quick fox\nHÉLLO  there"]
TEXTS = [
    "Hello café, <s> the <new>x a <new> [MASK] <NEW>日本 e\u0301",
    " the  quick\tfox 1234 HÉLLO \uff26\n",
    "</s>the<|endoftext|> <unk> [SEP] <pad> <mask> <old> 🦀<extra_id_1><two>",
    "I do n't know ? it ' s ' a ' . We 've",
    "",
]
LIMIT = 12
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "<|endoftext|>", "<old>"]
# Each class, and the kind of vocabulary that it gets.
CLASSES = {
    "BertTokenizer": "wordpiece",
    "DistilBertTokenizer": "wordpiece",
    "MPNetTokenizer": "wordpiece",
    "GPT2Tokenizer": "bytes",
    "GPTNeoXTokenizer": "bytes",
    "Qwen2Tokenizer": "bytes",
    "RobertaTokenizer": "bytes",
    "LlamaTokenizer": "pieces",
    "CodeLlamaTokenizer": "pieces",
    "GemmaTokenizer": "pieces",
    "XLMRobertaTokenizer": "unigram",
    "T5Tokenizer": "unigram",
}
HUB = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "facebook/bart-large-cnn",
    "google-t5/t5-small",
    "google/flan-t5-small",
]


def token(content: str, **flags: bool) -> dict[str, Any]:
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content} | off | flags


def typed(content: str, **flags: bool) -> dict[str, Any]:
    return {"__type": "AddedToken", "content": content} | flags


NAMES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask", "image", "prefix", "middle", "suffix", "eot", "fill"]
EXTRAS = [[], ["<new>", "<two>"], [typed("<new>", lstrip=True)], None]
FLAGS = ["single_word", "lstrip", "rstrip", "normalized", "special"]
FOR_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# The values that are tried for each key of `tokenizer_config.json`.
HONOURED: dict[str, list[Any]] = {
    **{f"{name}_token": ["<new>", "the", typed("<new>", lstrip=True), None] for name in NAMES},
    "add_prefix_space": [True, False, None],
    "added_tokens_decoder": [
        {},
        *({"999": token("<new>", **{flag: True})} for flag in FLAGS),
        {"1000": token("<two>"), "999": token("<new>"), "2": token("</s>", lstrip=True)},
        {"999": {"content": "<new>"}},
    ],
    "additional_special_tokens": EXTRAS,
    "chat_template": ["{{ messages[0].content }}", [{"name": "default", "template": "{{ unk_token }} the"}]],
    "clean_up_tokenization_spaces": [True, False, None],
    FOR_BPE: [True],
    "do_lower_case": [True, False],
    "extra_ids": [0, 3],
    "extra_special_tokens": [*EXTRAS, {}, {"image_token": "<new>"}],
    "legacy": [True, False, None],
    "model_input_names": [["input_ids", "attention_mask"], ["input_ids", "token_type_ids", "attention_mask"]],
    "model_specific_special_tokens": [{"image_token": "<new>"}, {}],
    "padding_side": ["left", "right", "up"],
    "split_special_tokens": [True, False],
    "strip_accents": [True, False, None],
    "tokenize_chinese_chars": [True, False],
    "tokenizer_class": ["PreTrainedTokenizerFast", "TokenizersBackend"],
    "truncation_side": ["left", "right", "up"],
}
REFUSED: dict[str, Any] = {
    "auto_map": {"AutoTokenizer": ["own.Slow", "own.Fast"]},
    "fast_tokenizer_files": ["tokenizer.4.0.json"],
    "gguf_file": "model.gguf",
    "init_inputs": [{"a": 0}],
    "sanitize_control_tokens": True,
    "tokenizer_object": "a",
    "tokenizer_padding": {"length": 3},
    "tokenizer_truncation": {"max_length": 3},
    "post_processor": "a",
    "_json_padding": {"length": 3},
    "_json_truncation": {"max_length": 3},
    "_spm_precompiled_charsmap": "a",
}
# These change nothing that Sintered computes from a small `tokenizer.json`, and it must accept them.
HARMLESS: dict[str, Any] = {
    "add_bos_token": True,
    "add_eos_token": True,
    "backend": "sentencepiece",
    "chat_control_tokens": ["<s>"],
    "errors": "ignore",
    "files_loaded": ["a"],
    "fix_mistral_regex": True,
    "max_len": 5,
    "max_length": 5,
    "merges": [],
    "model_max_length": 5,
    "name_or_path": "a",
    "pad_to_multiple_of": 7,
    "pad_token_type_id": 1,
    "processor_class": "A",
    "response_schema": {},
    "response_template": {},
    "stride": 2,
    "tokenizer": "a",
    "tokenizer_file": "a",
    "trim_offsets": False,
    "truncation_strategy": "only_first",
    "unk_id": 2,
    "use_default_system_prompt": True,
    "verbose": False,
    "vocab": {},
    "vocab_file": "a",
    # `transformers` does not read these.
    "do_basic_tokenize": False,
    "never_split": ["the"],
    "some_new_key": True,
}
CUT_LEFT = {"direction": "Left", "max_length": 5, "strategy": "OnlyFirst", "stride": 0}
PAD_LEFT = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 2, "pad_type_id": 1, "pad_token": "</s>"}
# Keys of the other files, and keys that act together.
OTHERS: list[Changes] = [
    {CONFIG: {"clean_up_tokenization_spaces": True, FOR_BPE: True}},
    {CONFIG: {"legacy": True, "add_prefix_space": False}},
    {CONFIG: {"eos_token": "<new>", "added_tokens_decoder": {"999": token("<new>", normalized=True)}}},
    {CONFIG: {"additional_special_tokens": ["<new>"], "extra_special_tokens": {}}},
    {CONFIG: {"additional_special_tokens": ["<new>"], "extra_special_tokens": ["<two>"]}},
    {CONFIG: {"additional_special_tokens": ["<new>"], "extra_special_tokens": {"image_token": "<two>"}}},
    {CONFIG: {"eos_token": "<two>"}, MAP: {"eos_token": "<new>"}},
    {CONFIG: {"image_token": "<two>"}, MAP: {"image_token": "<new>"}},
    {CONFIG: {"eos_token": "<two>", "added_tokens_decoder": {}}, MAP: {"eos_token": "<new>"}, ADDED: {"<NEW>": 999}},
    {CONFIG: {"additional_special_tokens": ["<two>"]}, MAP: {"additional_special_tokens": ["<new>"]}},
    {CONFIG: {"extra_special_tokens": ["<two>"]}, MAP: {"extra_special_tokens": ["<new>"]}},
    {MAP: {"additional_special_tokens": ["<new>"]}},
    {MAP: {"extra_special_tokens": {"image_token": "<new>"}}},
    {MAP: {"pad_token": token("<new>", lstrip=True)}},
    {MAP: {"mask_token": {"content": "<new>"}, "some_new_key": 1}},
    {ADDED: {"<two>": 1000, "<new>": 999}},
    {ADDED: {"<new>": 999, "<mask>": 1000}, MAP: {"pad_token": "<new>"}},
    {ADDED: {"<new>": 999}, MAP: {"additional_special_tokens": ["<new>"]}},
    {"tokenizer.json": {"truncation": CUT_LEFT}},
    {"tokenizer.json": {"padding": PAD_LEFT}, CONFIG: {"pad_token": ...}},
    {"tokenizer.json": {"post_processor": None}},
    {"tokenizer.json": {"added_tokens": []}},
]


def vocabulary(kind: str) -> Tokenizer:
    """A small tokenizer whose pipeline is not quite that of any class, so that it shows which of the two is used."""
    options = {"vocab_size": 70, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "wordpiece":
        result, trainer = Tokenizer(models.WordPiece(unk_token="[UNK]")), trainers.WordPieceTrainer(**options)
        result.pre_tokenizer, result.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    elif kind == "bytes":
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        result = Tokenizer(models.BPE(ignore_merges=True))
        trainer = trainers.BpeTrainer(**options | {"vocab_size": 320}, initial_alphabet=alphabet)
        result.pre_tokenizer, result.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    else:
        result = Tokenizer(models.BPE(unk_token="<unk>") if kind == "pieces" else models.Unigram())
        trainer = (
            trainers.BpeTrainer(**options)
            if kind == "pieces"
            else trainers.UnigramTrainer(**options, unk_token="<unk>")
        )
        result.pre_tokenizer, result.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    result.train_from_iterator([*CORPUS, *(text.lower() for text in CORPUS)], trainer)
    if kind == "pieces":
        file = json.loads(result.to_str())
        pieces = file["model"]["vocab"]
        pieces |= {f"<0x{byte:02X}>": len(pieces) + byte for byte in range(256)}
        result = Tokenizer.from_str(json.dumps(file))
    result.normalizer = normalizers.NFKC()
    result.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 0)])
    return result


def in_python(folder: Path, ids: list[list[int]] | None = None) -> tuple[Any, list[list[int]]]:
    """What `sintered-pretrained` should answer, or `None` if Python fails; and the ids that were decoded."""

    def tables(*texts: list[str], **options: Any) -> list[list[int]]:
        batch = tokenizer(*texts, padding=True, **options)
        zeros = [[0] * len(row) for row in batch.input_ids]
        parts = [batch.input_ids, batch.attention_mask, batch.get("token_type_ids", zeros)]
        return [[number for row in part for number in row] for part in parts]

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        encoded = [tokenizer.encode(text) for text in TEXTS]
        ids = ids or encoded
        decoded = [tokenizer.decode(row, skip_special_tokens=True) for row in ids]
        answer = {"ids": encoded, "decoded": decoded, "streamed": decoded, "eos": tokenizer.eos_token_id, "chat": None}
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": TEXTS[0]}]
            answer["chat"] = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        # Without a token for it, Python refuses to pad, and Sintered pads with 0.
        if tokenizer.pad_token is None:
            tokenizer.pad_token_id = 0
        pairs = tables(TEXTS, TEXTS[::-1], truncation=True, max_length=LIMIT)
        return answer | {"batch": tables(TEXTS), "pairs": pairs}, ids
    except Exception:
        return None, []


class Check:
    def __init__(self, ours: Path, scratch: Path) -> None:
        self.ours, self.scratch, self.score = ours, scratch, Score()

    def compare(self, case: str, folder: Path, may_refuse: bool = False) -> Any:
        """Gives Python's answer."""
        want, ids = in_python(folder)
        saved = self.scratch / "saved"
        shutil.rmtree(saved, ignore_errors=True)
        request = {"texts": TEXTS, "ids": ids, "limit": LIMIT}
        got = ask(self.ours, "tokenize", folder, save=str(saved), **request)
        if want is None:
            self.score.count("fail in both" if is_refusal(got) else "fail only in Python")
        elif is_refusal(got) and may_refuse:
            self.score.count("refused")
        elif is_refusal(got):
            self.score.fault(case, got["error"])
        else:
            if (folder / "config.json").exists():
                shutil.copy(folder / "config.json", saved)
            again = ask(self.ours, "tokenize", saved, **request)
            answers = {"ours": got, "ours after saving": again, "Python's after saving": in_python(saved, ids)[0] or {}}
            wrong = [(who, key) for who, answer in answers.items() for key in want if answer.get(key) != want[key]]
            if wrong:
                who, key = wrong[0]
                self.score.fault(case, f"{key}: {who} is {answers[who].get(key)}, not {want[key]}")
            else:
                self.score.count("same")
        return want

    def changed(self, base: Path, changes: Changes, may_refuse: bool = False) -> Any:
        folder = self.scratch / "case"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(base, folder)
        for name, keys in changes.items():
            edit(folder / name, keys)
        return self.compare(f"{base.name} with {changes}", folder, may_refuse)

    def base(self, name: str, kind: str) -> Path:
        folder = self.scratch / f"{name} of {kind}"
        folder.mkdir(exist_ok=True)
        vocabulary(kind).save(str(folder / "tokenizer.json"))
        template = "{{ bos_token }}{{ messages[0].content }}{{ image_token }}{{ pad_token }}{{ eot_token }}"
        edit(folder / CONFIG, {"tokenizer_class": name, "chat_template": template})
        return folder

    def every_key(self, name: str, kind: str) -> None:
        base = self.base(name, kind)
        plain = self.changed(base, {})
        if plain is None:
            self.score.fault(base.name, "Python cannot load it")
        for key, values in HONOURED.items():
            for value in values:
                # Python spells a missing token `None` in the templates of some classes. Infilling is not implemented.
                may_refuse = (value is None and key.endswith("_token")) or key == "fill_token"
                self.changed(base, {CONFIG: {key: value}}, may_refuse)
        for changes in OTHERS:
            self.changed(base, changes)
        for key, value in REFUSED.items():
            self.changed(base, {CONFIG: {key: value}}, may_refuse=True)
        if self.changed(base, {CONFIG: HARMLESS}) != plain:
            self.score.fault(base.name, "a key that is listed as harmless changes Python's result")

    def choice_of_class(self) -> None:
        """`config.json` has a say in which class is used."""
        base = self.base("LlamaTokenizer", "pieces")
        for model_type in [*TOKENIZER_MAPPING_NAMES, "llama", "unheard-of"]:
            self.changed(base, {"config.json": {"model_type": model_type}}, may_refuse=True)
        for name, kind in CLASSES.items():
            base = self.base(name, kind)
            self.changed(base, {CONFIG: {"tokenizer_class": f"{name}Fast"}, "config.json": {"model_type": "llama"}})
            own = {"model_type": "bert", "tokenizer_class": name}
            self.changed(base, {CONFIG: {"tokenizer_class": ...}, "config.json": own})
            for model_type in (key for key, value in TOKENIZER_MAPPING_NAMES.items() if value == name):
                changes: Changes = {CONFIG: {"tokenizer_class": ...}, "config.json": {"model_type": model_type}}
                self.changed(base, changes, may_refuse=True)
        self.changed(self.base("LlamaTokenizer", "bytes"), {})


def keys_that_python_reads() -> Iterator[str]:
    base, backend = transformers.PreTrainedTokenizerBase, transformers.TokenizersBackend
    for function in [base.__init__, base.from_pretrained, base._from_pretrained, backend.__init__]:
        source = inspect.getsource(function)
        holder = "(?:init_kwargs|tokenizer_config)" if "pretrained" in function.__name__ else "kwargs"
        yield from re.findall(rf'{holder}\.(?:pop|get|setdefault)\(\s*"(\w+)"', source)
        yield from re.findall(rf'"(\w+)" in {holder}\b', source)
    for name in CLASSES:
        yield from set(inspect.signature(getattr(transformers, name).__init__).parameters) - {"self", "args", "kwargs"}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--hub", action="store_true", help="compare real tokenizers too")
    args = options.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(args.ours, Path(scratch))
        for key in sorted(set(keys_that_python_reads()) - {*HONOURED, *REFUSED, *HARMLESS}):
            check.score.fault(key, "`transformers` reads this key, and no list here has it")
        for name, kind in CLASSES.items():
            check.every_key(name, kind)
        for kind in ["wordpiece", "bytes"]:
            check.every_key("PreTrainedTokenizerFast", kind)
        check.choice_of_class()
        for model in HUB if args.hub else []:
            files = ["config.json", "tokenizer.json", CONFIG, MAP, ADDED, "chat_template.jinja"]
            if check.compare(model, Path(snapshot_download(model, allow_patterns=files))) is None:
                check.score.fault(model, "Python cannot load it")
    check.score.finish()


if __name__ == "__main__":
    main()
