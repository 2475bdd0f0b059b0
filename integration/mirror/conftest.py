import pytest

from ..cdc.conftest import role, source
from .copies import COPIES, postgres_copy

__all__ = ["role", "source"]


@pytest.fixture(params=COPIES)
def copy(request, cluster, tmp_path):
    """An empty target, of each kind in turn."""
    with COPIES[request.param](cluster, tmp_path) as copy:
        yield copy


@pytest.fixture
def pg_copy(cluster):
    with postgres_copy(cluster, None) as copy:
        yield copy
