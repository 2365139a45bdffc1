"""Every back end gets every case right."""

import pytest

from cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(every_path, case):
    case()
