"""Words with a number each, such as tokens or classes. Made from a set, they get other numbers in each process."""

from typing import Any, NamedTuple

from snapshot.objects.added_tokens import added_tokens, is_a_tokenizer, set_added_tokens
from snapshot.objects.large import MOST_LITERALS
from snapshot.objects.withheld import digest_of

_MOST_TYPED = 8  # items of a dict that may be settings, such as weights of 0 and 1


class Vocabulary(NamedTuple):
    """A list of distinct strings, a dict between such strings and consecutive numbers, or a tokenizer's added ones."""

    live: Any
    words: list[str]  # in the order of their numbers
    order: list[str]  # their digests, which is all that a snapshot holds of them
    first: int

    @classmethod
    def of(cls, value: object, salt: str) -> "Vocabulary | None":
        if is_a_tokenizer(type(value)):
            added = cls.of([each["content"] for each in added_tokens(value)], salt)
            return added and added._replace(live=value)
        if not isinstance(value, list | dict) or not 2 <= len(value) <= MOST_LITERALS:
            return None
        keys, items = (range(len(value)), value) if isinstance(value, list) else (value.keys(), value.values())
        numbers, words = (items, keys) if _has_words_for_keys(value) else (keys, items)
        if set(map(type, numbers)) != {int} or set(map(type, words)) != {str} or len(set(words)) < len(value):
            return None
        counted = sorted(numbers) if len(value) > _MOST_TYPED else list(numbers)
        if counted != list(range(first := min(numbers), first + len(value))):
            return None
        ordered = [str(word) for _, word in sorted(zip(numbers, words, strict=True))]
        return cls(value, ordered, [digest_of(f"{first} {word}", salt)[-12:] for word in ordered], first)

    def renumber(self, order: list[str]) -> bool:
        """Give the words this order, if they are the same words in another. Return whether they were."""
        by_digest = dict(zip(self.order, self.words, strict=True))
        if self.order == order or by_digest.keys() != set(order):
            return False
        numbered = dict(enumerate(map(by_digest.__getitem__, order), self.first))
        if isinstance(self.live, list):
            self.live[:] = numbered.values()
        elif is_a_tokenizer(type(self.live)):
            tokens = {each["content"]: each for each in added_tokens(self.live)}
            places = zip(numbered.values(), tokens.values(), strict=True)
            set_added_tokens(self.live, [tokens[word] | {"id": old["id"]} for word, old in places])
        elif _has_words_for_keys(self.live):
            renumbered = {numbered[number]: number for number in self.live.values()}
            self.live.clear()
            self.live.update(renumbered)
        else:
            self.live.update(numbered)
        return True


def _has_words_for_keys(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value)), str)
