"""The installed command, and `python -m preftune`."""

import runpy

from preftune.hiding import ROOT


def main() -> None:
    """Run our train.py by its path, as a user's own may come first by its name."""
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")


if __name__ == "__main__":
    main()
