"""A formula's model as the engines would get it, for tests that need no fit."""

from unittest import mock

import pytest

import platewise as pw
from platewise.mixed import fitting


class _StopError(pw.PlatewiseError):
    pass


def model_of(formula, table, **options):
    def stop(mixed, *_, **options):
        raise _StopError(mixed)

    with mock.patch.object(fitting, "_run", stop), pytest.raises(_StopError) as stopped:
        pw.fit(formula, table, **options)
    return stopped.value.args[0]
