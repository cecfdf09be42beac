"""Fixtures of the API tests."""

import nibabel as nib
import pytest

from tests.helpers import get_map_path


@pytest.fixture
def images(study):
    return [nib.load(get_map_path(study, number)) for number in range(1, 25)]
