"""JSONL: a row a line, so a broken line costs only itself."""

import json
from typing import IO, Any

from keeptune.inputs.files import json_values, limits, streams
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.rows import Skipped


def read(text: IO[str], reading: Reading) -> Records:
    reading.format = "JSONL"
    for number, line in enumerate(streams.lines(text, reading.file), 1):
        if not (line := trimmed(line)):
            continue
        try:
            value = json_values.parse(line)
        except json.JSONDecodeError as error:
            fault = f"{json_values.fault(error)} at column {error.pos + 1}"
            yield reading.skip(number, f"not valid JSON ({fault}); correct or remove the line")
        except json_values.RepeatedKey:
            yield reading.skip(number, json_values.REPEATED_KEY)
        except limits.TooDeep:
            raise limits.too_deep(reading.file, number) from None
        else:
            yield record(value, number, reading)


def trimmed(line: str) -> str:
    """Rows copied out of an array keep their commas."""
    return line.strip().removesuffix(",")


def record(value: Any, line: int, reading: Reading) -> Record | Skipped:
    if isinstance(value, dict):
        return Record(line, value)
    if isinstance(value, list) and value and json_values.is_turn(value[0]):
        return Record(line, {"messages": value})
    return reading.skip(line, 'the row is not an object with named fields; write it like {"text": "..."}')
