import pytest

from tests.hosts.hosting import HOSTS


@pytest.fixture(params=HOSTS)
def host(request):
    return request.param
