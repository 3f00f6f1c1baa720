"""Run a command, and turn the ways in which it can end into a message and an exit status."""

import importlib.util
import logging
import os
import sys
from collections.abc import Sequence

from ..utils.argument_names import errors_name_flags
from ..utils.errors import Interrupted, UserError
from ..utils.resources import report_lack_of_memory
from .arguments import parse_arguments
from .shared import import_libraries, process_settings

NO_DETECTRON2 = (
    "Detectron2 is not installed: run `make env` in this project's checkout, or "
    "`conda install -c conda-forge detectron2`."
)
HOW_TO_GO_ON = {
    "train": " Add --resume to go on.",
    "compare": " Run it again to go on.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    That is the command's own, 2 for an error that the user can fix, or 128 + a signal.
    """
    args = parse_arguments(sys.argv[1:] if argv is None else list(argv))
    if importlib.util.find_spec("detectron2") is None:
        print(NO_DETECTRON2, file=sys.stderr)
        return 2
    # PyTorch's huge pages: otherwise a CPU step spends much of its time in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import_libraries()
    from ..utils.logs import console_log

    # `check` prints a report of its own.
    level = logging.ERROR if args.command == "check" else logging.INFO
    try:
        with report_lack_of_memory(), process_settings(), errors_name_flags(), console_log(level):
            return args.run(args) or 0
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        message, signal_number = stop.args
        print(message + HOW_TO_GO_ON.get(args.command, ""), file=sys.stderr)
        return 128 + signal_number
    except KeyboardInterrupt:
        return 130
