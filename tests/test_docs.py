"""The manual's runnable snippets, which hold their own assertions."""

import re
from pathlib import Path


def test_the_hyena_page():
    page = (Path(__file__).parents[1] / "docs" / "hyena.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["y"].shape == (2, 1000, 64)
    assert names["token"].shape == (2, 64)
