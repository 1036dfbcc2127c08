"""The `tracediff` program's entry point. It imports next to nothing before Ctrl-C is taken care of."""

from tracediff.cli.interrupts import exit_on_interrupt


def main() -> None:
    with exit_on_interrupt():
        from tracediff.cli.app import run_app

        run_app()
