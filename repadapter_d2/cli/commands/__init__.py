"""One file for each command, with its help as the docstring, `EXAMPLE`, `add_arguments` and `run`.

They import PyTorch and Detectron2 only inside `run`, so that --help is quick.
"""
