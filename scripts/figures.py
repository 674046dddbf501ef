"""Redraws the figures of the tutorials and the gallery, by running each tutorial and each example in full.

Usage: python scripts/figures.py [NAME ...], with names such as `tutorial-pinn` or `dosing`.
Without names, it runs them all.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def python_arguments(name: str) -> list[str]:
    """Return the arguments with which Python runs a tutorial or an example."""
    if name.startswith("tutorial-"):
        page = (ROOT / "docs" / f"{name}.md").read_text()
        blocks = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
        return ["-c", "\n".join(blocks)]
    return [str(ROOT / "examples" / f"{name}.py")]


def main() -> None:
    """Run each script in a temporary folder, and copy its figure into the manual."""
    sources = [*ROOT.glob("docs/tutorial-*.md"), *ROOT.glob("examples/*.py")]
    for name in sys.argv[1:] or sorted(source.stem for source in sources):
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, *python_arguments(name)], cwd=folder, check=True)
            shutil.copy(Path(folder, f"{name}.png"), ROOT / "docs" / "figures")
        print(f"-- {name} took {time.perf_counter() - began:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()
