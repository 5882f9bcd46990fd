"""Runs the `rolegate` command in this process, which saves its start-up."""

import io
import json
import os
from typing import NamedTuple
from unittest import mock

import pytest

from rolegate.cli import main
from tests.support.processes import clean_env


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments, input="", **variables):
    stdin, stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(start), "utf-8", write_through=True)
        for start in (input.encode(), b"", b"")
    )
    argv = ["rolegate", *map(str, arguments)]
    with (
        mock.patch.multiple("sys", argv=argv, stdin=stdin, stdout=stdout, stderr=stderr),
        mock.patch.dict(os.environ, clean_env(**variables), clear=True),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    ran = Ran(ended.value.code, *(stream.buffer.getvalue().decode() for stream in (stdout, stderr)))
    assert "Traceback" not in ran.err, ran.err
    return ran
