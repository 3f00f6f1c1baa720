"""Label formats, one file each.

A format has `find` (each split's candidates), `source` (where one split's files are), `read` (its
unchecked samples) and, if predictions can be saved in it, `write`.
"""
