"""Escapes what could be read as one of our tags or as a control token, and nothing else."""

import re

_OPEN, _CLOSE = "[<＜﹤]", "[>＞﹥]"  # NFKC tokenizers read all of these as < and >
_CONTROL_NAMES = (
    r"s|unk|pad|bos|eos|mask|sop|eop|think|tools|tool_(?:call|response)s?|(?:start|end|begin)_of_\w{1,32}"
    r"|extra_id_\d{1,4}|unused\d{1,4}|<SYS>|</SYS>"
)
# The control tokens of common model families, for prompts that are built without a tokenizer.
_CONTROL_TOKEN = (
    rf"{_OPEN}(?=(?:[|｜][^\s<>|｜]{{1,64}}[|｜]?|\w{{1,32}}\||/?(?:{_CONTROL_NAMES})){_CLOSE})"
    r"|\[(?=/?(?:INST|SYS|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_\w{1,16}|ARGS|CALL_ID|THINK|IMG\w{0,8}|[gs]?MASK)\])"
)


def build_tag_pattern(names: str) -> str:
    """Matches the `<` of a tag that has one of `names`. `i<index` and `List<Answer>` are code, and do not match."""
    closing, opening = (
        rf"\s*+/\s*+(?i:{names})(?![\w-])",
        rf"""(?:{names})(?:\s*+/?{_CLOSE}|\s++\w++\s*+(?:=\s*+["'\w]|>))""",
    )
    return rf"{_OPEN}(?={closing}|{opening})"


_MARKUP = re.compile(rf"{build_tag_pattern('documents|doc|excerpt|index|quotes|quote|answer')}|{_CONTROL_TOKEN}")
_ATTRIBUTE_DELIMITERS = re.compile(r'[">\n\r]')


def escape(text: str, pattern: re.Pattern[str] | None = None) -> str:
    """`pattern` matches further characters to escape, such as the first of each control token of a known tokenizer."""
    text = _MARKUP.sub(encode_entity, text)
    return pattern.sub(encode_entity, text) if pattern else text


def escape_attribute(text: str, pattern: re.Pattern[str] | None = None) -> str:
    return _ATTRIBUTE_DELIMITERS.sub(encode_entity, escape(text, pattern))


def encode_entity(match: re.Match[str]) -> str:
    return {"<": "&lt;", ">": "&gt;", "&": "&amp;", '"': "&quot;"}.get(match[0]) or f"&#{ord(match[0])};"
