"""`amr-trt sign`."""

import argparse
from pathlib import Path

from amr_trt.cli.console import say
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.model.signature import make_keys
from amr_trt.model.signing import sign

HELP = Help(
    examples="""
    # Make a pair of keys. Keep `fleet` secret, and give robots fleet.pub.
    amr-trt sign --new-key fleet
    # Sign a model.
    amr-trt sign people.yaml --key fleet
    """,
    common={
        "Keys": "--key --new-key",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "manifests", nargs="*", type=Path, metavar="MANIFEST", help="The manifests to sign."
    )
    keys = parser.add_mutually_exclusive_group(required=True)
    keys.add_argument("--key", type=Path, metavar="FILE", help="The private key to sign with.")
    keys.add_argument(
        "--new-key", type=Path, metavar="FILE", help="Make a private key, and FILE.pub for robots."
    )


def execute(arguments: argparse.Namespace) -> int:
    if arguments.new_key:
        say(str(make_keys(arguments.new_key)))
    elif not arguments.manifests:
        raise UserError("There is nothing to sign. Give a manifest.")
    for manifest in arguments.manifests:
        say(str(sign(manifest, arguments.key or arguments.new_key)))
    return 0
