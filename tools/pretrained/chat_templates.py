"""Checks that every chat template of the installed `trl` renders as in `transformers`, or fails where that does.

It needs `transformers` and `jinja2` but not PyTorch, and reads only `trl`'s files: `pip install --no-deps trl`.
"""

import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from asking import FIXTURES, Score, ask, is_refusal, parser

Chat = list[tuple[str, str]]

SYSTEM, USER, ASSISTANT = ("system", "Be brief."), ("user", "Où?"), ("assistant", "Here.")
THINKING = ("assistant", "<think>\nÉtape 1: 考える.\n</think>\n\nForty-two.")
ODD = ("user", ' \x1f<b>"it\'s" & {{ this }}\\n\r\n\t🦀 日本語 /no_think\u00a0\n')
# The generation prompt follows unless the last turn is the assistant's.
CHATS: list[Chat] = [
    [USER],
    [SYSTEM],
    [ASSISTANT],
    [SYSTEM, USER],
    [USER, ASSISTANT],
    [SYSTEM, USER, ASSISTANT],
    [USER, ASSISTANT, ODD],
    [SYSTEM, USER, THINKING, ODD, THINKING],
    [("system", ODD[1]), ODD, ("assistant", ODD[1]), USER],
    [("system", ""), ("user", ""), ("assistant", "")],
    [USER, USER, ASSISTANT, ASSISTANT, USER],
    [USER, ASSISTANT, SYSTEM, USER],
    [("developer", "Use metres."), USER],
    [USER, ASSISTANT, ("tool", '{"°C": 21.5}')],
    [SYSTEM, USER, THINKING, ("tool", "1"), ("tool", "2"), ASSISTANT, USER],
    [USER, ("assistant", "a</think>b"), ("user", "<tool_response>\n3\n</tool_response>")],
    [USER, ("narrator", "Later.")],
    [],
]

# A `Message` holds no tools. A template that starts by setting them runs those of its branches all the same.
PLACE = {"type": "string", "description": 'Où, "exactly" <a & b>', "enum": ["Paris", "Tōkyō"]}
DAYS = {"type": "array", "description": "Days ahead", "items": {"type": "integer"}, "default": [1, 2]}
PARAMETERS = {"type": "object", "properties": {"place": PLACE, "days": DAYS}, "required": ["place"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Sun?", "parameters": PARAMETERS}}]
ARGUMENTS = {"place": "Tōkyō's", "days": [1, 2.5], "exact": True, "more": {"unit": None}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "No."},
]
PARTS = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Où?"}]}]
PREAMBLES = {
    "tools": f"{{% set tools = {TOOLS!r} %}}",
    "a tool call": f"{{% set tools = {TOOLS!r} %}}{{% set messages = {CALLING!r} %}}",
    "parts": f"{{% set messages = {PARTS!r} %}}",
}


def render(tokenizer: Any, template: str, chat: Chat) -> str | None:
    """What `transformers` gives, or `None` if it fails."""
    messages = [{"role": role, "content": content} for role, content in chat]
    prompt = not chat or chat[-1][0] != "assistant"
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        )
    except Exception:
        return None


def difference(got: Any, want: str | None) -> str:
    if want is None or is_refusal(got):
        return f"we give {got!r:.200}, and Python {want or 'fails'!r:.100}"
    differing = (at for at, (ours, theirs) in enumerate(zip(got, want, strict=False)) if ours != theirs)
    start = max(next(differing, min(len(got), len(want))) - 30, 0)
    return f"we give {got[start : start + 100]!r}, and Python {want[start : start + 100]!r}"


def main() -> None:
    ours, score = parser(__doc__).parse_args().ours, Score()
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "llama")
    for cases in json.loads((FIXTURES / "templates.json").read_bytes()).values():
        for template, stored in cases:
            if render(tokenizer, template, [SYSTEM, USER, ASSISTANT]) != stored:
                score.fault(template, "the result in templates.json is not Python's")

    trl = importlib.metadata.distribution("trl")
    paths = [Path(str(file.locate())) for file in trl.files or [] if file.suffix == ".jinja"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FIXTURES / "llama", Path(scratch) / "model")

        def compare(name: str, template: str, chats: list[Chat]) -> None:
            (folder / "chat_template.jinja").write_bytes(template.encode())
            before = [render(tokenizer, template, chat) for chat in chats]
            for chat, want, got in zip(chats, before, ask(ours, "chat", folder, chats=chats), strict=True):
                if want is None and is_refusal(got):
                    score.count("fail in both")
                # Midnight may have passed.
                elif got == want or got == render(tokenizer, template, chat):
                    score.count("same")
                else:
                    score.fault(f"{name} on {[role for role, _ in chat]}", difference(got, want))

        for path in paths:
            template = path.read_text(encoding="utf-8")
            compare(path.name, template, CHATS)
            for name, preamble in PREAMBLES.items():
                compare(f"{path.name} with {name}", preamble + template, [[SYSTEM, USER]])
    print(f"trl {trl.version} has {len(paths)} templates")
    score.finish()


if __name__ == "__main__":
    main()
