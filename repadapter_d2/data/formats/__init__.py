"""Label formats, one file each.

A format has `find` (each split's candidates in a folder), `source` (where one split's files are)
and `read` (its unchecked samples). `detect.py` lists the formats and chooses among them.
"""
