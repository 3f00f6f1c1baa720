import csv
import json

from repadapter_d2.cli import main


def predict(model, sources, output, *flags):
    """Run the command, and return its exit status."""
    return main(["predict", str(model), *map(str, sources), "--output", str(output), *flags])


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def results(output):
    return json.loads((output / "results.json").read_bytes())
