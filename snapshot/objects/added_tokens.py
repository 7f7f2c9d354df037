"""The tokens that have been added to a Hugging Face tokenizer. They are kept in Rust, where no walk reaches."""

import json
import sys
from typing import Any


def is_a_tokenizer(cls: type) -> bool:
    return cls is getattr(sys.modules.get("tokenizers"), "Tokenizer", None)


def added_tokens(tokenizer: Any) -> list[dict[str, Any]]:
    """In the order of their ids, and as the tokenizer's own file has them."""
    by_id = tokenizer.get_added_tokens_decoder()
    return [{"id": number, **by_id[number].__getstate__()} for number in sorted(by_id)]


def set_added_tokens(tokenizer: Any, tokens: list[dict[str, Any]]) -> None:
    """No method removes a token, so the whole tokenizer is loaded again, in place."""
    if tokens != added_tokens(tokenizer):
        state, splits_them = json.loads(tokenizer.to_str()), tokenizer.encode_special_tokens
        tokenizer.__setstate__(json.dumps(state | {"added_tokens": tokens}).encode())
        tokenizer.encode_special_tokens = splits_them


class AddedTokensSlot:
    """Reads and writes them as the descriptor of a slot would, so that they are restored as any attribute is."""

    name = "added_vocabulary"

    def __get__(self, tokenizer: Any) -> str:
        return json.dumps(added_tokens(tokenizer), sort_keys=True)

    def __set__(self, tokenizer: Any, text: str) -> None:
        set_added_tokens(tokenizer, json.loads(text))
