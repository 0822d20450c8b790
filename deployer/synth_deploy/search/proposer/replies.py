"""Finds the new prompt in a model's reply."""

import re

_THINK_TAG = re.compile(r"<(/?)(?:think|thinking|thought)>", re.IGNORECASE)
_FENCE = re.compile(r"`{3,}")
_FENCE_LINE = re.compile(r"^[ \t]*(`{3,})[\w+-]*[ \t]*$", re.MULTILINE)
_ONE_BLOCK = re.compile(r"(`{3,}+|~{3,}+)(?:[ \t]*+[\w+#-]*+[ \t]*\n)?(.*?)\1`*", re.DOTALL)
_LABEL = re.compile(r"([\w+-]*)[ \t]*\n")
_LABELS_OF_PROSE = ("", "text", "txt", "plaintext", "markdown", "md", "prompt", "instruction", "instructions")
_ANNOUNCES_A_PROMPT = re.compile(r"\b(instruction|prompt|here is|here's)\b", re.IGNORECASE)


class UnusableReplyError(Exception):
    """A reply holds no prompt that can run. The text completes the sentence "The reply ..."."""


def prompt_in(reply: str, current: str) -> str:
    """Take the new prompt out of a reply. `current` is the text that the model was asked to rewrite."""
    answer = _without_reasoning(reply.replace("\r\n", "\n")).strip()
    text = _unwrapped(answer, current).strip() if answer.strip("`") else ""
    if not text:
        raise UnusableReplyError("was empty")
    return text


def _without_reasoning(reply: str) -> str:
    """Drop the reasoning that opens a reply, even if it has no opening tag. Later tags stay."""
    depth = 0
    for tag in _THINK_TAG.finditer(reply):
        before = reply[: tag.start()]
        if depth == 0 and tag[1]:
            is_in_prompt = len(_FENCE.findall(before)) % 2 or not re.match(r"\s*(\n|```)", reply[tag.end() :])
            return reply if is_in_prompt else reply[tag.end() :]
        if depth == 0 and before.strip():
            return reply
        depth += -1 if tag[1] else 1
        if depth == 0:
            return reply[tag.end() :]
    if depth:
        raise UnusableReplyError("ended inside its reasoning")
    return reply


def _unwrapped(answer: str, current: str) -> str:
    """Return what stands between the outermost fences, unless they are a block of the prompt itself."""
    if whole := _ONE_BLOCK.fullmatch(answer):
        return whole[2]
    if not (opening := _FENCE.match(answer) or _FENCE_LINE.search(answer) or _FENCE.search(answer)):
        return answer
    fence = "`" * opening[0].count("`")
    before, rest = answer[: opening.start()], answer[opening.start() :].partition(fence)[2]
    inside, closing, after = rest.rpartition(fence)
    lines = _FENCE_LINE.findall(answer).count(fence)
    if (not closing and (lines or not before)) or (lines > 1 and lines % 2):
        raise UnusableReplyError("ended inside a fenced block")
    if not closing:
        return answer
    label = _LABEL.match(inside)
    inside = inside[label.end() :] if label else inside
    is_like_current = _likeness(inside, current) >= _likeness(before + after, current)
    if label and label[1].lower() not in _LABELS_OF_PROSE:
        # A block of XML or JSON is either the whole prompt, or an example in a prompt without a fence.
        return inside if is_like_current and not _FENCE.search(current) else answer
    is_announced = not before or _ANNOUNCES_A_PROMPT.search(before.strip().rpartition("\n")[2])
    return inside if is_announced or is_like_current else answer


def _likeness(text: str, current: str) -> tuple[int, int]:
    """Rank a part of a reply as the new prompt: by the words that it shares with the old, then by length."""
    words, old_words = (set(re.findall(r"\w+", each.lower())) for each in (text, current))
    return len(words & old_words), len(text)
