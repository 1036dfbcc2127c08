"""The `tracediff` program's entry point. It imports nothing until Ctrl-C is taken care of."""

INTERRUPTED = 130


def main() -> None:
    try:
        from tracediff.cli.interrupts import exit_on_interrupt

        with exit_on_interrupt():
            from tracediff.cli.app import run_app

            run_app()
    except BaseException as error:
        if KeyboardInterrupt in (type(error), type(error.__context__)):  # an import may turn it into another
            raise SystemExit(INTERRUPTED) from None
        raise
