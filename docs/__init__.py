"""The tools that write parts of the manual."""
