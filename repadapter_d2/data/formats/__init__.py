"""Label formats, one file each. A reader turns a `Source` into a `Split` of unchecked samples."""

from .cityscapes import read_cityscapes
from .coco import read_coco
from .voc import read_voc

READERS = {"coco": read_coco, "voc": read_voc, "cityscapes": read_cityscapes}
