"""What a teacher, the data and a student must agree on for a token's number to mean one thing."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

# The settings that decide which tokens a sample has, and which are labelled.
PREPARATION = (
    "assistant_only_loss",
    "completion_only_loss",
    "dataset_text_field",
    "eval_packing",
    "max_length",
    "packing",
    "packing_strategy",
    "shuffle_dataset",
    "truncation_mode",
)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def count_shared_tokens(teacher: Any, student: Any) -> int:
    """The length of the shorter vocabulary, which must be the start of the other."""
    pairs = list(zip(_tokens(teacher), _tokens(student), strict=False))
    for number, (teachers, students) in enumerate(pairs):
        if teachers != students:
            raise ValueError(
                f"the teacher's tokeniser numbers the tokens otherwise: {number} is {teachers!r} "
                f"for the teacher, and {students!r} for the student"
            )
    return len(pairs)


def tokenizer_of(processing_class: Any) -> Any:
    """A model that also takes images has a processor, which holds its tokeniser."""
    return getattr(processing_class, "tokenizer", processing_class)


def describe_tokenizer(processing_class: Any, num_tokens: int, is_chat: bool) -> dict[str, Any]:
    tokenizer = tokenizer_of(processing_class)
    return {
        "num_tokens": num_tokens,
        "vocabulary": digest(_tokens(tokenizer)[:num_tokens]),
        "eos_token": None if is_chat else tokenizer.eos_token,
        "chat_template": digest(processing_class.chat_template) if is_chat else None,
    }


def check_student(processing_class: Any, captured: Mapping[str, Any], folder: str) -> None:
    """Refuse a student whose tokeniser would not have given the ``captured`` one's samples."""
    is_chat = captured["chat_template"] is not None
    student = describe_tokenizer(processing_class, captured["num_tokens"], is_chat)
    if student["vocabulary"] != captured["vocabulary"]:
        raise ValueError(f"the student's tokeniser numbers the tokens otherwise than {folder} does")
    if student["eos_token"] != captured["eos_token"]:
        raise ValueError(
            f"the samples of {folder} end in {captured['eos_token']!r}, and the student's in "
            f"{student['eos_token']!r}: set eos_token, or capture for this student"
        )
    if student["chat_template"] != captured["chat_template"]:
        raise ValueError(
            f"{folder} was captured with another chat template than the student's: set "
            "chat_template_path to that one, or capture for this student"
        )


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


def _tokens(tokenizer: Any) -> list[str | None]:
    by_number = {number: token for token, number in tokenizer.get_vocab().items()}
    return [by_number.get(number) for number in range(max(by_number) + 1)]
