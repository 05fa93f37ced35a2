"""The command-line interface: `aiopipe inspect FILE` and `aiopipe status CHECKPOINT`."""

import argparse
import contextlib
import json
import sys
import time

from aiopipe.checkpoint.store import read_checkpoint_file
from aiopipe.elements.redaction import redact_text
from aiopipe.errors import CheckpointError
from aiopipe.inspection.formatting import escape_control_characters
from aiopipe.inspection.summary import format_summary, summarize_checkpoint
from aiopipe.jobs.status import format_status, read_status

_WATCH_INTERVAL_SECONDS = 1.0


def main() -> None:
    options = _create_parser().parse_args()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with contextlib.suppress(KeyboardInterrupt):
            options.run(options)
    except (OSError, CheckpointError, ImportError, ValueError) as error:
        reason = (isinstance(error, OSError) and error.strerror) or error
        message = f"aiopipe {options.command}: {redact_text(options.file)}: {reason}"
        sys.exit(escape_control_characters(message))


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aiopipe", description="Tools for aiopipe's checkpoints.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    description = "show a checkpoint's pipeline, and each stage's position and buffer"
    command = commands.add_parser("inspect", help=description, description=description)
    command.add_argument("file", metavar="FILE")
    command.add_argument("--json", action="store_true", help="print the summary as JSON")
    command.set_defaults(run=_print_summary)

    description = "show whether a job is running, and its records, failures, rate and last commit"
    command = commands.add_parser("status", help=description, description=description)
    command.add_argument("file", metavar="CHECKPOINT", help="a file, or a URL")
    command.add_argument("--job-name", help="the job of write_sql; CHECKPOINT is its database URL")
    command.add_argument("--schema", help="with --job-name, the schema that write_sql received")
    command.add_argument("--watch", action="store_true", help="repeat until the job has finished")
    command.set_defaults(run=_print_status)
    return parser


def _print_summary(options: argparse.Namespace) -> None:
    summary = summarize_checkpoint(read_checkpoint_file(options.file))
    print(json.dumps(summary, indent=2) if options.json else format_summary(summary))


def _print_status(options: argparse.Namespace) -> None:
    while True:
        status = read_status(options.file, options.job_name, options.schema)
        print(format_status(status), flush=True)
        if not options.watch or status.state == "finished":
            return
        time.sleep(_WATCH_INTERVAL_SECONDS)


if __name__ == "__main__":
    main()
