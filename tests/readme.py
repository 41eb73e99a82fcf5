"""The Python example of the README."""

import re
from pathlib import Path

(EXAMPLE,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S)
