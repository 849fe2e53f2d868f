"""`python -m shardopt describe`: what an optimizer does with each weight of a model."""

import argparse
import json

from shardopt.forecast import reading
from shardopt.optim.description import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser, optimizer="muon")


def run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    with reading.refusing(parser):
        setup = reading.read(arguments)
        rows = describe(setup.algorithm, setup.placements, [setup.group])
    print(
        json.dumps({name: row._asdict() for name, row in rows.items()}) if arguments.json else rows
    )
    return 0
