"""Generated tasks with healthy hosts. `drawing.py` draws one from a task number."""
