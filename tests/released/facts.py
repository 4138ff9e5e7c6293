"""What a program was seen to offer, without the values that differ from run to run.

A fact is a subject, a place in it, and a word: `name:type` for a field, or `name=value` for a value that clients
match on. In a file, the words of one place share a line.
"""

import re
from collections import defaultdict
from typing import Any

Fact = tuple[str, str, str]

TYPES = {type(None): "null", bool: "bool", int: "int", float: "float", str: "str", list: "list", dict: "object"}
# Fields whose values are names from a fixed set.
ENUMS = re.compile(
    "action|cache|code|finish_reason|level|limit|object|outcome|passed_over_for|per|(kv_)?precision|priority|provider"
    "|purpose|role|state|status|stop_reason|task|tier|type"
)
TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z")


class Facts(set[Fact]):
    def words(self, subject: str, place: str, *words: str) -> None:
        self.update((subject, place, word.replace(" ", "␣")) for word in words)

    def json(self, subject: str, value: Any, place: str = "") -> None:
        if isinstance(value, list):
            for item in value:
                self.json(subject, item, place + "[]")
        elif isinstance(value, dict):
            for key, field in value.items():
                is_enum = isinstance(field, str) and ENUMS.fullmatch(key)
                self.words(subject, place or ".", f"{key}={field}" if is_enum else f"{key}:{kind(field)}")
                if isinstance(field, list | dict):
                    self.json(subject, field, f"{place}.{key}")
        else:
            self.words(subject, place or ".", kind(value))

    def metrics(self, text: str) -> None:
        """Labels keep their values, but for ids and versions."""
        for name, metric_type in re.findall(r"^# TYPE (\S+) (\S+)", text, re.M):
            self.words("metrics", name, metric_type)
        for name, inner in re.findall(r"^(\w+)\{(.*)\} ", text, re.M):
            for label, value in re.findall(r'(\w+)="([^"]*)"', inner):
                self.words("metrics", name, label if label in ("worker", "version") else f"{label}={value}")

    def text(self) -> str:
        subjects: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for subject, place, word in sorted(self):
            subjects[subject][place].append(word)
        return "".join(
            subject + "\n" + "".join(f"    {place}  {' '.join(words)}\n" for place, words in places.items())
            for subject, places in subjects.items()
        )

    @classmethod
    def parse(cls, text: str) -> "Facts":
        facts, subject = cls(), ""
        for line in text.splitlines():
            if line.startswith(" "):
                place, words = line.strip().split("  ")
                facts.words(subject, place, *words.split())
            else:
                subject = line
        return facts


def kind(value: Any) -> str:
    return "time" if isinstance(value, str) and TIME.fullmatch(value) else TYPES[type(value)]


def differences(old: Any, new: Any, place: str = "") -> list[str]:
    """Where `new` does not say what `old` did. It may have more fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}.{key} is gone" for key in old if key not in new]
        return gone + [line for key in old if key in new for line in differences(old[key], new[key], f"{place}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for index, item in enumerate(old) for line in differences(item, new[index], f"{place}[{index}]")]
    return [] if old == new else [f"{place} was {old!r}, and is {new!r}"]
