"""Changes each key of `transformers`' `GenerationConfig`, one at a time, in `generation_config.json` and `config.json`.

Sintered must give Python's tokens, also from what it saves, or refuse a key that is listed as not implemented. Where
tokens are drawn, their frequencies must fit Python's probabilities.
"""

import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from asking import FIXTURES, Score, ask, edit, is_refusal, parser

FILE = "generation_config.json"
# With the tiny Llama, the first goes on with 283, 160, 176, 91, 146, 90 and later repeats 292.
BATCHES = [[[7, 8, 9]], [[7]], [[7, 8, 9], [30, 91, 283, 160, 40]]]
BASE = {"max_new_tokens": 18, "bos_token_id": 0, "pad_token_id": 2, "eos_token_id": 1}
DRAWS = 4000

HONOURED: list[dict[str, Any]] = [
    {"max_new_tokens": 3},
    {"max_new_tokens": ..., "max_length": 9},
    {"max_new_tokens": ..., "max_length": 3},
    {"max_length": 4},
    {"max_time": 0.0},
    {"eos_token_id": 91},
    {"eos_token_id": [146, 190]},
    {"eos_token_id": ..., "sequence_bias": [[[160, 1], 90.0]]},
    {"eos_token_id": [91, 280], "min_length": 7},
    {"eos_token_id": [91, 280], "min_new_tokens": 4},
    {"eos_token_id": [91, 280], "min_new_tokens": 1, "min_length": 20},
    {"stop_strings": "z"},
    {"stop_strings": ["o do d", "wo", "y,Z"]},
    {"stop_strings": ["(o", "&'"]},
    {"stop_strings": ["<s>"], "sequence_bias": [[[160, 0], 90.0]]},
    {"stop_strings": ["ö"], "sequence_bias": [[[160, 129], 90.0], [[129, 116], 90.0]]},
    {"repetition_penalty": 1.7},
    {"encoder_repetition_penalty": 3.0},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"encoder_no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[7], 4.0], [[7, 8], 90.0]]},
    {"bad_words_ids": [[160, 176], [280], [5, 283]]},
    {"bad_words_ids": [[91], [190]], "eos_token_id": 91},
    {"bad_words_ids": [[999]]},
    {"sequence_bias": [[[160, 5], 50.0], [[176], -1.0], [[283], 2.0], [[283], -2.0]]},
    {"sequence_bias": [[[9], 6.0]], "repetition_penalty": 1.5},
    {"suppress_tokens": [176, 238, 999]},
    {"begin_suppress_tokens": [283, 238]},
    {"forced_bos_token_id": 5},
    {"forced_bos_token_id": 5, "begin_suppress_tokens": list(range(100, 300))},
    {"forced_eos_token_id": 5},
    {"forced_eos_token_id": [6, 5], "suppress_tokens": [5]},
    {"_from_model_config": True, "force_bos_token_to_be_generated": True},
    {"exponential_decay_length_penalty": [2, 1.3]},
    {"exponential_decay_length_penalty": [2, 1.3], "eos_token_id": 9, "repetition_penalty": 2.0},
    {"exponential_decay_length_penalty": [0, 3.0], "min_new_tokens": 5},
    {"remove_invalid_values": True, "bad_words_ids": [[283]]},
    {"do_sample": False, "temperature": 9.0, "top_k": 3, "min_p": 0.9, "top_h": 0.1},
    {"do_sample": True, "top_k": 1, "penalty_alpha": 0.6},
]
SAMPLED: list[dict[str, Any]] = [
    {},
    {"temperature": 0.5},
    {"top_k": 0},
    {"top_k": 4},
    {"top_p": 0.4},
    {"top_p": 1.5},
    {"min_p": 0.2},
    {"typical_p": 0.3},
    {"typical_p": 0.3, "top_k": 0},
    {"epsilon_cutoff": 0.03},
    {"epsilon_cutoff": 0.9},
    {"eta_cutoff": 0.5},
    {"temperature": 1.5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.8, "epsilon_cutoff": 0.02, "eta_cutoff": 0.3},
]
REFUSED: list[dict[str, Any]] = [
    {"num_beams": 3},
    {"do_sample": True, "num_return_sequences": 2},
    {"do_sample": True, "top_h": 0.4},
    {"penalty_alpha": 0.6},
    {"dola_layers": "high"},
    {"constraints": [[5]]},
    {"force_words_ids": [[5]]},
    {"guidance_scale": 2.0},
    {"token_healing": True},
    {"watermarking_config": {"bias": 9.0}},
    {"is_assistant": True},
    {"assistant_ensemble_weight": 0.5},
    {"cache_implementation": "quantized"},
]
# These leave the tokens as they are, and Sintered must accept them.
HARMLESS: dict[str, Any] = {
    "assistant_confidence_threshold": 0.9,
    "assistant_early_exit": 1,
    "assistant_lookbehind": 3,
    "bos_token_id": 9,
    "cache_config": {},
    "cache_implementation": "static",
    "compile_config": None,
    "continuous_batching_config": None,
    "decoder_start_token_id": 9,
    "disable_compile": True,
    "diversity_penalty": 0.5,
    "early_stopping": True,
    "length_penalty": 3.0,
    "low_memory": True,
    "max_cache_len": 64,
    "max_matching_ngram_size": 3,
    "num_assistant_tokens": 3,
    "num_assistant_tokens_schedule": "heuristic",
    "num_beam_groups": 2,
    "output_attentions": False,
    "output_hidden_states": True,
    "output_logits": True,
    "output_scores": True,
    "pad_token_id": 299,
    "prefill_chunk_size": 2,
    "prompt_lookup_num_tokens": 3,
    "renormalize_logits": True,
    "return_dict_in_generate": True,
    "speculation_type": None,
    "target_lookbehind": 3,
    "transformers_version": "4.0.0",
    "use_cache": False,
    "use_mtp": False,
    # `transformers` does not read this.
    "some_new_key": True,
}


def generate(folder: Path, prompts: list[list[int]], **options: Any) -> Any:
    """Python's result and its settings."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "llama")
    longest = max(map(len, prompts))
    # `encoder_repetition_penalty` favours the padding too, so that repeats a token of the prompt.
    ids = torch.tensor([prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    result = model.generate(ids, attention_mask=mask, tokenizer=tokenizer, return_dict_in_generate=True, **options)
    return result, model.generation_config


def tokens(folder: Path, prompts: list[list[int]]) -> list[list[int]] | None:
    """What follows each prompt in Python, up to a stop token or the padding after its end. `None` if that fails."""
    try:
        result, settings = generate(folder, prompts)
    except Exception:
        return None
    stops = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    # Python fills up a text that a stop string has ended before the others.
    ends = [*stops, settings.pad_token_id] if settings.stop_strings and len(prompts) > 1 else stops
    rows = result.sequences[:, max(map(len, prompts)) :].tolist()
    return [row[: next((at for at, token in enumerate(row) if token in ends), None)] for row in rows]


class Check:
    def __init__(self, ours: Path, scratch: Path) -> None:
        self.ours, self.folder, self.saved, self.score = ours, scratch / "case", scratch / "saved", Score()

    def prepare(self, file: str, changes: dict[str, Any]) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(FIXTURES / "llama", self.folder, ignore=shutil.ignore_patterns(FILE))
        edit(self.folder / file, BASE | changes)

    def greedy(self, file: str, changes: dict[str, Any]) -> list[Any]:
        """Gives Python's tokens. Each model is saved over the last, whose settings must not show."""
        self.prepare(file, changes)
        wanted = [tokens(self.folder, prompts) for prompts in BATCHES]
        for prompts, want in zip(BATCHES, wanted, strict=True):
            got = ask(self.ours, "generate", self.folder, prompts=prompts, save=str(self.saved))
            if want is None:
                self.score.count("fail in both" if is_refusal(got) else "fail only in Python")
                continue
            for name in ["tokenizer.json", "tokenizer_config.json"]:
                shutil.copy(self.folder / name, self.saved)
            after_saving = [ask(self.ours, "generate", self.saved, prompts=prompts), tokens(self.saved, prompts)]
            if [got, *after_saving] == [want] * 3:
                self.score.count("same")
            else:
                self.score.fault(f"{file} with {changes}", f"{got}, and after saving {after_saving}, not {want}")
        return wanted

    def sampled(self, file: str, changes: dict[str, Any]) -> None:
        self.prepare(file, {"do_sample": True, "max_new_tokens": 1, "eos_token_id": ...} | changes)
        want = DRAWS * generate(self.folder, BATCHES[0], output_scores=True)[0].scores[0][0].softmax(0)
        got = ask(self.ours, "generate", self.folder, prompts=BATCHES[0] * DRAWS)
        if is_refusal(got):
            self.score.fault(f"{file} with {changes}", got["error"])
            return
        counts = torch.tensor(got).flatten().bincount(minlength=len(want))
        # Five standard deviations of a count, and none of a token that is cut off.
        if ((counts - want).abs() <= 5 * want.sqrt() + 3 * (want > 0)).all():
            self.score.count("same")
        else:
            self.score.fault(f"{file} with {changes}", "the frequencies do not fit Python's probabilities")

    def refused(self, file: str, changes: dict[str, Any]) -> None:
        self.prepare(file, changes)
        got = ask(self.ours, "generate", self.folder, prompts=BATCHES[0])
        if is_refusal(got) and list(changes)[-1] in got["error"]:
            self.score.count("refused")
        else:
            self.score.fault(f"{file} with {changes}", f"{got} is no refusal that names the key")


def main() -> None:
    ours = parser(__doc__).parse_args().ours
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(ours, Path(scratch))
        listed = {key for changes in [*HONOURED, *SAMPLED, *REFUSED, HARMLESS] for key in changes}
        for key in sorted(set(vars(transformers.GenerationConfig())) - listed):
            check.score.fault(key, "`transformers` reads this key, and no list here has it")
        for file in [FILE, "config.json"]:
            for changes in HONOURED:
                check.greedy(file, changes)
            for changes in SAMPLED:
                check.sampled(file, changes)
            for changes in REFUSED:
                check.refused(file, changes)
        plain = check.greedy(FILE, {})
        for key, value in HARMLESS.items():
            # Python has some of these only for one prompt at a time.
            results = check.greedy(FILE, {key: value})
            if results[0] != plain[0] or any(got not in (None, want) for got, want in zip(results, plain, strict=True)):
                check.score.fault(key, "it is listed as harmless, but changes Python's result")
    check.score.finish()


if __name__ == "__main__":
    main()
