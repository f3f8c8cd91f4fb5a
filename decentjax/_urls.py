"""Keep the secrets of URLs and of the environment out of error messages."""

import os
import re

_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS|CONNECTION_STRING)")


def split_url(text: str, schemes: tuple[str, ...]) -> tuple[str, str] | None:
    """A store's scheme and the rest of its URL, or None for a path. Errors repeat none of it."""
    # A `Path` drops the second slash of a URL.
    url = re.match(r"(\w[\w+.-]+):/(/?)(.*)", text, re.DOTALL)
    if url is None:
        return None
    if "@" in url[3].partition("/")[0] or re.search(r"\?|:.*@", url[3]):
        raise ValueError(
            "A store's URL must have no credentials or query. Put credentials in the environment, "
            "as for the cloud's own tools."
        )
    if url[1] not in schemes or not url[2] or not url[3].partition("/")[0]:
        names = ", ".join(f"{scheme}://" for scheme in schemes)
        raise ValueError(
            f"A store is a path, or a string that starts with one of {names} and a bucket; this "
            f"one starts with {url[1]}:/{url[2]}."
        )
    return url[1], url[3]


def without_secrets(text: str) -> str:
    """A server's answer may repeat the request, whose URL may hold a password or a signature."""
    text = re.sub(r"\?\S+", "", re.sub(r"[^\s/@'\"]+@", "", text))
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.match(name) and len(value) > 3:
            text = text.replace(value, "***")
    return text
