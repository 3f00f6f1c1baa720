"""The one rule for when two spellings name the same class."""

import unicodedata


def normalize_class_name(name: str) -> str:
    """Return a form of the name that ignores letter case, spacing and underscores.

    A single letter keeps its case: in a dataset of characters, "a" and "A" are different classes.
    """
    name = unicodedata.normalize("NFC", name)
    words = name.replace("_", " ").split()
    spaced = " ".join(words) or name
    return spaced if len(spaced) == 1 else spaced.casefold()
