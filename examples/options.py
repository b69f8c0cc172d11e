"""Types of the examples' command-line options."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
