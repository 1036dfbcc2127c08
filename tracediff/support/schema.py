"""JSON fields are listed by name, so that a new or renamed attribute cannot change a file's format."""


def pick_fields(record: object, *names: str) -> dict[str, object]:
    return {name: getattr(record, name) for name in names}
