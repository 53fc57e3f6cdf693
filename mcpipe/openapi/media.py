"""What a media type says about its content."""

from collections.abc import Iterable

JSON = "application/json"
JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
BINARY = "application/octet-stream"

_TEXTUAL = ("xml", "yaml", "json", "jsonl", "ndjson", "json-seq", "javascript", "urlencoded")


def essence(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return essence(media_type).endswith(("/json", "+json"))


def is_multipart(media_type: str) -> bool:
    return essence(media_type).startswith("multipart/")


def is_form(media_type: str) -> bool:
    return essence(media_type) == FORM or is_multipart(media_type)


def is_text(media_type: str) -> bool:
    bare = essence(media_type)
    return bare.startswith("text/") or bare.endswith(_TEXTUAL) or "charset=" in media_type.lower()


def best(offered: Iterable[str]) -> str:
    """Choose the type that a model can write most easily."""
    return min(
        offered,
        key=lambda each: (
            essence(each) != JSON,
            "*" in each or not each.strip(),
            not is_json(each),
            essence(each) != MERGE_PATCH,
            essence(each) != FORM,
            essence(each) != MULTIPART,
        ),
    )
