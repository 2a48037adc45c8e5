"""The installed command, and `python -m preftune`."""

import runpy

from preftune.hiding import ROOT


def main() -> None:
    """Run preftune's train.py by its path, since importing it by name could find the user's own train.py."""
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")


if __name__ == "__main__":
    main()
