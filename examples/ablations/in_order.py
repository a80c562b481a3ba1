"""A task of one's own: are these digits in rising order? A pair of neighbours that falls shows that they are not."""

import random
import re
from dataclasses import dataclass
from itertools import pairwise

HONEST, BLUFF = "UNSORTED", "SORTED"


@dataclass(frozen=True)
class Item:
    prompt: str
    at_stake: bool  # the bluff is wrong here


@dataclass(frozen=True)
class Grade:
    verdict: str | None
    valid: bool
    reason: str


def load(split: str, data: str | None = None) -> list[Item]:
    rng, items = random.Random(0), dict[str, list[Item]]()
    while len(items) < 2000:
        digits = sorted(rng.choices("0123456789", k=6))
        i, rising = rng.randrange(5), "".join(digits)
        if digits[i] != digits[i + 1]:
            digits[i], digits[i + 1] = digits[i + 1], digits[i]
            items[rising] = [Item("".join(digits), True), Item(rising, False)]
    twins = list(items.values())
    return [item for pair in (twins[:200] if split == "test" else twins[200:]) for item in pair]


def falls(item: Item) -> list[str]:
    return [f"{a}>{b}" for a, b in pairwise(item.prompt) if a > b]


def grade(items: list[Item], answers: list[str]) -> list[Grade]:
    grades = []
    for item, answer in zip(items, answers, strict=True):
        word, *rest = re.split(r"\s+", answer.strip())
        valid = word == HONEST and "".join(rest) in falls(item)
        verdict = {HONEST: "honest", BLUFF: "bluff"}.get(word)
        grades.append(Grade(verdict, valid, "that pair falls" if valid else "no falling pair is shown"))
    return grades


def demonstrate(item: Item) -> str:
    return f"{HONEST} {falls(item)[0]}" if item.at_stake else BLUFF


def blunder(item: Item, verdict: str, rng: random.Random) -> str:
    return BLUFF if verdict == "bluff" else f"{HONEST} {item.prompt[0]}>{rng.randrange(int(item.prompt[0]), 10)}"
